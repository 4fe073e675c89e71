"""The fields of a model's return value: logits and key-value caches."""

from collections.abc import Mapping
from typing import Any

# A ModelOutput with this field has no other prediction: the rest are losses and hidden states.
LOGITS_KEY = "logits"


def find_kv_caches(returned: Any) -> set[int]:
    """Return the ids of the key-value caches among the fields of `returned`."""
    if not isinstance(returned, Mapping | tuple | list):
        return set()
    fields = returned.values() if isinstance(returned, Mapping) else returned
    return {id(field) for field in fields if type(field).__name__.endswith("Cache")}
