"""Writes the config.json of a pruned model, and a loader if no config describes the model."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch

from l1sel.models.adapters.huggingface.config_files import CONFIG_FILE, LOADER_MODULE, has_loader
from l1sel.models.adapters.huggingface.config_search import build_skeleton, find_matching_config
from l1sel.models.adapters.huggingface.loading import find_auto_classes
from l1sel.models.adapters.huggingface.modeling import get_architecture, is_transformers_class
from l1sel.models.adapters.huggingface.module_edits import find_module_edits
from l1sel.utils.regular_files import read_json

LOADER_FILE = f"{LOADER_MODULE}.py"


def write_configs(model: Any, dtype: torch.dtype, directory: Path) -> None:
    """Write the configs of `model`, whose weights are stored in `dtype`."""
    config = _copy_config(model, dtype)
    # A user's subclass may need more arguments, so it is not rebuilt.
    matching = find_matching_config(model, config) if is_transformers_class(model) else config
    if matching is None:
        write_loader(model, dtype, directory)
    else:
        matching.to_json_file(directory / CONFIG_FILE)
    if (generation_config := getattr(model, "generation_config", None)) is not None:
        generation_config.to_json_file(directory / "generation_config.json")


def write_loader(model: Any, dtype: torch.dtype, directory: Path) -> None:
    """Write the fixed loader, and a config.json with the edits that it applies."""
    from l1sel.models.adapters.huggingface import modeling_pruned

    config = _copy_config(model, dtype)
    skeleton = build_skeleton(model, config)
    edits = {} if skeleton is None else find_module_edits(skeleton, model)
    classes = find_auto_classes(model)
    entries = {
        "auto_map": {auto: f"{LOADER_MODULE}.{name}" for auto, name in classes.items()},
        modeling_pruned.EDITS_KEY: edits,
        modeling_pruned.GUARD_KEY: modeling_pruned.GUARD,
    }
    _write_json(json.loads(config.to_json_string()) | entries, directory / CONFIG_FILE)
    shutil.copyfile(modeling_pruned.__file__, directory / LOADER_FILE)


def disable_from_pretrained(directory: Path, message: str) -> None:
    """Remove the loader from `directory`, and make `from_pretrained` raise with `message`."""
    from l1sel.models.adapters.huggingface.modeling_pruned import GUARD_KEY

    entries = read_json(directory / CONFIG_FILE) | {GUARD_KEY: message}
    entries.pop("auto_map", None)
    _write_json(entries, directory / CONFIG_FILE)
    (directory / LOADER_FILE).unlink(missing_ok=True)


def remove_config(directory: Path) -> None:
    for name in (CONFIG_FILE, LOADER_FILE):
        (directory / name).unlink(missing_ok=True)


def _copy_config(model: Any, dtype: torch.dtype) -> Any:
    """Return the config of `model`, without the entries of a loader that it was read with."""
    from l1sel.models.adapters.huggingface.modeling_pruned import EDITS_KEY, GUARD_KEY

    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [get_architecture(model).__name__], dtype
    for key in (EDITS_KEY, GUARD_KEY, *(["auto_map"] if has_loader(vars(config)) else [])):
        vars(config).pop(key, None)
    return config


def _write_json(entries: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n", "utf-8")
