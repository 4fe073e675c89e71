from unittest import mock

import pytest
import torch
from torch import nn

import l1sel

MACS = {width: 6 * width + width * 3 for width in (2, 8, 32)}


@pytest.fixture(scope="module")
def pool():
    """Networks by width, of which the wider are the better, and rows that the widest labelled."""
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3, bias=False))
    wide[2].weight.data *= 30 * 0.6 ** torch.arange(32)
    nets = {}
    for width in MACS:
        nets[width] = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, 3, bias=False))
        for own, theirs in zip(nets[width].parameters(), wide.parameters(), strict=True):
            own.data = theirs.data[tuple(map(slice, own.shape))].clone()
    x = torch.randn(1500, 6)
    return nets, (x, wide(x).argmax(1))


@pytest.mark.parametrize(
    ("limit", "winner"),
    [({"max_macs": MACS[8]}, 8), ({"max_macs": MACS[8] - 1}, 2), ({"max_bytes": 4 * 10 * 8}, 8)],
)
def test_the_best_within_a_limit_wins(pool, limit, winner):
    result = l1sel.select(*pool, refit=False, **limit)
    assert (result.winner, result.after.macs, result.after.bytes) == (
        winner,
        MACS[winner],
        40 * winner,
    )
    ((name, value),) = limit.items()
    record = result.candidates[32]
    assert (record.status, record.rows) == ("over_budget", 0)
    assert record.reason == f"exceeds {name}={value}"
    assert f"not run: exceeds {name}" in result._repr_html_()
    assert result.after.ms is None


def test_a_limit_out_of_reach_names_the_smallest(pool):
    with pytest.raises(ValueError, match=f"the smallest, 2, needs {MACS[2]}"):
        l1sel.select(*pool, max_macs=1)


def test_times_decide_max_ms_and_a_front(pool, monkeypatch):
    def clock(models, inputs):
        return [{2: 3.0, 8: 1.0, 32: 5.0}[model[0].out_features] for model in models]

    monkeypatch.setattr("l1sel.pipeline.timing.measure_ms", clock)
    result = l1sel.select(*pool, refit=False, max_ms=4, front="ms")
    assert (result.winner, result.after.ms) == (8, pytest.approx(1))
    assert [point.winner for point in result.front] == [8]


@pytest.mark.parametrize(
    ("front", "expected"), [("macs", [2, 8]), ("bytes", [2, 8]), ({2: 5, 8: 1}, [8])]
)
def test_a_front_goes_by_its_cost(pool, front, expected):
    nets, rows = pool
    result = l1sel.select({2: nets[2], 8: nets[8]}, rows, refit=False, front=front)
    assert [point.winner for point in result.front] == expected


@pytest.mark.parametrize(("drop", "winner"), [(0.9, 2), (0.08, 8), (0.03, 32)])
def test_max_drop_takes_the_cheapest_within_it(pool, drop, winner):
    nets, rows = pool
    result = l1sel.select(nets, rows, dense=nets[32], max_drop=drop, refit=False, repair=False)
    assert (result.winner, result.notes) == (winner, [])
    assert result.after.accuracy >= result.dense.accuracy - drop


def test_a_network_just_past_max_drop_is_rarely_taken(pool):
    """Going by its accuracy on the rows alone would take it in about half of the runs."""
    nets, _ = pool
    x = torch.randn(40, 600, 6, generator=torch.Generator().manual_seed(0))
    y = nets[32](x).argmax(2)
    lost = float((nets[2](x).argmax(2) != y).double().mean())
    options = {"dense": nets[32], "max_drop": 0.98 * lost, "refit": False, "repair": False}
    both = {width: nets[width] for width in (2, 32)}
    winners = [l1sel.select(both, rows, **options).winner for rows in zip(x, y, strict=True)]
    assert winners.count(2) <= 4


def test_max_drop_says_when_no_candidate_is_within_it(pool):
    nets, rows = pool
    options = {"dense": nets[32], "max_drop": 0.003, "refit": False, "repair": False}
    result = l1sel.select({2: nets[2], 8: nets[8]}, rows, **options)
    assert result.winner == 8
    assert "cannot show" in result.notes[0]


def select_without_race(dense, rows, **options):
    """Call `select` on `dense` alone, and fail if the race starts."""
    with mock.patch("l1sel.pipeline.selection.run_race", side_effect=AssertionError):
        l1sel.select([dense], rows, dense=dense, **options)


def test_max_drop_refuses_too_few_rows_before_the_run(pool):
    nets, (x, y) = pool
    with pytest.raises(ValueError, match="cannot be certified on 180 independent rows"):
        select_without_race(nets[32], (x[:200], y[:200]), max_drop=0.01)


def make_classifier(class_count, row_count):
    """Return a nearest-centre classifier, and rows of uniformly drawn classes."""
    centres = nn.functional.normalize(torch.randn(class_count, 32))
    dense = nn.Linear(32, class_count, bias=False).requires_grad_(False)
    dense.weight.copy_(20 * centres)
    y = torch.randint(class_count, (row_count,))
    return dense, centres[y] + 0.1 * torch.randn(row_count, 32), y


@pytest.mark.parametrize("stray_count", [0, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_max_drop_refuses_rows_that_lack_classes(stray_count, class_weight):
    dense, x, y = make_classifier(10, 5000)
    kept = (y == 1) | ((y != 1).cumsum(0) <= stray_count)
    rows, options = (x[kept], y[kept]), {"max_drop": 0.03, "repair": False}
    with pytest.raises(ValueError, match=r"[6-9] of the 10 classes .* have no rows"):
        select_without_race(dense, rows, class_weight=class_weight, **options)
    assert not l1sel.select([dense], rows, dense=dense, class_weight=[1] * 10, **options).notes


def test_max_drop_accepts_classes_that_are_absent_by_chance():
    dense, x, y = make_classifier(1000, 600)
    result = l1sel.select([dense], (x, y), dense=dense, max_drop=0.01, repair=False)
    assert not result.notes


def test_max_drop_judges_absent_classes_by_the_rarest_present_ones():
    """The cheap model knows the 10 frequent classes of 400, and loses 5 points on the rows."""
    dense, x, y = make_classifier(400, 80_000)
    rows = torch.cat([(y < 10).nonzero()[:1500, 0], (y >= 10).nonzero()[:80, 0]])
    cheap = nn.Linear(32, 400, bias=False).requires_grad_(False)
    cheap.weight.copy_(dense.weight * (torch.arange(400) < 10)[:, None])
    options = {"dense": dense, "max_drop": 0.1, "refit": False, "repair": False, "front": True}
    pool, data = {"cheap": cheap, "dense": dense}, (x[rows], y[rows])
    assert l1sel.select(pool, data, **options).winner == "dense"
    assert l1sel.select(pool, data, class_weight=[1] * 400, **options).winner == "cheap"


@pytest.mark.parametrize("has_labels", [True, False])
def test_max_drop_holds_for_a_target_of_small_scale(has_labels):
    """The race eliminates the only candidate within it, for its error on the large target."""
    scales, x = torch.tensor([1000.0, 1.0, 0.0]), torch.randn(4000, 3)
    models = {}
    for key, gains in {"dense": (1, 1, 1), "cheap": (1, 0.2, 1), "costly": (0.8, 1, 1)}.items():
        models[key] = nn.Linear(3, 3, bias=False).requires_grad_(False)
        models[key].weight.copy_((scales * torch.tensor(gains)).diag())
    options = {"dense": models.pop("dense"), "front": {"cheap": 1, "costly": 2}, "repair": False}
    data = (x, scales * (x + torch.randn_like(x))) if has_labels else x
    result = l1sel.select(models, data, max_drop=0.1, refit=False, **options)
    assert result.candidates["costly"].rows < result.rows
    assert (result.winner, result.notes) == ("costly", [])


def test_a_selection_exports_its_model(pool, tmp_path):
    nets, (x, y) = pool
    result = l1sel.select([nets[8]], (x, y))
    result.export(tmp_path / "small.pt2")
    torch.testing.assert_close(
        torch.export.load(tmp_path / "small.pt2").module()(x), result.model(x)
    )
