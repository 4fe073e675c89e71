"""The saved files, the page and the plot."""

import hashlib
import json
import os
import pickle
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import l1sel
from tests.helpers import pools as pools
from tests.helpers.model_variants import copy_with_masks
from tests.helpers.pools import make_pool_and_data, mlp


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def read_report(directory):
    return json.loads((directory / "report.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_loads_into_the_plain_architecture(tmp_path, dtype):
    pool, (x, y) = make_pool_and_data()
    result = l1sel.select([nn.DataParallel(copy_with_masks(pool["best"].to(dtype)))], (x, y))
    result.save(tmp_path / "new" / "out")
    path, plain = tmp_path / "new/out/model.safetensors", mlp().to(dtype)
    plain.load_state_dict(load_file(path), strict=True)
    assert torch.equal(plain(x.to(dtype)), result.model(x.to(dtype)))
    assert {tensor.dtype for tensor in load_file(path).values()} == {dtype}
    torch.save(plain.state_dict(), tmp_path / "dense.pt")
    assert path.stat().st_size <= (tmp_path / "dense.pt").stat().st_size


def test_a_layer_used_twice_is_saved_under_both_names(tmp_path):
    shared = nn.Linear(10, 10)
    model = nn.Sequential(shared, shared, mlp())
    l1sel.select([model], make_pool_and_data()[1]).save(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == model.state_dict().keys()


def test_precomputed_features_save_their_head(tmp_path):
    x, y = make_pool_and_data()[1]
    result = l1sel.select_features({1: x, "1": x[:, :2]}, y)
    result.save(tmp_path)
    head = {"weight": result.weight, "bias": result.bias}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), head)
    saved = read_report(tmp_path)
    assert (saved["winner"], list(saved["candidates"]), saved["before"]) == (
        "1",
        ["1", "'1'"],
        None,
    )


def test_the_report_repeats_the_run(tmp_path):
    pool, data = make_pool_and_data()
    result = l1sel.select(pool | {"bad": nn.ReLU()}, data, seed=np.int64(5), holdout=0.3)
    result.save(tmp_path)
    saved = read_report(tmp_path)
    assert (saved["format"], saved["winner"], saved["after"]) == (2, "best", vars(result.after))
    assert saved["candidates"] == {key: vars(record) for key, record in result.candidates.items()}
    assert (
        saved["model_sha256"]
        == hashlib.sha256(read_files(tmp_path)["model.safetensors"]).hexdigest()
    )
    assert torch.equal(l1sel.select(pool, data, **saved["options"]).weight, result.weight)


def test_a_pair_of_radii_is_saved_as_a_pair(tmp_path):
    x, y = make_pool_and_data(rows=100)[1]
    l1sel.select_features([x], y, method="paper", radius=(2.0, 3.0)).save(tmp_path)
    assert read_report(tmp_path)["options"]["radius"] == [2.0, 3.0]


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts, self.tables, self.in_cell = set(), [], [], [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
        self.in_cell = tag in ("td", "th")

    def handle_endtag(self, tag):
        self.in_cell = False

    def handle_data(self, data):
        self.texts.append(data)
        if self.in_cell:
            self.tables[-1][-1][-1] += data


def test_the_page_is_self_contained_and_keeps_names_as_text(tmp_path):
    pool, data = make_pool_and_data()
    winner, duplicate, bad = "<script>1</script>", r"$\frac$ 模型 {{ 1 }}", "<b>\udc80"
    result = l1sel.select({winner: pool["best"], duplicate: pool["best"], bad: nn.ReLU()}, data)
    result.save(tmp_path)
    for html in ((tmp_path / "report.html").read_text("utf-8"), result._repr_html_()):
        page = ParsedPage(html)
        assert not page.tags & {"script", "b", "link"}
        assert [link[:15] for link in page.links] == ["data:image/png;"] * 2
        assert {f"Winner: {winner}", "not distinguishable", duplicate, r"<b>\udc80"} <= set(
            page.texts
        )
        assert result.candidates[bad].reason in page.texts
    assert "body" not in ParsedPage(result._repr_html_()).tags
    names = {label.get_text() for label in result.plot().axes[1].texts}
    assert names == {winner, r"$\frac$ ?? {{ 1 }} (rank 2)"}


def test_the_page_opens_with_the_held_out_metrics_and_gives_no_other_loss():
    pool, (x, y) = make_pool_and_data(rows=3000)
    dense, pool["squashed"] = pool.pop("best"), nn.Sequential(mlp(), nn.Tanh())
    holdout = x[:500], y[:500]
    result = l1sel.select(pool, (x[500:], y[500:]), holdout=holdout, dense=dense, repair=False)
    metrics, classes, standings, as_is, _ = ParsedPage(result._repr_html_()).tables

    assert metrics[0] == ["On 500 held-out rows", "dense", "pruned", "refitted"]
    predictions = [
        model(holdout[0]).argmax(1) for model in (dense, pool[result.winner], result.model)
    ]
    for cell, prediction in zip(metrics[1][1:], predictions, strict=True):
        assert cell.startswith(f"{float((prediction == holdout[1]).double().mean()):.1%} (")
    for k, row in enumerate(classes[1:]):
        recall = [(prediction[holdout[1] == k] == k).double().mean() for prediction in predictions]
        precision = [
            (holdout[1][prediction == k] == k).double().mean() for prediction in predictions
        ]
        assert row == [
            str(k),
            *(f"{fraction:.1%}".replace("nan%", "") for fraction in recall + precision),
        ]
    assert len(classes) == 5
    costs = result.plot().axes[1]
    assert (costs.get_xlim()[0], costs.lines[0].get_xdata()[0]) == (0, result.dense.nonzero)

    assert [row[1] for row in standings[1:]] == result.ranking
    assert standings[1][2:4] == ["winner", "lowest"]
    eliminated = [row for row in standings if row[2].startswith("eliminated after")]
    assert len(eliminated) == sum(r.status == "eliminated" for r in result.candidates.values()) > 0
    assert not any(row[3] for row in eliminated)
    assert as_is[1:] == [["squashed", result.candidates["squashed"].as_is]]


def test_the_plot_shows_the_history_and_names_losses_on_the_same_rows():
    result = l1sel.select(*make_pool_and_data(rows=3000))
    race, costs = result.plot().axes
    first, loser = result.history[0], result.ranking[-1]
    starts = [line[0, 1] for line in race.collections[0].get_segments()]  # of the eliminated
    loss_gap = first.loss[first.keys.index(loser)] / min(first.loss) - 1
    assert pytest.approx(loss_gap) in starts
    full = [epoch for epoch in result.history if len(epoch.keys) == 7][-1]
    winner_loss = full.loss[full.keys.index("best")]
    assert {label.get_text(): label.xy for label in costs.texts} == {
        key: pytest.approx((result.candidates[key].nonzero, loss / winner_loss - 1))
        for key, loss in zip(full.keys, full.loss, strict=True)
    }


def test_a_front_is_plotted_by_its_custom_cost_after_the_refit():
    pool, data = make_pool_and_data(size=2)
    custom_costs = {"net0": 1.5, "net1": 2.5, "best": 4}
    result = l1sel.select(pool, data, front=custom_costs)
    assert {label.get_text(): label.xy for label in result.plot().axes[1].texts} == {
        point.winner: (custom_costs[point.winner], point.after.accuracy) for point in result.front
    }
    front = ParsedPage(result._repr_html_()).tables[2]
    assert [(row[0], row[-1]) for row in (front[1], front[-1])] == [("net0", "1.5"), ("best", "4")]


def test_a_loss_below_zero_is_shown_in_differences():
    def loss(output, y):
        return nn.functional.cross_entropy(output, y, reduction="none") - 10

    result = l1sel.select(*make_pool_and_data(size=1), loss=loss, method="exhaustive", refit=False)
    loss_gap = result.candidates["net0"].loss - result.candidates["best"].loss
    assert ParsedPage(result._repr_html_()).tables[2][2][3] == f"+{loss_gap:.3g}"
    assert result.plot().axes[1].texts[-1].xy[1] == pytest.approx(loss_gap)


@pytest.mark.parametrize("earlier", [True, False])
@pytest.mark.parametrize(("call", "count"), [("fsync", 1), *(("replace", n) for n in (1, 2, 3))])
def test_an_interrupted_write_leaves_the_directory_unchanged(
    tmp_path, monkeypatch, earlier, call, count
):
    pool, data = make_pool_and_data(size=1, rows=100)
    if earlier:
        l1sel.select([pool["net0"]], data).save(tmp_path)
    before, calls, original = read_files(tmp_path), [], getattr(os, call)

    def interrupt_call(*arguments):
        calls.append(arguments)
        if len(calls) == count:
            raise KeyboardInterrupt
        original(*arguments)

    monkeypatch.setattr(os, call, interrupt_call)
    with pytest.raises(KeyboardInterrupt):
        l1sel.select(pool, data).save(tmp_path)
    assert read_files(tmp_path) == before


def test_an_earlier_result_is_replaced_unless_it_is_an_input(tmp_path):
    pool, data = make_pool_and_data()
    l1sel.select([pool["net0"]], data).save(tmp_path)
    l1sel.select(pool, data).save(tmp_path)
    assert read_report(tmp_path)["winner"] == "best"
    before, reloaded = read_files(tmp_path), l1sel.Checkpoints(tmp_path, model=mlp)
    for candidates in (reloaded, list(reloaded.values())):
        with pytest.raises(FileExistsError, match="is an input"):
            l1sel.select(candidates, data).save(tmp_path)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("name", ["model.safetensors", "report.json", "report.html"])
def test_unrelated_files_are_not_replaced(tmp_path, name):
    save_file(mlp().state_dict(), tmp_path / name)
    before = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="not written by l1sel"):
        l1sel.select(*make_pool_and_data()).save(tmp_path)
    assert read_files(tmp_path) == before


def test_the_options_of_a_format_1_report_still_give_its_lasso():
    stored = json.loads(
        '{"method": "race", "task": null, "head": null, "penalty": 0.1, "epochs": null, '
        '"radius": null, "delta": 0.05, "tolerance": 0.01, "holdout": 0, "regrow": false, '
        '"device": "cpu", "seed": 0}'
    )
    pool, (x, y) = make_pool_and_data()
    features, mask = pool["best"][:4](x).detach(), pool["best"][4].weight != 0
    std = features.std(0, correction=0)
    lasso = l1sel.multinomial([features / std], y, 0.1 / len(y) ** 0.5, mask=mask)
    weight = l1sel.select(pool, (x, y), **stored).weight
    torch.testing.assert_close(weight * std, lasso.weight[0], atol=1e-3, rtol=0)


def test_a_pickled_result_still_saves_its_checkpoints_dtype(tmp_path):
    pool, data = make_pool_and_data(size=1)
    directory = pools.save_pool(
        {key: model.half() for key, model in pool.items()}, tmp_path / "runs"
    )
    pickle.loads(pickle.dumps(l1sel.select(l1sel.Checkpoints(directory, mlp), data))).save(tmp_path)
    assert {t.dtype for t in load_file(tmp_path / "model.safetensors").values()} == {torch.float16}
