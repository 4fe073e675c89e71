"""How files are read: every format and layout that torch writes, and damaged ones."""

import os
import pickle
import warnings
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import l1sel
from l1sel.io.checkpoints.reading import read_file
from tests.helpers.checkpoints import (
    ExtraStateLinear,
    assert_same_state_dict,
    compute_masks,
    save_and_load,
)
from tests.helpers.pools import mlp, prune_at_random


@pytest.mark.parametrize("archive", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tensors_are_those_that_torch_loads(tmp_path, protocol, archive):
    base = torch.randn(6, 8)
    marked = base.clone()
    marked.remark = "kept"
    with warnings.catch_warnings(action="ignore"):
        tensors = {
            "view": base[1:, 2::3].T,
            "expanded": base[0].expand(3, 8),
            "scalar": base[2, 2],
            "empty": base[:0].clone(),
            "parameter": nn.Parameter(base),
            "marked": marked,
            "coo": base.relu().to_sparse(),
            "csr": base.relu().to_sparse_csr(),
            "bsc": base.relu().to_sparse_bsc(2),
            **{str(t): base.to(t) for t in (torch.bfloat16, torch.bool, torch.int16, torch.uint8)},
        }
    if archive:
        tensors["float8"] = base.to(torch.float8_e4m3fn)
    content = {"state": tensors, "losses": np.arange(3.0), "seen": {1, 2}, "raw": b"\xff"}
    path = tmp_path / "net.pt"
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=archive)
    actual = read_file(path)
    expected = {("state", name): tensor.to_dense() for name, tensor in tensors.items()}
    torch.testing.assert_close(actual.tensors, expected, atol=0, rtol=0)
    assert actual.skipped_objects == []


def test_an_archive_that_was_compressed_again_loads(tmp_path):
    torch.save((model := mlp()).state_dict(), tmp_path / "plain.zip")
    with (
        zipfile.ZipFile(tmp_path / "plain.zip") as plain,
        zipfile.ZipFile(tmp_path / "net.th", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert_same_state_dict(l1sel.Checkpoints(tmp_path, mlp)["net"], model)


@given(st.booleans(), st.floats(0, 1, exclude_max=True))
def test_a_file_truncated_anywhere_is_refused(tmp_path_factory, archive, fraction):
    path = tmp_path_factory.getbasetemp() / "cut.pt"
    torch.save(mlp().state_dict(), path, _use_new_zipfile_serialization=archive)
    os.truncate(path, int(fraction * path.stat().st_size))
    with pytest.raises(ValueError, match="cut off"):
        read_file(path)


def create_sparse(indices, size):
    return torch.sparse_coo_tensor(indices, [1.0], size, check_invariants=False)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (lambda: create_sparse([[10**9], [0]], (24, 10)), "damaged"),
        (lambda: create_sparse([[0], [0]], (10**5, 10**5)), "declare 40.0 GB"),
        (lambda: torch.ones(1).expand(10**5, 10**5), "declare 40.0 GB"),
    ],
)
def test_a_tensor_that_points_or_grows_beyond_its_file_is_refused(tmp_path, weight, message):
    with pytest.raises(ValueError, match=message):
        save_and_load(tmp_path, mlp().state_dict() | {"0.weight": weight()})


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("name", ["x.pt", "x.safetensors", "x_mask.pt"])
def test_a_pipe_is_refused_without_blocking(tmp_path, name):
    os.mkfifo(tmp_path / name)
    with pytest.raises(ValueError, match="not a regular file"):
        dict(l1sel.Checkpoints(tmp_path, mlp))


def test_a_model_outlives_its_large_file(tmp_path):
    model = nn.Linear(1500, 1500)
    save_file(model.state_dict(), path := tmp_path / "net.safetensors")
    actual = l1sel.Checkpoints(path, model)["net"]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same_state_dict(actual, model)


def test_masks_are_read_again_like_their_weights(tmp_path):
    dense = mlp()
    torch.save(dense.state_dict(), tmp_path / "net.pt")
    torch.save(compute_masks(dense), tmp_path / "net_mask.pt")
    pool = l1sel.Checkpoints(tmp_path, mlp)
    torch.save(compute_masks(pruned := prune_at_random(dense, 0.5)), tmp_path / "net_mask.pt")
    assert_same_state_dict(pool["net"], pruned)


class Quantised(torch.Tensor):
    """Stands for torchao's tensors, whose importing lets torch.load build them."""


def test_classes_that_the_process_allows_are_neither_built_nor_added_to(tmp_path):
    state = mlp().state_dict()
    state["0.weight"] = state["0.weight"].as_subclass(Quantised)
    with torch.serialization.safe_globals([Quantised]):
        allowed = set(torch.serialization.get_safe_globals())
        with pytest.raises(ValueError, match=r"'0\.weight' is a pickled quantised.*trust=True"):
            save_and_load(tmp_path, state)
        assert set(torch.serialization.get_safe_globals()) == allowed
    assert type(save_and_load(tmp_path, state, trust=True)[0].weight) is Quantised


def apply_legacy_weight_norm(layer, dim):
    with warnings.catch_warnings(action="ignore"):
        return torch.nn.utils.weight_norm(layer, dim=dim)


def apply_masked_weight_norm(layer, dim):
    return prune.l1_unstructured(apply_legacy_weight_norm(layer, dim), "weight_v", 0.5)


NORMS = [apply_legacy_weight_norm, lambda layer, dim: parametrizations.weight_norm(layer, dim=dim)]


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("in_factory", [*NORMS, lambda layer, _: layer])
@pytest.mark.parametrize("in_file", [*NORMS, apply_masked_weight_norm])
def test_weight_norm_loads_across_its_styles(tmp_path, in_file, in_factory, dim):
    def build(norm):
        return nn.Sequential(norm(nn.Linear(6, 6), dim), nn.Linear(6, 2))

    model, x = build(in_file), torch.randn(5, 6)
    for parameter in model.parameters():
        parameter.data *= torch.rand_like(parameter) + 0.5
    model(x)  # hooks run in the order in which they were added, so one lags by a pass
    actual = save_and_load(tmp_path, model.state_dict(), lambda: build(in_factory))
    torch.testing.assert_close(actual(x), model(x))


def build_lazy():
    layers = nn.LazyConv1d(4, 3, groups=2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(3)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("factory", [build_lazy, build_lazy()])
def test_a_factory_may_have_lazy_layers(tmp_path, factory):
    model, x = build_lazy(), torch.randn(5, 6, 7)
    model(x)
    actual = save_and_load(tmp_path, model.state_dict(), factory)
    assert repr(actual) == repr(model)
    assert torch.equal(actual(x), model.eval()(x))
    assert factory is build_lazy or factory[3].has_uninitialized_params()


def test_a_factory_may_build_on_meta_unless_values_would_be_missing(tmp_path):
    def build(device="meta", table=False):
        model = nn.Sequential(nn.Linear(6, 6, device=device), nn.Linear(6, 6, device=device))
        model[1].weight = model[0].weight
        if table:
            model.register_buffer("table", torch.ones(3, device=device), persistent=False)
        return model

    actual = save_and_load(tmp_path, (model := build("cpu")).state_dict(), build)
    assert_same_state_dict(actual, model)
    assert actual[0].weight is actual[1].weight
    with pytest.raises(ValueError, match="'table' is on the meta device"):
        save_and_load(tmp_path, model.state_dict(), lambda: build(table=True))


def test_extra_state_is_loaded(tmp_path):
    model = nn.Sequential(ExtraStateLinear(3, 2))
    model[0].gain = 4.0
    content = {"model": model.state_dict()}
    assert (
        save_and_load(tmp_path, content, lambda: nn.Sequential(ExtraStateLinear(3, 2)))[0].gain
        == 4.0
    )


def test_runs_with_equal_file_names_are_named_by_their_directories(tmp_path):
    dense, pruned_models = mlp(), {}
    for run in ("version_0", "version_1"):
        (directory := tmp_path / run / "checkpoints").mkdir(parents=True)
        pruned_models[f"{run}/checkpoints/last"] = pruned = prune_at_random(dense, 0.5)
        torch.save(dense.state_dict(), directory / "last.ckpt")
        torch.save(compute_masks(pruned), directory / "mask.pth")
    for paths in (tmp_path, sorted(tmp_path.glob("*/checkpoints"))):
        pool = pickle.loads(pickle.dumps(l1sel.Checkpoints(paths, mlp)))
        assert list(pool) == list(pruned_models)
        for name, pruned in pruned_models.items():
            assert_same_state_dict(pool[name], pruned)
