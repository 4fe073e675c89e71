"""Time and memory measurement, a thread limit, the argument parser and table output."""

import argparse
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from threadpoolctl import threadpool_limits


def measure_seconds[Result](
    function: Callable[[], Result], min_seconds: float = 0.7
) -> tuple[float, Result]:
    """Call `function` until `min_seconds` have passed. Return the median time and last result."""
    time.sleep(0.2)  # lets the idle threads of the previous measurement stop spinning
    durations: list[float] = []
    while sum(durations) < min_seconds:
        start = time.perf_counter()
        result = function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations), result


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    original_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    with threadpool_limits(thread_count):
        yield
    torch.set_num_threads(original_count)


def read_peak_bytes() -> int:
    """Return this process's peak resident memory. `getrusage` would include its parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run_in_new_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)` from a spawned process, which has its own memory peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def create_data_parser(description: str | None, required: bool = True) -> argparse.ArgumentParser:
    """Return an argument parser that has the option `--data`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=required, help="see docs/benchmarks.md")
    return parser


def print_table(rows: list[dict[str, Any]]) -> None:
    """Print `rows` as a Markdown table whose headers are their keys."""
    print(
        tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True), "\n", flush=True
    )
