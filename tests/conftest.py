"""Pytest configuration, and the fixtures that all test directories share."""

import os

import pytest
import torch
from hypothesis import settings

from l1sel import _core
from tests.helpers import emulation

settings.register_profile("l1sel", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("l1sel")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers together already use all cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_xdist_auto_num_workers(config):
    """Return 0 for a partial run, which does not repay importing torch in each worker."""
    option = config.option
    runs_whole_suite = not (option.file_or_dir or option.keyword or option.markexpr or option.lf)
    return min(4, os.cpu_count()) if runs_whole_suite else 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """With "emulated", CPU tensors are solved by the CUDA kernels' source, run on the host."""
    if request.param == "emulated":
        emulation.install_kernels(monkeypatch, emulation.SMALL_SHAPE)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(params=_core.instruction_sets())
def instruction_set(request, monkeypatch):
    """Run the test once for each instruction set that this CPU supports."""
    monkeypatch.setenv("L1SEL_ISA", request.param)


@pytest.fixture
def threads():
    """Yield `torch.set_num_threads`, and restore the thread count afterwards."""
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


@pytest.fixture
def disable_gradients():
    with torch.no_grad():
        yield
