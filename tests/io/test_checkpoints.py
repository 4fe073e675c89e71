"""Loading checkpoints in the formats that training scripts save."""

import argparse
import copy
import datetime
import os
import random
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import parametrizations, parametrize

import l1sel
from l1sel.io.checkpoints import reading
from l1sel.models.origin import get_origin
from tests.helpers.checkpoints import assert_same_state_dict, compute_masks, save_and_load
from tests.helpers.model_variants import MaskParametrization, OutputWrapper, Tagger, copy_with_masks
from tests.helpers.pools import assert_same_selection, make_pool_and_data, mlp, prune_at_random


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def fill_zeros(model):
    return {name: t + (t == 0) for name, t in model.state_dict().items()}


def create_training_state(model):
    optimiser = torch.optim.Adam((trained := copy.deepcopy(model)).parameters())
    trained(torch.ones(10)).sum().backward()
    optimiser.step()
    return {
        "optimizer": optimiser.state_dict(),
        "state_dict": add_prefix("module.", model.state_dict()),
        "ema": trained.state_dict(),
        "args": argparse.Namespace(rate=0.1, folder=Path("runs"), day=datetime.date(2024, 1, 2)),
        "mask_ratio": np.float64(0.9),
        "losses": np.arange(3.0),
        "version": torch.__version__,
        "random": (torch.get_rng_state(), np.random.get_state(), random.getstate()),
    }


def create_parametrised_state(model):
    def apply(layer, name, mask):
        parametrize.register_parametrization(layer, name, MaskParametrization(mask))

    return copy_with_masks(model, apply).state_dict()


STATE_FORMATS = {
    "plain": lambda m: m.state_dict(),
    "float64": lambda m: copy.deepcopy(m).double().state_dict(),
    "sparse": lambda m: {name: t.to_sparse() for name, t in m.state_dict().items()},
    "parameters": lambda m: dict(m.named_parameters()),
    "weight_orig": lambda m: copy_with_masks(m).state_dict(),
    "parametrizations": create_parametrised_state,
    "weight_mask": lambda m: fill_zeros(m) | compute_masks(m, lambda name: f"{name}_mask"),
    "layer.mask": lambda m: (
        fill_zeros(m) | compute_masks(m, lambda name: name.replace("weight", "mask"))
    ),
    "masks by weight": lambda m: {
        "model": fill_zeros(m),
        "masks": add_prefix("module.", compute_masks(m)),
    },
    "masks by layer": lambda m: {
        "net": fill_zeros(m),
        "mask_dict": compute_masks(m, lambda name: name[0]),
    },
    "masks in a list": lambda m: {"model": fill_zeros(m), "masks": list(compute_masks(m).values())},
    "stacked prefixes": lambda m: add_prefix("model.module._orig_mod.", m.state_dict()),
    "compiled layers": lambda m: {
        name.replace(".", "._orig_mod."): t for name, t in m.state_dict().items()
    },
    "unusual key": lambda m: {"run": {"student": add_prefix("backbone.", m.state_dict())}},
    "flat with the epoch": lambda m: {"epoch": 3, **m.state_dict()},
    "training state": create_training_state,
    "all at once": lambda m: {"model": add_prefix("module.", copy_with_masks(m).state_dict())},
}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("form", STATE_FORMATS)
def test_every_form_loads_the_same_weights(tmp_path, form, bias):
    def build():
        return nn.Sequential(nn.Linear(10, 7, bias), nn.ReLU(), nn.Linear(7, 4, bias))

    models = {"a": prune_at_random(build(), 0.5), "b": prune_at_random(build(), 0.5)}
    for name, model in models.items():
        torch.save(STATE_FORMATS[form](model), tmp_path / f"{name}.pt")
    loaded = dict(l1sel.Checkpoints(tmp_path, model=build))
    for name, model in models.items():
        assert_same_state_dict(loaded[name], model)


def test_a_directory_selects_as_its_modules_do_with_one_read_per_file(tmp_path, monkeypatch):
    pool, data = make_pool_and_data(size=3)
    torch.save(pool["net0"].state_dict(), tmp_path / "net0.pt")
    torch.save(
        pool["net1"].state_dict(), tmp_path / "net1.PTH", _use_new_zipfile_serialization=False
    )
    save_file(pool["net2"].state_dict(), tmp_path / "net2.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(fill_zeros(pool["best"]), tmp_path / "best.ckpt")
    torch.save(compute_masks(pool["best"]), tmp_path / "best_mask.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "net0.pt").read_bytes()[:900])
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    (tmp_path / "._net0.pt").write_text("left by a Mac")
    reads, unpickled = [], reading._read_pickle
    monkeypatch.setattr(reading, "_read_pickle", lambda p: reads.append(p.stem) or unpickled(p))
    states = torch.get_rng_state(), random.getstate()

    checkpoints = l1sel.Checkpoints(tmp_path, model=lambda: random.random() and mlp())
    assert "best" in checkpoints
    assert (list(checkpoints), reads) == (["best", "cut", "net0", "net1", "net2"], ["best_mask"])
    result = l1sel.select(checkpoints, data)
    assert sorted(reads[1:]) == ["best", "best_mask", "cut", "net0", "net1"]
    assert_same_selection(result, l1sel.select(pool, data))
    assert result.candidates["cut"].reason.startswith("cut.pt: the file is cut off")
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_file_is_saved_in_its_own_dtype(tmp_path, dtype):
    pool, (x, y) = make_pool_and_data()
    torch.save(pool["best"].to(dtype).state_dict(), tmp_path / "half.pt")
    result = l1sel.select(l1sel.Checkpoints(tmp_path, model=mlp), (x, y))
    assert_same_selection(result, l1sel.select({"half": pool["best"].float()}, (x, y)), 1e-2)
    result.save(tmp_path / "out")
    state, plain = load_file(tmp_path / "out/model.safetensors"), mlp()
    plain.load_state_dict(state)
    assert {tensor.dtype for tensor in state.values()} == {dtype}
    assert torch.equal(plain(x), result.model(x))


@pytest.mark.parametrize(
    ("weights", "mask"),
    [
        ("net.pt", "net.masks.pt"),
        ("net.pt", "mask-net.pth"),
        ("model_3.pt", "mask_3.pt"),
        ("net.pt", "mask.pt"),
        ("net.pt", "masks/net.pt"),
    ],
)
def test_a_mask_file_finds_its_weights(tmp_path, weights, mask):
    model = prune_at_random(mlp(), 0.5)
    (tmp_path / "masks").mkdir()
    torch.save(fill_zeros(model), tmp_path / weights)
    torch.save(compute_masks(model), tmp_path / mask)
    torch.save(model.state_dict(), tmp_path / "whole_mask.pt")
    pool = l1sel.Checkpoints([tmp_path, tmp_path / mask.partition("/")[0]], model=mlp)
    assert list(pool) == [weights[:-3], "whole_mask"]
    assert_same_state_dict(pool[weights[:-3]], model)


def test_one_set_of_weights_under_several_masks(tmp_path):
    dense = mlp()
    pruned_models = {"mask_50": prune_at_random(dense, 0.5), "mask_80": prune_at_random(dense, 0.8)}
    torch.save(dense.state_dict(), tmp_path / "dense.pt")
    for name, model in pruned_models.items():
        torch.save(compute_masks(model), tmp_path / f"{name}.pt")
    pool = l1sel.Checkpoints(tmp_path, model=mlp)
    assert list(pool) == list(pruned_models)
    assert_same_state_dict(pool["mask_80"], pruned_models["mask_80"])
    torch.save(dense.state_dict(), tmp_path / "other.pt")
    with pytest.raises(ValueError, match=r"mask_50\.pt holds only masks"):
        l1sel.Checkpoints(tmp_path, model=mlp)


def test_a_damaged_mask_file_fails_its_weights(tmp_path):
    torch.save(mlp().state_dict(), tmp_path / "net.pt")
    (tmp_path / "net_mask.pt").write_bytes(b"")
    with pytest.raises(ValueError, match=r"net_mask\.pt: the file is cut off"):
        l1sel.Checkpoints(tmp_path, model=mlp)["net"]


def test_a_sparsifier_needs_its_masks(tmp_path):
    model, sparsifier = mlp(), WeightNormSparsifier(sparsity_level=0.5)
    sparsifier.prepare(model, [{"tensor_fqn": "2.weight"}])
    sparsifier.step()
    both = save_and_load(
        tmp_path, {"model": model.state_dict(), "sparsifier": sparsifier.state_dict()}
    )
    assert torch.equal(both[2].weight, model[2].weight)
    with pytest.raises(ValueError, match=r"original of '2\.weight' but no mask"):
        save_and_load(tmp_path, model.state_dict())


def test_a_factory_may_have_wrappers_masks_or_weight_norm(tmp_path):
    def build_with_weight_norm():
        return nn.Sequential(parametrizations.weight_norm(nn.Linear(10, 10)), *mlp())

    model, x = prune_at_random(mlp(), 0.5), torch.randn(5, 10)
    for build in (
        lambda: nn.DataParallel(OutputWrapper(mlp(), nn.Identity())),
        lambda: copy_with_masks(prune_at_random(mlp(), 0.5)),
        mlp(),
    ):
        for form in ("plain", "weight_orig"):
            assert torch.equal(
                save_and_load(tmp_path, STATE_FORMATS[form](model), build)(x), model(x)
            )
    model = build_with_weight_norm()
    assert torch.equal(
        save_and_load(tmp_path, model.state_dict(), build_with_weight_norm)(x), model(x)
    )


class Helper:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.parametrize("hold", [lambda m: lambda x: m.layer(x), lambda m: Helper(m.layer)])
def test_a_layer_reached_indirectly_does_not_keep_its_initial_values(tmp_path, hold):
    def build():
        model = OutputWrapper(nn.Identity(), None)
        model.layer = nn.Linear(10, 4)
        model.after = hold(model)
        return model

    model, x = build(), torch.randn(5, 10)
    assert torch.equal(save_and_load(tmp_path, model.state_dict(), build)(x), model(x))


def test_a_tied_tensor_loads_from_one_name_but_not_from_two_values(tmp_path):
    def build():
        model = Tagger(30)
        model.head.weight = model.embedding.weight
        return model

    state = build().state_dict()
    weight = state.pop("head.weight")
    assert torch.equal(save_and_load(tmp_path, state, build).head.weight, weight)
    with pytest.raises(ValueError, match="the model ties them"):
        save_and_load(tmp_path, Tagger(30).state_dict(), build)


def test_narrower_layers_load_where_their_shapes_determine_them(tmp_path):
    def build(width=8, groups=None):
        return nn.Sequential(
            nn.Conv2d(3, width, 3),
            nn.BatchNorm2d(width),
            nn.Conv2d(width, width, 3, groups=groups or width),
            nn.Flatten(),
            nn.LayerNorm(width),
            nn.Linear(width, 4),
        ).eval()

    narrow, x = build(6), torch.randn(4, 3, 5, 5)
    model = save_and_load(tmp_path, narrow.state_dict(), build)
    assert repr(model) == repr(narrow)
    assert torch.equal(model(x), narrow(x))
    with pytest.raises(ValueError, match=r"layer '2' is \(6, 3, 3, 3\) in the file"):
        save_and_load(tmp_path, build(6, 2).state_dict(), lambda: build(8, 2))


def test_layers_that_do_not_fit_each_other_are_named(tmp_path):
    model = save_and_load(tmp_path, mlp().state_dict() | {"4.weight": torch.ones(4, 9)})
    with pytest.raises(ValueError, match="layer '4' fails"):
        l1sel.select([model], make_pool_and_data()[1])


class MakesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_other_objects_are_skipped_with_a_note_and_never_run(tmp_path):
    model = mlp()
    training_tensors = {
        "total_ops": torch.zeros(1),
        "0.total_params": torch.zeros(1),
        "global_step": torch.tensor(7),
        "criterion.weight": torch.ones(4),
    }
    objects = {"extra": MakesDirectory(tmp_path / "ran"), "hparams": {"backbone": mlp()}}
    actual = save_and_load(
        tmp_path, {"state_dict": model.state_dict() | training_tensors, **objects}
    )
    assert_same_state_dict(actual, model)
    assert not (tmp_path / "ran").exists()
    (note,) = get_origin(actual).notes
    assert note.startswith("net.pt: skipped 'state_dict.total_ops', ")
    assert "and 3 more" in note


def save_with_code(kind, model, directory):
    with warnings.catch_warnings(action="ignore"):
        if kind == "exported":
            torch.export.save(
                torch.export.export(model, (torch.ones(5, 10),)), directory / "net.pt2"
            )
        else:
            checkpoint = {"model": model, "loss": nn.MSELoss(), "ema": mlp().state_dict()}
            torch.save(model if kind == "module" else checkpoint, directory / "net.pt")


@pytest.mark.parametrize("factory", [mlp, None])
@pytest.mark.parametrize("kind", ["module", "among others", "exported"])
def test_a_whole_module_loads_with_trust_and_only_then(tmp_path, kind, factory):
    model, x = mlp(width=5), torch.randn(5, 10)
    save_with_code(kind, model, tmp_path)
    with pytest.raises(ValueError, match="trust=True"):
        l1sel.Checkpoints(tmp_path, factory)["net"]
    with warnings.catch_warnings(action="ignore"):
        assert torch.equal(l1sel.Checkpoints(tmp_path, factory, trust=True)["net"](x), model(x))


@pytest.mark.parametrize(("factory", "trust"), [(mlp, False), (mlp, True), (None, True)])
def test_a_torchscript_file_is_refused_with_the_upgrade_step(tmp_path, factory, trust):
    with zipfile.ZipFile(tmp_path / "net.pt", "w") as archive:
        for name in ("data.pkl", "constants.pkl", "code/__torch__.py"):
            archive.writestr(f"net/{name}", "")
    with pytest.raises(ValueError, match=r"^net\.pt: the file is a TorchScript.*state_dict"):
        l1sel.Checkpoints(tmp_path, factory, trust=trust)["net"]


def test_an_averaged_model_loads_without_its_counter(tmp_path):
    averaged = torch.optim.swa_utils.AveragedModel(mlp())
    torch.save({"model": mlp().state_dict(), "ema": averaged.state_dict()}, tmp_path / "net.pt")
    assert_same_state_dict(l1sel.Checkpoints(tmp_path, mlp, key="ema")["net"], averaged.module)


STATE = mlp().state_dict()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({k: v for k, v in STATE.items() if k != "2.bias"}, "lacks '2.bias'"),
        (STATE | {"6.weight": torch.ones(4, 4)}, "has '6.weight', which the model lacks"),
        (add_prefix("model.", STATE) | {"scale.mean": torch.ones(1)}, "has 'scale.mean'"),
        (Tagger().state_dict(), "no key matches the model"),
        ({"epoch": 3}, "no tensors"),
        ({"teacher": STATE, "student": STATE}, "several models, 'teacher', 'student'"),
        (STATE | {"9.weight_mask": torch.ones(4)}, "'9.weight_mask' is not the mask of any"),
        (STATE | {"4.weight_mask": torch.ones(4, 3)}, "and its mask"),
        (STATE | {"4.weight_mask": torch.rand(4, 16)}, "other than 0 and 1"),
        ({"model": STATE, "masks": {"4.weight": np.ones((4, 16))}}, "save masks as tensors"),
        (STATE | {"4.weight": torch.ones(4, 16, dtype=torch.int8)}, "quantised"),
        (STATE | {"4.bias": torch.ones(3)}, "layer '4'"),
        (STATE | {"temperature": torch.ones(())}, "has 'temperature'"),
        (STATE | {"step": torch.ones(4)}, "has 'step'"),
    ],
)
def test_an_error_names_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"^net\.pt: .*{message}"):
        save_and_load(tmp_path, content)


def test_key_chooses_among_several_models(tmp_path):
    model = mlp()
    assert_same_state_dict(
        save_and_load(tmp_path, {"model": STATE, "ema": model.state_dict()}, key="ema"), model
    )


def test_invalid_paths_raise_in_the_constructor(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        l1sel.Checkpoints(tmp_path / "absent", model=mlp)
    with pytest.raises(ValueError, match="holds no checkpoints"):
        l1sel.Checkpoints(tmp_path, model=mlp)
    (tmp_path / "net.pt").touch()
    (tmp_path / "net.safetensors").touch()
    with pytest.raises(ValueError, match=r"net\.pt and .*net\.safetensors have one stem"):
        l1sel.Checkpoints(tmp_path, model=mlp)
