"""The memory and the threads that a process may use."""

import subprocess
import sys

import pytest
import torch

from l1sel.utils import limits


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/slurm/job/task", "slurm/job/memory.max"),
        ("3:cpu:/\n4:memory:/slurm/job/task", "memory/slurm/job/memory.limit_in_bytes"),
        ("4:memory:/docker/container", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_any_ancestor_cgroup_applies(tmp_path, monkeypatch, line, file):
    for name, text in (("cgroup", line), ("slurm/job/task/memory.max", "max"), (file, "100000\n")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    assert limits.get_memory_capacity(torch.device("cpu")) == 100_000


FORK_SERVER = """
import multiprocessing, os

def print_thread_count():
    import torch
    from l1sel.utils.openmp import limit_threads_after_fork
    torch.set_num_threads(2)
    with limit_threads_after_fork():
        torch.ones(10**6).exp()
        print(torch.get_num_threads())

if __name__ == "__main__":
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    child = context.Process(target=print_thread_count)
    child.start()
    child.join()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP and fork")
@pytest.mark.parametrize(
    ("preloaded", "threads"),
    [
        ("import torch", "2"),
        ("import torch; torch.set_num_threads(2); torch.ones(10**6).exp()", "1"),
    ],
)
def test_a_fork_servers_child_keeps_its_threads_unless_the_server_ran_torch(
    tmp_path, preloaded, threads
):
    (tmp_path / "main.py").write_text(FORK_SERVER)
    (tmp_path / "preloaded.py").write_text(preloaded)
    command = [sys.executable, "main.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.stdout.strip() == threads, run.stderr
