"""The batched executor against the eager one."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import l1sel
from l1sel.execution.batched import BatchedExecutor
from tests.helpers.marks import not_emulated
from tests.helpers.pools import (
    assert_same_run,
    make_pool_and_data,
    make_targets,
    mlp,
    prune_at_random,
    save_pool,
)


def select_both_ways(pool, data, **options):
    """Return the result, after comparing it with the eager one, and the size of each batch."""
    batch_sizes, compute_features = [], BatchedExecutor.compute_features

    def record_batch(executor, candidates, block):
        batch_sizes.append(len(candidates))
        return compute_features(executor, candidates, block)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BatchedExecutor, "compute_features", record_batch)
        result = l1sel.select(pool, data, **options)
        patch.setattr(BatchedExecutor, "supports", staticmethod(lambda _: False))
        expected = l1sel.select(pool, data, **options)
    assert result.winner == expected.winner
    for key, record in expected.candidates.items():
        actual = result.candidates[key]
        assert (actual.status, actual.rows) == (record.status, record.rows)
        assert (actual.nonzero, actual.reason) == (record.nonzero, record.reason)
        assert actual.loss == record.loss or actual.loss == pytest.approx(record.loss, rel=1e-3)
    return result, batch_sizes


def make_pool(model, row_shape=(10,), device="cpu"):
    inputs = torch.randn(300, *row_shape)
    labels = make_targets(model.eval(), inputs)
    pool = [prune_at_random(model, 0.5 - 0.06 * index).to(device) for index in range(8)]
    return pool, (inputs.to(device), labels.to(device))


@not_emulated
@pytest.mark.parametrize("refit", [True, False])
def test_candidates_of_one_architecture_run_together(device, refit):
    pool, data = make_pool_and_data(size=9, rows=600, device=device)
    result, batch_sizes = select_both_ways(pool, data, refit=refit)
    assert result.winner == "best"
    assert max(batch_sizes) == 7  # the example and two checks run eagerly


@settings(max_examples=8)
@given(st.integers(0, 2**31), st.sampled_from(["classification", "regression"]), st.booleans())
def test_any_pool_gets_the_eager_result(seed, task, bias):
    torch.manual_seed(seed)
    pool, data = make_pool_and_data(task, size=6, rows=200, bias=bias)
    assert max(select_both_ways(pool, data, refit=False)[1]) > 1


@not_emulated
def test_buffers_and_convolutions_are_batched(device):
    layers = nn.Conv1d(2, 6, 3), nn.BatchNorm1d(6), nn.ReLU(), nn.Flatten(), nn.Linear(18, 4)
    pool, data = make_pool(nn.Sequential(*layers), (2, 5), device)
    for model in pool:
        model[1].running_mean.normal_(0, 0.1)
    assert max(select_both_ways(pool, data)[1]) > 1


def test_live_masks_and_training_mode_are_batched():
    pool, data = make_pool(nn.Sequential(nn.Dropout(), *mlp()))
    for model in pool:
        prune.random_unstructured(model.train()[1], "weight", 0.2)
    assert max(select_both_ways(pool, data)[1]) > 1


def test_checkpoints_get_the_result_of_their_modules(tmp_path):
    pool, data = make_pool_and_data(size=7, rows=400)
    result, batch_sizes = select_both_ways(l1sel.Checkpoints(save_pool(pool, tmp_path), mlp), data)
    assert max(batch_sizes) > 1
    assert_same_run(result, l1sel.select(pool, data))


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp()[:-1], nn.Linear(16, 4)
        self.gain = nn.Parameter(torch.ones(1, 10))


class BranchOnWeights(Wrapper):
    def forward(self, x):
        return self.head(self.body(x if self.gain[0, 0] else 2 * x))


class WriteToWeights(Wrapper):
    def forward(self, x):
        self.gain.data.clamp_(max=0.5)
        return self.head(self.body(x * self.gain))


class CacheWeights(Wrapper):
    def forward(self, x):
        if not hasattr(self, "cached_gain"):
            self.cached_gain = self.gain.detach().clone()
        return self.head(self.body(x * self.cached_gain))


def test_a_model_that_vmap_rejects_runs_in_turn():
    assert max(select_both_ways(*make_pool(BranchOnWeights()))[1]) > 1


def test_a_model_that_writes_to_its_weights_leaves_the_callers_alone():
    pool, data = make_pool(WriteToWeights())
    for model in pool:
        model.gain.data.mul_(2)
    expected = copy.deepcopy([model.state_dict() for model in pool])
    assert max(select_both_ways(pool, data)[1]) > 1
    torch.testing.assert_close([model.state_dict() for model in pool], expected, atol=0, rtol=0)


def test_checkpoints_of_a_model_that_caches_its_weights_are_not_batched(tmp_path):
    pool, data = make_pool(CacheWeights())
    files = l1sel.Checkpoints(save_pool(dict(enumerate(pool)), tmp_path), CacheWeights)
    assert select_both_ways(files, data)[1] == []


class RequireSmallWeights(Wrapper):
    def forward(self, x):
        if self.gain.max() > 1:
            raise RuntimeError("gain is over 1")
        return self.head(self.body(x))


def test_a_failure_in_a_batch_is_charged_to_its_own_candidate():
    pool, data = make_pool(RequireSmallWeights())
    pool[4].gain.data.fill_(2)
    pool[5].body[0].weight.data.fill_(torch.nan)
    result = select_both_ways(pool, data)[0]
    failed = {key: each.reason for key, each in result.candidates.items() if each.reason}
    assert list(failed) == [4, 5]
    assert "gain is over 1" in failed[4]


class ScaleInput(Wrapper):
    def forward(self, x):
        return self.head(self.body((x[:, :, None] * self.gain).mean(1)))


def test_tensors_outside_any_layer_limit_the_batch(monkeypatch):
    monkeypatch.setattr("l1sel.execution.runner.BATCH_BYTES", (2**18, 2**18))
    wide = select_both_ways(*make_pool(ScaleInput(), (50,)))[1]
    narrow = select_both_ways(*make_pool(ScaleInput(), (1,)))[1]
    assert max(wide) == 1
    assert max(narrow) == 5
