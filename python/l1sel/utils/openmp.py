"""torch's OpenMP thread pool, which the solvers share and a forked process cannot use."""

import contextlib
import ctypes
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import torch

logger = logging.getLogger(__name__)

_IMPORT_PID = os.getpid()
_PF_FORKNOEXEC = 0x40  # the Linux process flag for "forked, but did not exec"


def get_parallel_entry() -> int:
    """Return the address of GOMP_parallel, or 0 if the solvers must start their own threads."""
    return 0 if _is_forked(os.getpid()) else _find_gomp_parallel()


@contextlib.contextmanager
def limit_threads_after_fork() -> Iterator[None]:
    """Use one thread in a forked process, where torch would deadlock on the parent's pool."""
    if not _is_forked(os.getpid()) or torch.get_num_threads() == 1:
        yield
        return
    thread_count = torch.get_num_threads()
    logger.debug("forked process: using 1 thread instead of %d", thread_count)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@functools.cache
def _is_forked(pid: int) -> bool:
    """Return whether process `pid` may have been forked from one whose threads were running."""
    # Only the kernel knows of a fork before this import. Elsewhere than on Linux, torch has
    # LLVM's runtime, which starts its threads again.
    try:
        forked = pid != _IMPORT_PID or _has_fork_flag("self")
    except OSError:
        return False
    return forked and not _is_idle_fork_server(os.getppid())


def _has_fork_flag(pid: int | str) -> bool:
    after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    return bool(int(after_name.split()[6]) & _PF_FORKNOEXEC)


def _is_idle_fork_server(pid: int) -> bool:
    """multiprocessing's server has threads only if the modules that it preloads ran torch."""
    try:
        return (
            b"multiprocessing.forkserver" in Path(f"/proc/{pid}/cmdline").read_bytes()
            and not _has_fork_flag(pid)
            and len(os.listdir(f"/proc/{pid}/task")) == 1
        )
    except OSError:
        return False


@functools.cache
def _find_gomp_parallel() -> int:
    # dlsym also searches the libraries that torch._C links to.
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if entry is None else ctypes.cast(entry, ctypes.c_void_p).value or 0
