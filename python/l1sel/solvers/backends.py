"""Dispatches a batch to the solver for its shape and device."""

import functools
import logging
import os
import warnings
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from l1sel import _core
from l1sel.solvers.batch import Batch, NativeCall, Solution
from l1sel.solvers.gpu import solve_on_gpu
from l1sel.solvers.wide import is_wide, solve_wide
from l1sel.utils import openmp

logger = logging.getLogger(__name__)


def get_instruction_set() -> str:
    """Return L1SEL_ISA if set, or else the fastest instruction set that this CPU supports."""
    return os.environ.get("L1SEL_ISA") or _core.instruction_sets()[0]


def solve_batch(batch: Batch) -> Solution:
    """Solve `batch`. Wide heads start on the dual solver, and a compiled one finishes them."""
    if not is_wide(batch):
        return solve_natively(batch)
    first = solve_wide(batch)
    remaining = batch.max_iterations - int(first.iterations.max())
    if remaining <= 0 or not (first.gap.cpu().numpy() > batch.tolerance).any():
        return first
    logger.debug("the dual solver did not converge; continuing with the compiled solver")
    second = solve_natively(replace(batch, start=first.heads, max_iterations=remaining))
    second.iterations.add_(first.iterations)
    return second


def solve_natively(batch: Batch) -> Solution:
    device = batch.y.device
    kernels = load_kernels(device)
    if kernels is not None:
        return solve_on_gpu(kernels, batch)
    if device.type == "cpu":
        return solve_on_cpu(batch)
    return solve_via_cpu(batch)


def solve_on_cpu(batch: Batch) -> Solution:
    call = NativeCall(batch)
    thread_count = torch.get_num_threads()
    _core.solve(call.fields, get_instruction_set(), thread_count, openmp.get_parallel_entry())
    return call.solution


def solve_via_cpu(batch: Batch) -> Solution:
    _warn_cpu_fallback(batch.y.device.type)
    moved = {name: _move_to_cpu(value) for name, value in vars(batch).items()}
    solution = solve_on_cpu(replace(batch, **moved))
    return Solution(*(part.to(batch.y.device) for part in solution))


@functools.cache
def load_kernels(device: torch.device) -> ModuleType | None:
    """Return the CUDA extension, or None if it is not built or cannot run on `device`."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if not is_nvidia or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    try:
        kernels = import_module("l1sel._cuda")
    except ModuleNotFoundError:
        return None
    try:
        with torch.cuda.device(device):  # or `probe` would change the caller's current device
            kernels.probe(device.index or 0)
    except RuntimeError as error:  # as when the driver is older than the module's runtime
        message = f"l1sel's kernels cannot run on {device}. {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return kernels


@functools.cache
def _warn_cpu_fallback(device_type: str) -> None:
    warnings.warn(
        f"l1sel has no kernels for this {device_type} device, so it solves on the CPU. They need "
        "an NVIDIA GPU from Ampere on, nvcc on the PATH when l1sel is installed, and a driver "
        "that is as new as that nvcc.",
        RuntimeWarning,
        stacklevel=2,
    )


def _move_to_cpu(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_move_to_cpu, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value
