"""Writes one model, in a form that loads without l1sel."""

import io
import shutil
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from l1sel.io.checkpoints.companions import find_companions
from l1sel.io.checkpoints.layers import record_layers
from l1sel.io.weight_norm import restore_weight_norm
from l1sel.models.adapters.huggingface.config_writer import write_configs
from l1sel.models.adapters.huggingface.modeling import is_pretrained
from l1sel.models.origin import get_origin

Dtypes = Mapping[str, torch.dtype]


def choose_suffix(model: nn.Module) -> str:
    """Return ".safetensors", or ".pt" for sparse or quantised weights or extra state."""
    return ".safetensors" if all(map(_is_plain_tensor, model.state_dict().values())) else ".pt"


def require_savable(model: nn.Module) -> None:
    """Raise ValueError if `write_model` would fail because of `model`."""
    try:
        if choose_suffix(model) == ".pt":
            torch.save(model.state_dict(), _NullFile())  # type: ignore[arg-type]
    except Exception as error:  # pickling runs the user's code
        raise ValueError(f"the model cannot be saved ({type(error).__name__}: {error})") from error


def write_model(model: nn.Module, dtypes: Dtypes, stem: Path, metadata: dict[str, str]) -> Path:
    """Write `model` to `stem` plus a suffix, with `dtypes` by tensor name. Return the path."""
    path = stem.with_name(stem.name + choose_suffix(model))
    if path.suffix == ".pt":
        require_savable(model)
        with path.open("wb") as file:
            torch.save(model.state_dict(), file)
    else:
        metadata = metadata | record_layers(model).to_metadata()
        write_tensors(restore_weight_norm(model).state_dict(), dtypes, path, metadata)
    return path


def write_tensors(
    state: Mapping[str, Tensor], dtypes: Dtypes, path: Path, metadata: dict[str, str]
) -> None:
    # Copies, because safetensors refuses tied tensors and a strict load needs all their names.
    copies = {
        name: t.to("cpu", dtypes.get(name), copy=True, memory_format=torch.contiguous_format)
        for name, t in state.items()
    }
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(copies, path, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from error
    path.chmod(mode)  # safetensors ignores the umask


def write_companions(model: nn.Module, directory: Path, dtypes: Dtypes | None = None) -> None:
    """Write the model's config, and copy the files that define its pre- and postprocessing.

    `dtypes` is as for `write_model`; by default, those of the checkpoint that `model` came from.
    """
    for name, source in find_companions(model).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, directory / name)
    if is_pretrained(model):
        dtypes = get_origin(model).dtypes if dtypes is None else dtypes
        write_configs(restore_weight_norm(model), get_stored_dtype(model, dtypes), directory)


def get_stored_dtype(model: nn.Module, dtypes: Dtypes) -> torch.dtype:
    """Return the dtype in which `write_model` stores most floating-point parameters."""
    stored = [dtypes.get(name, p.dtype) for name, p in model.named_parameters()]
    return statistics.mode([dtype for dtype in stored if dtype.is_floating_point] or stored)


def _is_plain_tensor(value: Any) -> bool:
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_complex())
    )


class _NullFile(io.RawIOBase):
    def write(self, data: Any) -> int:
        return len(data)
