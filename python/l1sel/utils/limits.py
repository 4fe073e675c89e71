"""Memory capacity, memory budgets and out-of-memory errors."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch

DEFAULT_MEMORY_BYTES = 128e6  # kept between epochs on a CPU if memory_mb is None; the rest spills

PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# Allocation failures that torch raises as a plain RuntimeError: on a CPU (POSIX, Windows, C++),
# and from the CUDA runtime and its libraries.
_ALLOCATION_MESSAGES = (
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "out of memory",
    "_ALLOC_FAILED",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        message in str(error) for message in _ALLOCATION_MESSAGES
    )


def reraise_out_of_memory(error: BaseException) -> None:
    """Raise `error` if it is an allocation failure, which must not be attributed to a model."""
    if is_out_of_memory(error):
        raise error


def require_memory(byte_count: float, device: torch.device, operation: str, advice: str) -> None:
    """Raise ValueError if `operation` needs more bytes than `device` has."""
    available = get_memory_capacity(device)
    if byte_count > available:
        raise ValueError(
            f"{operation} needs {byte_count / 1e9:,.1f} GB, and {device} has "
            f"{available / 1e9:,.1f} GB; {advice}"
        )


def get_memory_capacity(device: torch.device) -> float:
    """Return the free bytes of a GPU, or the memory limit of the host (infinite if unknown)."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if not hasattr(os, "sysconf"):
        return math.inf
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_read_cgroup_limits()])


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and its ancestors, where Slurm sets them."""
    for line in _read_text(PROCESS_CGROUP_FILE).splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if not controllers:  # version 2
            root, name = CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        path = Path(cgroup.lstrip("/"))
        for group in (path, *path.parents):
            if (limit := _read_text(root / group / name).strip()).isdigit():
                yield int(limit)


def _read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def get_memory_budget(memory_mb: float | None, device: torch.device) -> float:
    """Return the bytes that a run may keep: more on a GPU, from which spilling is slow."""
    if memory_mb is not None:
        return memory_mb * 1e6
    return get_memory_capacity(device) / 4 if device.type == "cuda" else DEFAULT_MEMORY_BYTES


def get_row_memory_budget(memory_mb: float | None) -> float:
    """Return the bytes of a loader's batches to keep in memory. Every epoch reads them."""
    return get_memory_capacity(torch.device("cpu")) / 4 if memory_mb is None else memory_mb * 1e6
