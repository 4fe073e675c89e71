"""`save`, for models with more than plain tensors, and over the files of earlier saves."""

import copy
import dataclasses
import functools
import hashlib
import json
import os
import threading
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import l1sel
from l1sel.io import model_writer
from l1sel.io.model_writer import require_savable
from tests.helpers.checkpoints import ExtraStateLinear
from tests.helpers.model_variants import OutputWrapper
from tests.helpers.pools import make_pool_and_data, mlp
from tests.helpers.report_stub import plain_page  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

X = torch.randn(5, 10)


@pytest.fixture(scope="module")
def result():
    return l1sel.select(*make_pool_and_data(size=1, rows=100))


def save_model(result, model, directory):
    dataclasses.replace(result, model=model).save(directory)
    return directory / json.loads((directory / "report.json").read_text())["model_file"]


def build_quantised():
    return torch.ao.quantization.quantize_dynamic(mlp(), {"0", "2"}, torch.qint8)


def build_with_extra_state():
    layer = ExtraStateLinear(10, 4)
    layer.gain = float(torch.rand(()))
    return nn.Sequential(layer)


def build_tied():
    model = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 10))
    model[1].weight = model[0].weight
    return model


def build_exported():
    return torch.export.export(mlp(), (X,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()


@pytest.mark.parametrize(
    "build", [build_quantised, build_with_extra_state, build_tied, build_exported]
)
def test_a_saved_state_loads_into_a_model_of_its_kind(tmp_path, result, build):
    path, blank = save_model(result, model := build(), tmp_path), build()
    blank.load_state_dict(torch.load(path) if path.suffix == ".pt" else load_file(path))
    assert torch.equal(blank(X), model(X))
    if build is not build_exported:
        (reloaded,) = l1sel.Checkpoints(tmp_path, build, trust=build is build_quantised).values()
        assert torch.equal(reloaded(X), model(X))


def test_a_pickled_winner_is_replaced_by_another_form(tmp_path, result):
    model = build_with_extra_state()
    assert save_model(result, model, tmp_path).name == "model.pt"
    result.save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", "report.html", "report.json"]
    (tmp_path / "model.pt").write_text("the user's")
    result.save(tmp_path)
    with pytest.raises(FileExistsError, match=r"model\.pt was not written by l1sel"):
        save_model(result, model, tmp_path)


def test_a_model_that_cannot_be_saved_is_detected_before_writing(tmp_path, result):
    model = build_with_extra_state()
    model[0].gain = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be saved.*lock"):
        require_savable(model)
    with pytest.raises(ValueError, match=r"'best': the model cannot be saved"):
        save_model(result, model, tmp_path)
    assert os.listdir(tmp_path) == []


def test_dropped_blocks_load_again(tmp_path, result):
    def build():
        return nn.Sequential(
            *(nn.Sequential(nn.Linear(10, 10), nn.Tanh()) for _ in range(3)), mlp()
        )

    model = copy.deepcopy(build())
    model[2] = nn.Identity()
    del model[0]
    save_model(result, model, tmp_path)
    assert torch.equal(l1sel.Checkpoints(tmp_path, build)["model"](X), model(X))


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_result_loads_and_is_replaced(tmp_path, result, version):
    model, metadata = mlp(), {"format": "pt", "generator": "l1sel"}
    for name in ("model", "front-12")[:version]:
        save_file(model.state_dict(), tmp_path / f"{name}.safetensors", metadata)
    (tmp_path / "report.json").write_text(json.dumps({"generator": "l1sel", "format": version}))
    (tmp_path / "report.html").write_text('<meta name="generator" content="l1sel">')
    assert torch.equal(l1sel.Checkpoints(tmp_path, mlp)["model"](X), model(X))
    result.save(tmp_path)
    assert torch.equal(l1sel.Checkpoints(tmp_path, mlp)["model"](X), result.model(X))
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.skipif(os.name != "posix", reason="needs a lock on a directory")
def test_the_staging_directory_of_a_killed_save_is_removed(tmp_path, result):
    (stale := tmp_path / ".l1sel-abcd1234").mkdir()
    (stale / "model.safetensors").touch()
    result.save(tmp_path)
    assert not stale.exists()


class SparseLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(16, 10).relu().to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.weight, x.T).T


def test_sparse_buffers_reload_and_race_from_their_files(tmp_path, result):
    def build_model():
        return nn.Sequential(SparseLinear(), nn.Linear(16, 4))

    save_model(result, model := build_model(), tmp_path)
    pool = l1sel.Checkpoints(tmp_path, build_model)
    assert pool["model"][0].weight.is_sparse
    torch.testing.assert_close(pool["model"](X), model(X))
    torch.save(build_model().state_dict(), tmp_path / "other.pt")
    x = torch.randn(60, 10)
    raced = l1sel.select(l1sel.Checkpoints(tmp_path, build_model), (x, model(x).argmax(1)))
    assert (raced.winner, raced.candidates["other"].reason) == ("model", None)


def test_a_file_that_reloads_with_other_outputs_is_not_published(tmp_path, result, monkeypatch):
    def write_zeros(state, path, metadata):
        save_file({name: 0 * tensor for name, tensor in state.items()}, path, metadata)

    monkeypatch.setattr(model_writer, "save_file", write_zeros)
    with pytest.raises(ValueError, match="other outputs when reloaded"):
        result.save(tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_random_model_passes_the_reload_check(tmp_path, result):
    assert save_model(
        result, OutputWrapper(mlp(), lambda z: z + torch.randn_like(z)), tmp_path
    ).exists()


class Block(nn.Linear):
    def __init__(self, flip=False, activation=torch.relu, mode="", offset=0.0, shift=0):
        super().__init__(10, 10)
        self.flip, self.activation, self.mode, self.shift = flip, activation, mode, shift
        self.register_buffer("offset", torch.tensor(offset), persistent=False)

    def forward(self, x):
        h = super().forward(x.flip(1) if self.flip else x).roll(self.shift, 1)
        return x + self.activation(h) + self.offset + len(self.mode)


def build_blocks(name, values):
    return nn.Sequential(*(Block(**{name: value}) for value in values))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("flip", [False, True, False, True]),
        ("mode", ["", "private/path", "", "private/path"]),
        ("activation", [torch.relu, torch.tanh, torch.relu, torch.tanh]),
        ("activation", [lambda h, scale=scale: scale * h for scale in range(4)]),
        ("activation", [nn.ReLU(), nn.Tanh(), nn.ReLU(), nn.Tanh()]),
        ("offset", [0.0, 1.0, 2.0, 3.0]),
    ],
)
def test_the_blocks_after_a_dropped_one_keep_their_attributes(tmp_path, result, name, values):
    build_model = functools.partial(build_blocks, name, values)
    del (model := build_model())[1]
    assert b"private" not in save_model(result, model, tmp_path).read_bytes()
    assert torch.equal(l1sel.Checkpoints(tmp_path, build_model)["model"](X), model(X))


def write_version_0_3_file(model, directory):
    """That version recorded only each layer's class and numeric attributes."""
    record = {"": ["Sequential", {}]} | {
        name: ["Block", {"in_features": 10, "out_features": 10, "shift": block.shift}]
        for name, block in model.named_children()
    }
    metadata = {"format": "pt", "generator": "l1sel", "l1sel.layers": json.dumps(record)}
    save_file(model.state_dict(), directory / "model.safetensors", metadata)


def test_a_shortened_model_of_version_0_3_loads(tmp_path):
    build_model = functools.partial(build_blocks, "shift", range(4))
    del (model := build_model())[1]
    write_version_0_3_file(model, tmp_path)
    with warnings.catch_warnings(action="error"):
        assert torch.equal(l1sel.Checkpoints(tmp_path, build_model)["model"](X), model(X))


def test_a_file_of_version_0_3_that_fits_several_blocks_warns(tmp_path):
    build_model = functools.partial(build_blocks, "flip", [False, True])
    write_version_0_3_file(build_model()[:1], tmp_path)
    with pytest.warns(UserWarning, match="does not identify which blocks"):
        l1sel.Checkpoints(tmp_path, build_model)["model"]


def test_an_edited_report_cannot_delete_a_file_outside_its_directory(tmp_path, result):
    (outside := tmp_path / "notes.txt").touch()
    result.save(directory := tmp_path / "best")
    files = dict.fromkeys(["../notes.txt", str(outside)], hashlib.sha256().hexdigest())
    (directory / "report.json").write_text(json.dumps({"generator": "l1sel", "files": files}))
    result.save(directory)
    assert outside.exists()
