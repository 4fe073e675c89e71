"""Loads files that need code to run, if the user passed trust=True."""

import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from l1sel.io.checkpoints.key_matching import create_several_models_error, is_model_prefix
from l1sel.io.checkpoints.pickles import TORCHSCRIPT_ERROR, CheckpointLoadError
from l1sel.utils.regular_files import require_regular_file


def load_trusted(path: Path, key: str | None, factory: Callable[[], nn.Module] | None) -> nn.Module:
    """Return the pickled or exported module, or else `factory()` with the file's state."""
    require_regular_file(path)
    try:
        content = _unpickle(path)
    except (CheckpointLoadError, MemoryError):
        raise
    except Exception as error:  # the file's own code
        raise ValueError(
            f"the file cannot be unpickled ({type(error).__name__}: {error})"
        ) from error
    content = _select_model(content, key)
    if isinstance(content, nn.Module):
        return content
    if factory is None or not isinstance(content, Mapping):
        raise ValueError("the file holds no whole module; pass model= or --model to build one")
    model = factory()
    try:
        model.load_state_dict(content, assign=True)
    except (RuntimeError, KeyError) as error:
        raise ValueError(" ".join(str(error).split())[:400]) from error
    return model


def _unpickle(path: Path) -> Any:
    if path.suffix.lower() == ".pt2":
        return torch.export.load(path).module()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise CheckpointLoadError(TORCHSCRIPT_ERROR)
    return torch.load(path, map_location="cpu", weights_only=False)


def _select_model(content: Any, key: str | None) -> Any:
    """Return the module or state dict among the entries of a training checkpoint."""
    if not isinstance(content, Mapping):
        return content
    if key is not None:
        if key not in content:
            raise ValueError(f"the file has no weights under the key {key!r}")
        return content[key]
    modules = [k for k, v in content.items() if isinstance(v, nn.Module) and list(v.parameters())]
    states = [k for k, v in content.items() if isinstance(v, Mapping) and is_model_prefix(str(k))]
    keys = [name for name in modules if is_model_prefix(str(name))] or modules or states
    if len(keys) > 1:
        raise create_several_models_error(keys)
    return content[keys[0]] if keys else content
