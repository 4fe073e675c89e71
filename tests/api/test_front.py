"""Quality against cost."""

import json

import pytest
import torch
from safetensors.torch import load_file

import l1sel
from tests.helpers.marks import not_emulated
from tests.helpers.pools import make_targets, mlp, prune_at_random


@pytest.fixture
def mixed():
    dense, x = mlp(), 2 * torch.randn(4000, 10)
    shares = (0.05, 0.3, 0.5, 0.7, 0.85)
    pool = {f"{s}/{i}": prune_at_random(dense, s) for s in shares for i in range(5)}
    return pool, (x, make_targets(dense, x))


@not_emulated
def test_the_front_is_that_of_the_exhaustive_losses(device, mixed, monkeypatch):
    result = l1sel.select(*mixed, front=True, device=device if device.type == "cuda" else None)
    monkeypatch.undo()  # the reference comes from the CPU's solver
    full = l1sel.select(*mixed, method="exhaustive").candidates
    sizes = [point.after.nonzero for point in result.front]
    losses = [full[point.winner].loss for point in result.front]
    assert len(sizes) >= 5
    assert sizes == sorted(set(sizes))
    assert losses == sorted(losses, reverse=True)
    assert result.front[-1].winner == result.winner
    for record in full.values():
        rivals = [loss for size, loss in zip(sizes, losses, strict=True) if size <= record.nonzero]
        assert min(rivals) <= 1.01 * record.loss
    assert result.candidate_rows < 0.95 * 25 * result.rows  # the front itself runs on all rows


def test_a_candidate_is_dropped_only_for_one_that_is_no_larger(mixed):
    result = l1sel.select(*mixed, front=True)
    for epoch in result.history[:-1]:
        field = [
            (result.candidates[k].nonzero, loss)
            for k, loss in zip(epoch.keys, epoch.loss, strict=True)
        ]
        for (size, loss), kept in zip(field, epoch.kept, strict=True):
            assert kept or any(other <= size and lower < loss for other, lower in field)


def test_a_limit_gives_the_best_that_is_within_it(mixed):
    pool, data = mixed
    result = l1sel.select(pool, data, max_weights=400)
    within = {key: pool[key] for key, record in result.candidates.items() if record.nonzero <= 400}
    assert result.after.nonzero <= 400
    assert result.winner == l1sel.select(within, data).winner
    assert result.candidates["0.05/0"].reason == "exceeds max_weights=400"
    assert l1sel.select(pool, data, max_weights=400, regrow=True).after.nonzero <= 400
    with pytest.raises(ValueError, match="no candidate is within max_weights=5; the smallest"):
        l1sel.select(pool, data, max_weights=5)


def test_every_point_is_saved_as_a_model_and_old_points_go(mixed, tmp_path):
    result, x = l1sel.select(*mixed, front=True), mixed[1][0]
    result.save(tmp_path)
    listed = json.loads((tmp_path / "report.json").read_text())["front"]
    for entry, point in zip(listed, result.front, strict=True):
        model = mlp()
        model.load_state_dict(load_file(tmp_path / entry["file"]), strict=True)
        assert entry["candidate"] == point.winner
        assert torch.equal(model(x), point.model(x))
    assert "Quality against cost" in (tmp_path / "report.html").read_text()
    with pytest.raises(FileExistsError, match="is an input"):
        l1sel.select(l1sel.Checkpoints(tmp_path / listed[0]["file"], mlp), mixed[1]).save(tmp_path)
    l1sel.select(*mixed).save(tmp_path)
    assert not list(tmp_path.glob("front-*"))
