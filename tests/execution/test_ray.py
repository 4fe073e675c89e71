"""`backend="ray"`, on a real instance."""

import importlib.util
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn

import l1sel
from tests.helpers.local_ray import start_local_ray
from tests.helpers.pools import assert_same_run, make_pool_and_data, mlp, prune_at_random, save_pool
from tests.helpers.reconstruction import make_repair_case
from tests.helpers.synthetic_pools import FEATURE_POOLS

# Ray leaves its log files and child processes to the garbage collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore::FutureWarning",
)


# Not `importorskip`: `local_ray` must set the environment before Ray is imported.
requires_ray = pytest.mark.skipif(
    importlib.util.find_spec("ray") is None, reason="Ray is not installed"
)


@pytest.fixture(scope="module")
def cluster():
    with start_local_ray(2) as address:
        yield address


@requires_ray
def test_modules_give_the_local_result_and_failures_are_named(cluster):
    pool, data = make_pool_and_data(rows=3000, size=9)
    prune.l1_unstructured(pool["best"][0], "weight", 0.05)
    parametrizations.weight_norm(pool["net1"][2])
    pool |= {"headless": nn.ReLU(), "text": "net.pt"}
    local, remote = (l1sel.select(pool, data, backend=b, front=True) for b in ("local", "ray"))
    assert cluster.startswith("127.0.0.1:")
    assert_same_run(remote, local)
    assert [p.winner for p in remote.front] == [p.winner for p in local.front]
    assert "not an nn.Module" in remote.candidates["text"].reason


@requires_ray
def test_precomputed_features_give_the_local_result(cluster):
    pool, y = FEATURE_POOLS["sorted rows"](6000, 30)
    local, remote = (l1sel.select_features(pool, y, backend=b) for b in ("local", "ray"))
    assert_same_run(remote, local)
    assert remote.candidate_rows == local.candidate_rows


def compute_absolute_error(output, y):
    return (output - y).abs().sum(1)


@requires_ray
@pytest.mark.parametrize("refit", [True, False])
def test_a_custom_loss_gives_the_local_result(cluster, refit):
    pool, data = make_pool_and_data("regression", rows=600, size=3)
    options = {"loss": compute_absolute_error, "refit": refit}
    local, remote = (l1sel.select(pool, data, backend=b, **options) for b in ("local", "ray"))
    assert (remote.winner, remote.after.loss) == ("best", pytest.approx(local.after.loss, 1e-4))
    for key, record in local.candidates.items():
        assert remote.candidates[key].loss == pytest.approx(record.loss, 1e-4)


@requires_ray
def test_checkpoints_of_several_widths_beyond_the_memory_budget(cluster, tmp_path):
    pool, data = make_pool_and_data(size=7)
    narrow = {f"narrow{width}": mlp(width=width) for width in (12, 14)}
    directory = tmp_path / "runs"
    directory.mkdir()
    for key, model in (pool | narrow).items():
        torch.save(model, directory / f"{key}.pt")
    (directory / "truncated.pt").write_bytes((directory / "best.pt").read_bytes()[:300])
    checkpoints = l1sel.Checkpoints(directory, trust=True)
    expected = l1sel.select(checkpoints, data)
    options = {"backend": "ray", "cache": tmp_path / "cache", "memory_mb": 0.01}
    assert_same_run(l1sel.select(checkpoints, data, **options), expected)
    rerun = l1sel.select(checkpoints, data, **options)
    assert_same_run(rerun, expected)
    assert (rerun.candidate_rows, rerun.candidates["truncated"].status) == (0, "failed")


@requires_ray
def test_a_checkpoint_that_changes_during_the_race_fails(cluster, tmp_path, monkeypatch):
    from l1sel.execution.ray.executor import RayExecutor

    pool, data = make_pool_and_data(size=3)
    directory, compute_features = save_pool(pool, tmp_path / "runs"), RayExecutor.compute_features

    def compute_and_overwrite(*arguments):
        features = compute_features(*arguments)
        save_pool({"best": pool["best"]}, directory)
        return features

    monkeypatch.setattr(RayExecutor, "compute_features", compute_and_overwrite)
    result = l1sel.select(l1sel.Checkpoints(directory, mlp), data, backend="ray")
    assert result.winner != "best"
    assert "changed during the run" in result.candidates["best"].reason


class LoggingModel(nn.Sequential):
    """Appends its process id and the first column of its input to the file `log_path`."""

    invalid_value = None  # of the first column; it raises an error

    def forward(self, x):
        values = x[:, 0].tolist()
        if self.invalid_value in values:
            raise ValueError("invalid row")
        with open(self.log_path, "a") as file:
            file.write("".join(f"{os.getpid()} {value}\n" for value in values))
        return super().forward(x)


def add_logging(pool, output_directory):
    """Return `pool` as `LoggingModel`s of distinct architectures, so that each runs eagerly."""
    models = {}
    for index, (key, model) in enumerate(pool.items()):
        models[key] = LoggingModel(*[nn.Identity() for _ in range(index)], *model)
        models[key].log_path = str(output_directory / key)
    return models


def read_log(model):
    """Return the (process id, first value) of each row that `model` has run."""
    lines = map(str.split, Path(model.log_path).read_text().splitlines())
    return [(int(process_id), float(value)) for process_id, value in lines]


@requires_ray
def test_a_failure_reruns_no_other_candidate_and_the_driver_runs_no_loser(cluster, tmp_path):
    pool, (x, y) = make_pool_and_data(rows=300, size=5)
    pool = add_logging(pool, tmp_path)
    pool["net3"].invalid_value = float(x[151, 0])
    result = l1sel.select(pool, (x, y), backend="ray", epochs=1, holdout=0)
    assert result.winner == "best"
    assert "invalid row" in result.candidates["net3"].reason
    process_ids = set()
    for key in "net1", "net2", "net4":
        log = read_log(pool[key])
        assert Counter(value for _, value in log)[float(x[151, 0])] == 1
        process_ids |= {process_id for process_id, _ in log}
    assert len(process_ids) == 2
    assert os.getpid() not in process_ids


@requires_ray
def test_the_workers_share_the_rows_of_a_single_candidate(cluster, tmp_path):
    pool, (x, y) = make_pool_and_data(rows=1000, size=1)
    pool = add_logging({"best": pool["best"]}, tmp_path)
    remote = l1sel.select(pool, (x, y), backend="ray", holdout=0)
    log = [entry for entry in set(read_log(pool["best"])) if entry[0] != os.getpid()]
    row_counts = Counter(process_id for process_id, _ in log).values()
    assert list(row_counts) == pytest.approx([500, 500], abs=60)  # the probe adds to one
    assert_same_run(remote, l1sel.select(pool, (x, y), holdout=0))


class SortedTagger(nn.Module):
    """Labels each token, and runs only on batches that are sorted by length."""

    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 10, batch_first=True), nn.Linear(10, 3)

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, True)
        return self.head(rnn.pad_packed_sequence(self.gru(packed)[0], True)[0])


@requires_ray
def test_a_tagger_on_batches_of_several_shapes_gives_the_local_result(cluster):
    dense, batches = SortedTagger(), []
    for index in range(12):
        lengths = torch.randint(1, 6 + index % 3, (24,)).sort(descending=True).values
        x = rnn.pad_sequence([torch.randn(length, 3) for length in lengths], True)
        padding = torch.arange(x.shape[1]) >= lengths[:, None]
        batches.append((x, lengths, dense(x, lengths).argmax(2).masked_fill(padding, -100)))
    pool = [prune_at_random(dense, 0.1)]
    local, remote = (l1sel.select(pool, batches, backend=b) for b in ("local", "ray"))
    assert_same_run(remote, local)


@requires_ray
def test_the_winner_is_repaired_as_it_is_locally(cluster):
    dense, pool, data, _ = make_repair_case()
    local, remote = (l1sel.select(pool, data, dense=dense, backend=b) for b in ("local", "ray"))
    assert remote.repaired
    torch.testing.assert_close(remote.model.state_dict(), local.model.state_dict())


class CrashingModel(nn.Sequential):
    """Kills its worker process once, in a late epoch."""

    def forward(self, x):
        if len(x) > 500 and os.getpid() != self.driver_pid and not os.path.exists(self.marker_path):
            Path(self.marker_path).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)


@requires_ray
def test_a_killed_worker_does_not_change_the_result(cluster, tmp_path):
    pool, data = make_pool_and_data(rows=3000, size=9)
    pool["best"] = CrashingModel(*pool["best"])
    pool["best"].marker_path, pool["best"].driver_pid = str(tmp_path / "killed"), os.getpid()
    assert_same_run(l1sel.select(pool, data, backend="ray"), l1sel.select(pool, data))
    assert (tmp_path / "killed").exists()


@requires_ray
def test_the_command_line_joins_the_cluster_and_fills_a_cache(cluster, tmp_path):
    pool, (x, y) = make_pool_and_data()
    directory = save_pool(pool, tmp_path / "runs")
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    arguments = (
        f"select runs --model tests.helpers.pools:mlp --data rows.npz --cache cache --ray {cluster}"
    )
    command = [sys.executable, "-c", "from l1sel.cli.app import app; app()", *arguments.split()]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "Winner: best" in run.stdout, run.stderr
    rerun = l1sel.select(l1sel.Checkpoints(directory, mlp), (x, y), cache=tmp_path / "cache")
    assert (rerun.winner, rerun.candidate_rows) == ("best", 0)


@requires_ray
def test_without_a_cluster_none_is_started():
    code = (
        "import l1sel, torch\n"
        "l1sel.select_features([torch.randn(9, 2)], torch.randn(9), backend='ray')"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert "call ray.init first" in run.stderr
