"""Candidates that fail, and input that must be rejected before any long computation."""

import pytest
import torch
from torch import nn

import l1sel
from tests.helpers.pools import make_pool_and_data, mlp


class FaultInjector(nn.Module):
    """Replaces the input `row` with `value`, or raises on it if `value` is None."""

    def __init__(self, row, value):
        super().__init__()
        self.row, self.value = row, value

    def forward(self, x):
        hit = (x == self.row).all(1, keepdim=True)
        if self.value is None and hit.any():
            raise RuntimeError("injected")
        return x.masked_fill(hit, self.value or 0)


@pytest.mark.parametrize(("value", "reason"), [(None, "injected"), (torch.nan, "NaN")])
@pytest.mark.parametrize(
    ("device", "row"),
    [
        *(("cpu", row) for row in range(0, 1500, 125)),
        ("emulated", 750),  # it is slow, and the row decides nothing in the kernels
        *(pytest.param("cuda", row, marks=pytest.mark.gpu) for row in range(0, 1500, 125)),
    ],
    indirect=["device"],
)
def test_the_next_best_wins_whenever_the_leader_fails(device, value, reason, row):
    pool, (x, y) = make_pool_and_data(device=device)
    faulty = nn.Sequential(FaultInjector(x[row], value), pool.pop("best"))
    result = l1sel.select({"faulty": faulty, **pool}, (x, y))
    exhaustive = l1sel.select(pool, (x, y), method="exhaustive")
    assert result.candidates["faulty"].status == "failed"
    assert reason in result.candidates["faulty"].reason
    assert (
        exhaustive.candidates[result.winner].loss
        <= 1.01 * exhaustive.candidates[exhaustive.winner].loss
    )


def test_incompatible_candidates_fail_alone():
    pool, data = make_pool_and_data()
    incompatible = {"state": mlp().state_dict(), "narrow": nn.Linear(3, 4), "classes": mlp(9)}
    result = l1sel.select(incompatible | pool, data)
    assert result.winner == "best"
    assert "not an nn.Module" in result.candidates["state"].reason
    assert "shapes cannot be multiplied" in result.candidates["narrow"].reason
    assert "9 outputs" in result.candidates["classes"].reason


@pytest.mark.parametrize(
    "target",
    [
        "models.cloning._bake",
        "models.head.is_close",
        "models.head.Head.compute_features",
        "models.inspection.count_bytes",
        "sources.network.independent_copy",
        "sources.network.zero_unused_weights",
        "pipeline.final_refit.compute_metrics",
    ],
)
def test_an_internal_type_error_propagates(monkeypatch, target):
    monkeypatch.setattr(f"l1sel.{target}", None)
    with pytest.raises(TypeError, match="'NoneType' object is not callable"):
        l1sel.select(*make_pool_and_data(size=1, rows=200))


@pytest.mark.parametrize(
    "target", ["models.cloning._bake", "models.head.is_close", "models.costs._count_operator_macs"]
)
def test_an_internal_value_error_propagates(monkeypatch, target):
    def raise_error(*_, **__):
        raise ValueError("internal error")

    monkeypatch.setattr(f"l1sel.{target}", raise_error)
    with pytest.raises(ValueError, match=r"^internal error$"):
        l1sel.select(*make_pool_and_data(size=1, rows=200))


def test_an_error_of_a_built_in_forward_function_fails_its_candidate():
    pool, data = make_pool_and_data(size=1, rows=200)
    model = mlp()
    model.__class__ = type("Unwrapped", (nn.Sequential,), {"__call__": torch.matmul})
    result = l1sel.select(pool | {"broken": model}, data)
    assert "TypeError" in result.candidates["broken"].reason


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_an_out_of_memory_error_propagates(error, rows):
    pool, data = make_pool_and_data(size=1)
    batch_sizes = []

    def raise_after_rows(_, inputs):
        batch_sizes.append(len(inputs[0]))
        if sum(batch_sizes) > rows:
            raise error

    pool["best"].register_forward_pre_hook(raise_after_rows)
    with pytest.raises(error):
        l1sel.select(pool, data)


def test_non_finite_precomputed_features_fail_alone():
    x, y = torch.randn(500, 3), torch.randint(3, (500,))
    result = l1sel.select_features({"inf": x / 0, "valid": x}, y)
    assert (result.winner, result.candidates["inf"].status) == ("valid", "failed")


X, Y = torch.randn(20, 10), torch.arange(20) % 4
NAN_X = X.index_fill(0, torch.tensor(13), torch.nan)


@pytest.mark.parametrize(
    ("candidates", "data", "options", "message"),
    [
        ([], (X, Y), {}, "no candidates"),
        (mlp(), (X, Y), {}, "a sequence or a mapping"),
        ([mlp()], (X[:0], Y[:0]), {}, "no rows"),
        ([mlp()], (X[:1], Y[:1]), {}, "too few rows"),
        ([mlp()], X, {}, "no targets"),
        ([mlp()], (X, Y[:19]), {}, "lengths differ"),
        ([mlp()], (X, Y + 1), {}, "labels out of range: y runs from 1 to 4, not 0 to 3"),
        ([mlp()], (X, Y - 1), {}, "labels out of range"),
        ([mlp()], (X, Y / 3), {}, "whole numbers"),
        ([mlp()], (X, ["cat"] * 20), {}, "must hold numbers"),
        ([mlp(1)], (X, NAN_X[:, 0]), {}, "y has NaN"),
        ([mlp(1)], (X, Y % 2 + 1), {}, "ambiguous"),
        ([mlp(3)], (X, X[:, :2]), {}, "the head has 3 outputs"),
        ([mlp(), mlp()], (NAN_X, Y), {}, r"(?s)all 2 candidates failed.*NaN.*as x does"),
        ([mlp()], (X, Y), {"method": "fast"}, "method must be one of"),
        ([mlp()], (X, Y), {"holdout": 1}, "holdout must be"),
        ([mlp()], (X, Y), {"holdout": (X, Y + 5)}, "labels out of range"),
        ([mlp()], (X, Y), {"delta": 0}, "delta must be"),
        ([mlp()], (X, Y), {"penalty": -1}, "penalty must be"),
        ([mlp()], (X, Y), {"radius": 1}, "radius belongs to"),
        ([mlp()], (X, Y), {"head": "fc"}, "head='fc' is not .* '4'"),
        ([mlp()], (X, Y), {"tolerence": 1}, "tolerence"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(candidates, data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        l1sel.select(candidates, data, **options)


def test_invalid_precomputed_features_are_rejected():
    with pytest.raises(ValueError, match="'short' has 19 rows"):
        l1sel.select_features({"valid": X, "short": X[:19]}, Y)
    with pytest.raises(ValueError, match="ambiguous"):
        l1sel.select_features([X], Y.float())
