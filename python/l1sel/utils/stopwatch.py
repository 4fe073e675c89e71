"""Times function calls so that other processes on the machine do not distort the result."""

import contextlib
import functools
import logging
import math
import sys
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import torch

logger = logging.getLogger(__name__)

Function = Callable[[], object]

TIMING_ROUNDS = 5  # the minimum: their median ignores two disturbed rounds
MIN_ROUND_SECONDS = 0.005  # a faster function is called several times in a round
# After TIMING_ROUNDS, timing goes on until each ratio of durations has at most this relative
# standard error, a fifth of the margin that a speed-up must have, or until the budget of each
# function is spent.
TIMING_TOLERANCE = 0.01
TIMING_BUDGET_SECONDS = 0.25
# A multi-threaded round is discarded if one of the threads waited for a core during more than this
# fraction of it. Waking a thread takes about 1 % of a round; a preemption takes 20 % or more.
MAX_RUN_DELAY_FRACTION = 0.1
# The CPU clocks of Windows and of some sandboxes advance in scheduler ticks of 1 to 16 ms, which is
# longer than many forward passes. Precise clocks advance by microseconds.
MAX_CPU_CLOCK_STEP = 1e-4


def measure_seconds(functions: Sequence[Function], gpus: Collection[torch.device]) -> list[float]:
    """Return the duration of one call of each function, whatever the load on the machine.

    The functions run in alternation. A core's speed varies with the load on its neighbours, so each
    duration is the median of its ratios to the first function's in the same round, times the first
    function's shortest duration.

    Without a free core for each of torch's threads, they spin at every barrier and no clock shows
    the true duration. All functions are then timed on one thread.
    """
    thread_count = torch.get_num_threads()
    require_free_cores = thread_count > 1 and not gpus
    seconds = _measure_in_rounds(functions, gpus, require_free_cores)
    if seconds is None:
        logger.info("fewer than %d cores are free, so timing uses one thread", thread_count)
        torch.set_num_threads(1)
        try:
            seconds = _measure_in_rounds(functions, gpus, require_free_cores=False)
        finally:
            torch.set_num_threads(thread_count)
    assert seconds is not None
    return seconds


def _measure_in_rounds(
    functions: Sequence[Function], gpus: Collection[torch.device], require_free_cores: bool
) -> list[float] | None:
    """Return each function's seconds, or None if half of its rounds had to be discarded."""
    for function in functions:
        function()  # the first call allocates memory and chooses kernels
    rounds = []
    while True:
        rounds.append([_time_round(function, gpus, require_free_cores) for function in functions])
        if len(rounds) < TIMING_ROUNDS:
            continue
        seconds = np.array(rounds)  # (rounds, functions), NaN where discarded
        log_ratios = np.log(seconds / seconds[:, :1])
        counts = np.isfinite(log_ratios).sum(0)
        if (2 * counts <= len(rounds)).any():
            return None
        errors = np.nanstd(log_ratios, 0) / np.sqrt(counts)
        elapsed = len(rounds) * max(MIN_ROUND_SECONDS, np.nanmean(seconds))
        if errors.max() <= TIMING_TOLERANCE or elapsed >= TIMING_BUDGET_SECONDS:
            return (np.nanmin(seconds[:, 0]) * np.exp(np.nanmedian(log_ratios, 0))).tolist()


def _time_round(
    function: Function, gpus: Collection[torch.device], require_free_cores: bool
) -> float:
    """Call `function` for at least MIN_ROUND_SECONDS, and return the fastest call's seconds.

    With `require_free_cores`, return NaN if a thread had to wait for a core.
    """
    before, start = _read_run_delays() if require_free_cores else {}, time.perf_counter()
    fastest, total = math.inf, 0.0
    while total < MIN_ROUND_SECONDS:
        seconds = _time_call(function, gpus)
        fastest, total = min(fastest, seconds), total + seconds
    if require_free_cores:
        limit, after = MAX_RUN_DELAY_FRACTION * (time.perf_counter() - start), _read_run_delays()
        if any(after[thread] - before[thread] > limit for thread in after.keys() & before.keys()):
            return math.nan
    return fastest


def _read_run_delays() -> dict[str, float]:
    """Return, by thread, a running total of the seconds spent waiting for a core.

    Only Linux reports it. Elsewhere, the time that the calling thread did not run stands in.
    """
    delays = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError, IndexError):  # the thread has ended
            delays[path.parent.name] = int(path.read_text().split()[1]) / 1e9
    if not delays and _has_precise_cpu_clock():
        delays["caller"] = time.perf_counter() - time.thread_time()
    return delays


def _time_call(function: Function, gpus: Collection[torch.device]) -> float:
    """Return an upper bound on the seconds that `function` takes on an idle machine.

    This is the CPU time of the calling thread, which excludes the intervals in which another
    process had the core. That thread takes part in torch's parallel regions, so its CPU time is the
    latency at any thread count. A call that blocks, or queues work on `gpus`, gets its wall time.
    """
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    wait_count = _count_waits()
    wall_start, cpu_start = time.perf_counter(), time.thread_time()
    function()
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    cpu_seconds, wall_seconds = time.thread_time() - cpu_start, time.perf_counter() - wall_start
    complete = not gpus and _count_waits() == wait_count and _has_precise_cpu_clock()
    return cpu_seconds if complete else wall_seconds


def _count_waits() -> int:
    """Count the calling thread's voluntary context switches. Only Linux reports them."""
    if sys.platform == "linux":
        import resource

        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return 0


@functools.cache
def _has_precise_cpu_clock() -> bool:
    steps = []
    for _ in range(3):  # an interrupt may lengthen one step
        start = time.thread_time()
        while (now := time.thread_time()) == start:
            pass
        steps.append(now - start)
    return min(steps) < MAX_CPU_CLOCK_STEP
