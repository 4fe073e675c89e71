"""Builds a model from its config.json, and runs no code from its directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from l1sel.utils.extras import import_optional
from l1sel.utils.regular_files import read_json

CONFIG_FILE = "config.json"
LOADER_MODULE = "modeling_pruned"

# Besides the private ones, these entries of a config can name code to download and run.
_CODE_KEYS = ("auto_map", "attn_implementation", "experts_implementation")


def is_config_file(path: Path) -> bool:
    """Return whether transformers wrote `path`. Training scripts also use the name config.json."""
    try:
        return "model_type" in read_json(path)
    except ValueError:
        return False


def has_loader(entries: Mapping[str, Any]) -> bool:
    """Return whether the config with these `entries` refers to l1sel's loader."""
    references = (entries.get("auto_map") or {}).values()
    return any(str(reference).startswith(f"{LOADER_MODULE}.") for reference in references)


def find_model_class(entries: Mapping[str, Any]) -> Any:
    """Return the class of transformers that the config with these `entries` names."""
    if not entries.get("architectures"):
        raise ValueError(f"{CONFIG_FILE} names no architecture; pass model= or --model")
    transformers = import_optional("transformers", "a Hugging Face directory")
    name = str(entries["architectures"][0])
    model_class: Any = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
        raise ValueError(
            f"transformers has no class {name!r}, and remote code is never run; "
            "pass model= or --model"
        )
    return model_class


def build_from_config(path: Path, headless: bool = False) -> nn.Module:
    """Return the model that the config.json at `path` describes, with uninitialised weights.

    With `headless`, return the base model of the class that it names.
    """
    entries = read_json(path)
    model_class = find_model_class(entries)
    from l1sel.models.adapters.huggingface.modeling_pruned import EDITS_KEY, GUARD_KEY, apply_edits

    edits = entries.pop(EDITS_KEY, {})
    entries.pop(GUARD_KEY, None)
    try:
        config = model_class.config_class.from_dict(_remove_code_entries(entries))
        if headless:
            with torch.device("meta"):
                model_class = type(model_class(config).base_model)
        with _SkipInitialisation():
            model = model_class(config)
        apply_edits(model, edits)
        return model
    except Exception as error:  # transformers checks a config in many ways
        raise ValueError(
            f"{CONFIG_FILE} builds no {model_class.__name__} ({type(error).__name__}: {error})"
        ) from error


def _remove_code_entries(entries: dict[str, Any]) -> dict[str, Any]:
    # The keys of label2id are class names, which may start with an underscore.
    return {
        key: _remove_code_entries(v) if isinstance(v, dict) and "label" not in key else v
        for key, v in entries.items()
        if not key.startswith("_") and key not in _CODE_KEYS
    }


class _SkipInitialisation(TorchFunctionMode):
    """Skips random initialisation, which takes longer than reading the real weights."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "").endswith(("normal_", "uniform_")):
            target = args[0] if args else kwargs["tensor"]
            # Not for other tensors: trunc_normal_ draws into those until all values are in range.
            if isinstance(target, nn.Parameter):
                return target
        return function(*args, **kwargs or {})
