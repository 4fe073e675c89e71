"""Loads a pruned transformers model whose config cannot describe its layers.

l1sel copies this file unchanged beside such a model, for `trust_remote_code=True`. It builds
transformers' own class, and then applies the data under "module_edits" in config.json. That maps
the name of a module to any of:

    blocks      the indices of the children that remain in a list of blocks
    identities  the children that became nn.Identity
    removed     the children and parameters that became None
    shapes      the shapes of its parameters and buffers
    settings    its plain attributes, such as a head count
    config      the entries in which its config differs from the model's
"""

import copy
import functools
import json
from pathlib import Path
from typing import Any

import transformers
from torch import nn

# transformers reads this entry as the name of the weights file. It quotes any other text in an
# error, which stops a load without this file from building the unpruned layers.
GUARD_KEY = "transformers_weights"
GUARD = "this model is pruned; pass trust_remote_code=True to an Auto class, pipeline or encoder"
EDITS_KEY = "module_edits"


def apply_edits(model: nn.Module, edits: dict[str, dict[str, Any]]) -> None:
    """Change `model` in place. Resized tensors are uninitialised."""
    for name in sorted(edits):  # parents first, since their edits renumber the blocks
        try:
            module = model.get_submodule(name)
        except AttributeError:  # a part that this class lacks, such as another task's head
            continue
        apply_edit(module, edits[name])


def apply_edit(module: Any, edit: dict[str, Any]) -> None:
    if "blocks" in edit:
        blocks = list(module.children())
        module._modules = {str(new): blocks[old] for new, old in enumerate(edit["blocks"])}
    for key in edit.get("identities", ()):
        module._modules[key] = nn.Identity()
    for key in edit.get("removed", ()):
        (module._modules if key in module._modules else module._parameters)[key] = None
    for key, shape in edit.get("shapes", {}).items():
        tensor = (module._parameters | module._buffers)[key]
        if tensor is None:  # a bias that the layer has gained
            module._parameters[key] = nn.Parameter(next(module.parameters()).new_empty(shape))
        else:
            tensor.data = tensor.new_empty(shape)
    _update_attributes(module, edit.get("settings", {}))
    if "config" in edit:
        module.config = copy.copy(module.config)
        _update_attributes(module.config, edit["config"])
    vars(module).pop("_is_hf_initialized", None)


def _update_attributes(target: Any, values: dict[str, Any]) -> None:
    state = vars(target)
    for key, value in values.items():
        if key.startswith("_") or key not in state:
            raise ValueError(f"{type(target).__name__} has no public attribute {key!r}")
        is_tuple = isinstance(state[key], tuple) and isinstance(value, list)
        state[key] = tuple(value) if is_tuple else value


@functools.cache
def __getattr__(name: str) -> Any:
    """Return the subclass of transformers' model class `name` that applies the edits."""
    base: Any = None if name.startswith("_") else getattr(transformers, name, None)
    if not (isinstance(base, type) and issubclass(base, transformers.PreTrainedModel)):
        raise AttributeError(f"transformers has no model class {name!r}")

    class PrunedModel(base):  # type: ignore[misc]
        applies_module_edits = True

        def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(config, *args, **kwargs)
            apply_edits(self, getattr(config, EDITS_KEY))
            self.init_weights()

        @classmethod
        def from_pretrained(cls, path: Any, *args: Any, config: Any = None, **kwargs: Any) -> Any:
            config = copy.deepcopy(config or cls.config_class.from_pretrained(path, **kwargs))
            vars(config).pop(GUARD_KEY, None)
            return super().from_pretrained(path, *args, config=config, **kwargs)

        def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
            super().save_pretrained(save_directory, *args, **kwargs)
            if (path := Path(save_directory, "config.json")).is_file():
                entries = json.loads(path.read_bytes()) | {GUARD_KEY: GUARD}
                path.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n")

    # transformers answers these from the source of a class's module, which would be this file.
    for check in ("_can_set_attn_implementation", "_can_set_experts_implementation"):
        if hasattr(base, check):
            setattr(PrunedModel, check, getattr(base, check))
    PrunedModel.__name__ = PrunedModel.__qualname__ = name  # pipeline() checks it, pickle finds it
    return PrunedModel
