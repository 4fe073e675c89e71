"""Finds the directory that a model came from, and the files in it to save with the model."""

import contextlib
from pathlib import Path

import torch
from torch import nn

from l1sel.io.checkpoints.reading import read_file
from l1sel.models.adapters.huggingface.companions import find_companion_files, read_timm_config
from l1sel.models.adapters.huggingface.config_files import CONFIG_FILE
from l1sel.models.adapters.huggingface.configs import get_source
from l1sel.models.adapters.huggingface.hub_cache import list_snapshots, list_weight_files
from l1sel.models.adapters.huggingface.modeling import is_pretrained
from l1sel.models.origin import get_origin


def find_companions(model: nn.Module) -> dict[str, Path]:
    """Return the files to save beside `model`, by their relative path."""
    files = get_origin(model).files
    directory = files[0].parent if files else None
    if is_pretrained(model):
        # The command line sets the model's source to the tokenizer that it used.
        return find_companion_files(model, directory, find_source_directory(model))
    if directory is not None and read_timm_config(directory):
        return {CONFIG_FILE: directory / CONFIG_FILE}
    return {}


def find_source_directory(model: nn.Module) -> Path | None:
    """Return the directory or cached hub snapshot that the config of `model` refers to."""
    if not (source := get_source(model)):
        return None
    if Path(source).is_dir():
        return Path(source)
    snapshots = list_snapshots(source)
    if len(snapshots) < 2:
        return next(iter(snapshots), None)
    # transformers does not keep the revision that it loaded, but the weights identify it.
    return max(snapshots, key=lambda snapshot: _count_shared_tensors(model, snapshot))


def _count_shared_tensors(model: nn.Module, snapshot: Path) -> int:
    """Count the snapshot's tensors that `model` holds unchanged, under any name."""
    by_shape: dict[torch.Size, list[torch.Tensor]] = {}
    for parameter in model.parameters():
        by_shape.setdefault(parameter.shape, []).append(parameter)
    count = 0
    for path in list_weight_files(snapshot):
        with contextlib.suppress(ValueError):  # an unreadable file was not the one loaded
            for tensor in read_file(path).tensors.values():
                count += any(torch.equal(p, tensor.to(p)) for p in by_shape.get(tensor.shape, ()))
    return count
