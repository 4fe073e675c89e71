"""Runs the CUDA kernels in torch's memory and on its current stream."""

import logging
from types import ModuleType

import torch

from l1sel.solvers.batch import Batch, NativeCall, Solution

logger = logging.getLogger(__name__)

FLOAT32, FLOAT64, CHECK = range(3)  # the tasks of csrc/cuda/solve.h


def solve_on_gpu(kernels: ModuleType, batch: Batch) -> Solution:
    """Solve in float32, then the uncertified problems in float64. Synchronises once, between."""
    call, remaining = NativeCall(batch, verify=batch.verify), batch.size
    with torch.cuda.device_of(batch.y):
        for task in FLOAT32, FLOAT64:
            if task == FLOAT64:
                remaining = call.count_uncertified()
                if not remaining:
                    break
            _launch_task(kernels, call, task, remaining)
            if batch.verify:
                _launch_task(kernels, call, CHECK, remaining)
    return call.solution


def _launch_task(kernels: ModuleType, call: NativeCall, task: int, teams: int) -> None:
    """Launch `task` on up to `teams` problems at a time, halving that if memory runs out."""
    device = call.solution.weight.device
    while True:
        job = kernels.Job(call.fields, call.table.ctypes.data, task, device.index or 0, teams)
        try:
            memory = allocate_workspace(job.bytes, device)
            break
        except torch.OutOfMemoryError:
            if job.teams == 1:
                raise
            teams = job.teams // 2
            logger.info("cannot allocate %d bytes; retrying with teams=%d", job.bytes, teams)
    control = torch.zeros(job.control_words, dtype=torch.int32, device=device)
    stream = torch.cuda.current_stream(device).cuda_stream if memory.is_cuda else 0
    job.launch(memory.data_ptr(), control.data_ptr(), stream)


def allocate_workspace(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)
