"""`cache=`, with real processes that are killed or run concurrently."""

import collections
import multiprocessing
import operator
import os
import re
import signal
import sys
import types
from fractions import Fraction

import pytest
import torch
from torch import nn

import l1sel
from l1sel.models.fingerprint import describe_value
from l1sel.utils.cache import compute_digest
from tests.helpers.file_limits import limit_file_size
from tests.helpers.pools import make_pool_and_data, mlp, prune_at_random, save_pool


@pytest.fixture
def sweep(tmp_path):
    pool, data = make_pool_and_data(rows=3000, size=8)
    pool["rival"] = prune_at_random(pool["best"], 0.02)
    return (
        pool,
        l1sel.Checkpoints(save_pool(pool, tmp_path / "runs"), mlp),
        data,
        tmp_path / "cache",
    )


def assert_identical(result, expected):
    assert result.candidates == expected.candidates
    assert result.history == expected.history
    assert torch.equal(result.weight, expected.weight)


def start_process(target, *arguments):
    """Start a process from a fork server that has imported torch, which is faster."""
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["l1sel.api.select"])
    process = context.Process(target=target, args=arguments)
    process.start()
    return process


def select_until_killed(files, data, cache, threads, fatal_write):
    """Run `select`, and kill the process before the rename of entry number `fatal_write`."""
    torch.set_num_threads(threads)
    replace, writes = os.replace, iter(range(10**6))

    def replace_or_kill(*paths):
        if next(writes) == fatal_write:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*paths)

    os.replace = replace_or_kill
    l1sel.select(files, data, cache=cache)


@pytest.mark.parametrize("fatal_writes", [[0], [14], [33], [5, 9, 12, 3]])
def test_a_killed_run_resumes(sweep, fatal_writes):
    _, files, data, cache = sweep
    for write in fatal_writes:
        process = start_process(
            select_until_killed, files, data, cache, torch.get_num_threads(), write
        )
        process.join(60)
        assert process.exitcode == -signal.SIGKILL
    resumed, uncached = l1sel.select(files, data, cache=cache), l1sel.select(files, data)
    assert_identical(resumed, uncached)
    assert (resumed.candidate_rows < uncached.candidate_rows) == (sum(fatal_writes) > 10)


def test_concurrent_runs_share_a_cache_directory(sweep):
    _, files, data, cache = sweep
    for process in [
        start_process(select_until_killed, files, data, cache, torch.get_num_threads(), -1)
        for _ in range(2)
    ]:
        process.join(60)
        assert process.exitcode == 0
    third = l1sel.select(files, data, cache=cache)
    assert_identical(third, l1sel.select(files, data))
    assert third.candidate_rows == 0


def test_new_checkpoints_cost_only_their_own_work(sweep, monkeypatch):
    pool, files, data, cache = sweep
    l1sel.select(files, data, cache=cache)
    directory = save_pool(
        {f"new{i}": prune_at_random(pool["best"], 0.7) for i in range(3)}, cache.parent / "runs"
    )
    (directory / "net0.safetensors").rename(directory / "renamed.safetensors")
    loaded, load = set(), l1sel.Checkpoints.read_state
    monkeypatch.setattr(l1sel.Checkpoints, "read_state", lambda s, k: loaded.add(k) or load(s, k))
    result = l1sel.select(l1sel.Checkpoints(directory, mlp), data, cache=cache)
    assert loaded == {"new0", "new1", "new2", result.winner}
    assert result.candidate_rows == sum(result.candidates[f"new{i}"].rows for i in range(3))


HELPER = """
def capped(x):
    return x.where(x != 7, {cap})
"""
NETWORK = """
import helpers
from helpers import capped
from torch import nn

def prepared(x):
    return {call}(x)

class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(prepared(x))
"""


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("call", ["capped", "helpers.capped"])
def test_editing_a_helper_function_invalidates_the_cache(sweep, monkeypatch, call, in_memory):
    _, _, (x, y), cache = sweep
    x[100:400] = 7.0  # the edit shows on these rows, and on none of the probe rows

    def run_select(cap, **options):
        for name, code in ("helpers", HELPER), ("network", NETWORK):
            monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
            exec(code.format(cap=cap, call=call), vars(module))
        files = l1sel.Checkpoints(cache.parent / "runs", lambda: module.Net(*mlp()))
        return l1sel.select(dict(files) if in_memory else files, (x, y), **options)

    first = run_select(7.0, cache=cache)
    assert run_select(7.0, cache=cache).candidate_rows == 0
    edited = run_select(0.0, cache=cache)
    assert_identical(edited, run_select(0.0))
    assert edited.after.loss != first.after.loss


def build_gelu_mlp():
    return nn.Sequential(*(nn.GELU() if isinstance(m, nn.Tanh) else m for m in mlp()))


GAIN = [1.0]


class Scaled(nn.Sequential):
    def __init__(self, layers, cap):
        super().__init__(*layers)
        self.cap = cap

    def forward(self, x):
        # The cap affects a few rows of the data, and none of the probe rows.
        return super().forward(x.where(x != x.new_tensor(7.0), self.cap) * GAIN[0])


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    "change", ["file", "x", "y", "layer", "cap", "code", "seed", "penalty", "regrow"]
)
def test_every_change_invalidates_the_cache(sweep, change, in_memory):
    pool, _, (x, y), cache = sweep
    directory, options, factory, GAIN[0] = cache.parent / "runs", {}, mlp, 1.0
    cap, x[100:400] = 7.0, 7.0

    def run_select(**extra_options):
        files = l1sel.Checkpoints(directory, lambda: Scaled(factory(), cap))
        return l1sel.select(dict(files) if in_memory else files, (x, y), **options, **extra_options)

    first = run_select(cache=cache)
    if change == "file":
        status = (path := directory / f"{first.winner}.safetensors").stat()
        save_pool({first.winner: pool["net0"]}, directory)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "x":
        x[1500:1600] += 1
    elif change == "y":
        y[1500:1600] = 0
    elif change == "layer":
        factory = build_gelu_mlp
    elif change == "cap":
        cap = 0.0
    elif change == "code":
        GAIN[0] = 2.0
    else:
        options[change] = 1
    rerun = run_select(cache=cache)
    assert_identical(rerun, run_select())
    assert rerun.candidates != first.candidates


def test_corrupt_entries_are_recomputed(sweep):
    _, files, data, cache = sweep
    expected = l1sel.select(files, data, cache=cache)
    entries = sorted(cache.glob("*/*.l1sel"))
    contents = [path.read_bytes() for path in entries]
    for number, (path, content) in enumerate(zip(entries, contents, strict=True)):
        flipped = content[:-1] + bytes([content[-1] ^ 1])
        path.write_bytes(
            [b"", content[: len(content) // 2], flipped, contents[0], content][number % 5]
        )
    assert_identical(l1sel.select(files, data, cache=cache), expected)
    assert l1sel.select(files, data, cache=cache).candidate_rows == 0


def test_a_full_disk_raises_and_keeps_existing_entries(sweep):
    _, files, data, cache = sweep
    with limit_file_size(20_000), pytest.raises(OSError, match="cannot write to the cache"):
        l1sel.select(files, data, cache=cache)
    assert not list(cache.glob("*/*.partial"))
    resumed, uncached = l1sel.select(files, data, cache=cache), l1sel.select(files, data)
    assert_identical(resumed, uncached)
    assert resumed.candidate_rows < uncached.candidate_rows


def test_precomputed_features_are_cached(device, tmp_path):
    x = torch.randn(900, 6, device=device)
    pool, y = [x, x[:, 2:], x + torch.randn_like(x)], x.sum(1)
    first, rerun = (l1sel.select_features(pool, y, cache=tmp_path) for _ in range(2))
    assert_identical(rerun, first)
    assert rerun.candidate_rows == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x[:, 0:1]", "x[:, 1:2]"),
        ("x * 1j", "x * 2j"),
        ("x[(1, 2), (3,)]", "x[(1,), (2, 3)]"),
    ],
)
def test_constants_in_code_are_part_of_the_key(first, second):
    first, repeated, second = (eval(f"lambda x: {body}", {}) for body in (first, first, second))
    assert compute_key(first) == compute_key(repeated) != compute_key(second)


@pytest.mark.parametrize(
    "build",
    [
        slice,
        range,
        Fraction,
        operator.itemgetter,
        lambda number: re.compile(str(number)),
        lambda number: collections.deque([number]),
        lambda number: torch.distributions.Normal(0, number),
        lambda number: nn.CrossEntropyLoss(label_smoothing=number / 10),
    ],
)
def test_the_state_of_installed_objects_is_part_of_the_key(build):
    assert compute_key(build(1)) == compute_key(build(1)) != compute_key(build(2))


def compute_key(value):
    return compute_digest(describe_value(value, set()))
