"""Exports a model, compares the file with it, and moves the file to its destination."""

import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from l1sel.data.rows import Inputs, move_inputs
from l1sel.io.checkpoints.companions import find_companions
from l1sel.io.export import onnx_file, pt2_file
from l1sel.io.export.capture import Capture, record_call
from l1sel.io.export.limits import Verdict, compare_at_size, find_limit, scan_guards
from l1sel.io.staging import list_files, open_staging_directory, publish_files, require_writable
from l1sel.models.adapters.huggingface.pooling import (
    PIPELINE_FILE,
    PooledEncoder,
    is_headless_output,
    load_pooling,
)
from l1sel.models.cloning import get_placement, weight_sharing_copy
from l1sel.utils.context import isolate_torch_state
from l1sel.utils.extras import require_installed
from l1sel.utils.signatures import get_parameters

logger = logging.getLogger(__name__)

_TRACED_BATCH_SIZE = 3  # torch fixes a dimension of size 1
_REQUIRED_BATCH_SIZES = (_TRACED_BATCH_SIZE, 1, 5)  # the traced size, one below and one above


@isolate_torch_state()
def export(model: nn.Module, example_inputs: Inputs, path: str | os.PathLike[str]) -> Path:
    """Write an `.onnx` or `.pt2` file that rejects the input sizes at which it would be wrong."""
    path = Path(path).expanduser()
    check_export_path(path)
    with _write_temporary(model, example_inputs, path.name) as temporary:
        names = sorted(list_files(temporary), key=lambda name: name == path.name)
        with open_staging_directory(path.parent) as staged:
            for name in names:
                shutil.move(temporary / name, staged / name)
            check_export_path(path)
            data_path = _get_data_path(path)
            has_stale_data = data_path.name not in names and data_path.exists()
            publish_files(staged, path.parent, names)
            if has_stale_data:
                data_path.unlink()
    return path


def check_export_path(path: Path) -> None:
    """Raise unless `export` can write `path` without overwriting a file that it did not write."""
    if path.suffix.lower() not in (".onnx", ".pt2"):
        raise ValueError(f"export path must end in .onnx or .pt2, not {path.name!r}")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory; give the name of a file")
    require_writable(path.parent)
    for module in onnx_file.MODULES if _is_onnx(path) else ():
        require_installed(module, "export to ONNX")
    is_generated = onnx_file.is_generated if _is_onnx(path) else pt2_file.is_generated
    data_path, unrelated = _get_data_path(path), None
    if os.path.lexists(path) and not (path.is_file() and is_generated(path)):
        unrelated = path
    elif data_path.exists() and not (
        path.exists() and os.fsencode(data_path.name) in path.read_bytes()
    ):
        unrelated = data_path
    if unrelated is not None:
        raise FileExistsError(
            f"{unrelated} exists and is not marked as an export of l1sel; remove it, or choose "
            "another name"
        )


@isolate_torch_state()
def check_exportable(model: nn.Module, example_inputs: Inputs, path: Path) -> None:
    """Raise the ValueError that `export` would raise for `model`, and keep no file."""
    with _write_temporary(model, example_inputs, path.name):
        pass


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _get_data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


@contextmanager
def _write_temporary(model: nn.Module, inputs: Inputs, name: str) -> Iterator[Path]:
    """Yield a directory with the verified file. A kill meanwhile leaves the destination clean."""
    model = weight_sharing_copy(model)
    if _is_onnx(Path(name)):
        # onnxruntime's CPU kernels and NumPy lack bfloat16, all of whose values float32 holds.
        model = model.cpu().float() if get_placement(model)[1] == torch.bfloat16 else model.cpu()
    rows = {key: x[torch.arange(_TRACED_BATCH_SIZE) % len(x)] for key, x in inputs.items()}
    model, rows = _attach_pooling(model, move_inputs(rows, *get_placement(model)))
    with tempfile.TemporaryDirectory(prefix="l1sel-") as directory:
        path = Path(directory, name)
        with warnings.catch_warnings(action="ignore"):  # torch warns about its own internals
            try:
                _write_verified(model, rows, path, dynamic_lengths=True)
            except ValueError as error:
                if not any(x.ndim in (2, 3) for x in rows.values()):
                    raise
                # Some operators, such as adaptive pooling in ONNX, need a constant length.
                logger.info("Retrying the export with fixed lengths: %s", error)
                _write_verified(model, rows, path, dynamic_lengths=False)
        yield path.parent


def _attach_pooling(model: nn.Module, inputs: Inputs) -> tuple[nn.Module, Inputs]:
    """Return `model` with the pooling that its sentence-transformers files define, if any."""
    companions = find_companions(model)
    if PIPELINE_FILE not in companions:
        return model, inputs
    (args, kwargs), output = record_call(model, inputs)
    if not is_headless_output(output):
        return model, inputs
    pooling = load_pooling(model, companions).to(*get_placement(model))
    # The pooling finds the mask by its name.
    named: dict[Any, Any] = dict(zip(get_parameters(model.forward), args, strict=False)) | kwargs
    return PooledEncoder(model, pooling), named


def _write_verified(model: nn.Module, inputs: Inputs, path: Path, dynamic_lengths: bool) -> None:
    with _wrap_errors("torch.export cannot trace the model"):
        capture = Capture(model, inputs, dynamic_lengths)
    batch_axis = capture.get_batch_axis()
    guards = {
        axis: scan_guards(capture, axis) for axis in (batch_axis, *capture.find_length_axes())
    }
    with _wrap_errors(f"the {get_placement(model)[1]} model cannot be converted to {path.suffix}"):
        writer = (
            onnx_file.OnnxWriter(capture)
            if _is_onnx(path)
            else pt2_file.Pt2Writer(capture, set().union(*guards.values()))
        )
        run_file = writer.write(path, [])
    limits = []
    for axis, boundaries in guards.items():
        if limit := find_limit(capture, run_file, axis, set().union(*boundaries.values())):
            limits.append(limit)
    if limits:
        del run_file  # it holds a copy of the weights
        run_file = writer.write(path, limits)
    for size in _REQUIRED_BATCH_SIZES:
        verdict = compare_at_size(capture, run_file, batch_axis, size)
        if verdict is Verdict.MATCHES:
            continue
        if size == _TRACED_BATCH_SIZE:
            raise ValueError(
                "the exported file fails or gives other outputs than the model on the example, so "
                "nothing was written. Does the forward pass draw random numbers?"
            )
        raise ValueError(
            f"the exported file matches the model on {_TRACED_BATCH_SIZE} rows but not on {size}, "
            "so nothing was written. Does the forward pass depend on the number of rows, as "
            "through len(x)?"
        )


@contextmanager
def _wrap_errors(message: str) -> Iterator[None]:
    """Raise a ValueError for the errors of the exporters and of the user's forward pass."""
    try:
        yield
    except (OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:  # torch.onnx wraps it in instructions for a bug report
            cause = cause.__cause__
        first_line = str(cause).strip().partition("\n")[0]
        raise ValueError(f"{message}: {type(cause).__name__}: {first_line}") from error
