import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from l1sel.io.export import export, limits
from tests.helpers.transformer_models import make_sentences, make_tiny_bert

STANDALONE_SCRIPT = """
import sys
sys.modules["l1sel"] = sys.modules["transformers"] = None
import onnxruntime, torch
for name in ("text", "images"):
    args, kwargs, expected = torch.load(f"{name}.rows")
    module = torch.export.load(f"{name}.pt2").module()
    torch.testing.assert_close(module(*args, **kwargs), expected)
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    given = kwargs or {session.get_inputs()[0].name: args[0]}
    (output,) = session.run(None, {key: x.numpy() for key, x in given.items()})
    torch.testing.assert_close(torch.from_numpy(output), expected)
"""


@torch.no_grad()
def test_both_formats_run_without_l1sel_on_other_sizes(tmp_path):
    pytest.importorskip("onnxruntime")
    bert, inputs = make_tiny_bert("distilbert", layers=1)
    inputs["token_type_ids"] = 0 * inputs["input_ids"]  # DistilBERT ignores it, in its **kwargs
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2))
    x = torch.randn(1, 3, 4, 4)
    for suffix in (".onnx", ".pt2"):
        export(bert, inputs, tmp_path / f"text{suffix}")
        export(net, {0: x}, tmp_path / f"images{suffix}")
    assert net.training
    assert x.numpy().tobytes() not in (tmp_path / "images.pt2").read_bytes()
    for path in tmp_path.iterdir():
        assert os.fsencode(os.path.dirname(torch.__file__)) not in path.read_bytes(), path.name
    longer, images = make_sentences(rows=9, tokens=20), torch.randn(9, 3, 4, 4)
    longer["token_type_ids"] = 0 * longer["input_ids"]
    torch.save(((), longer, bert(**longer).logits), tmp_path / "text.rows")
    torch.save(((images,), {}, net.eval()(images)), tmp_path / "images.rows")
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], check=True, cwd=tmp_path)


class Variadic(nn.Linear):
    def forward(self, x, *more, scale=1, **named):
        return super().forward(x) * scale + sum(more) - sum(named.values())


@pytest.mark.parametrize(
    "keys", [(0, 1, 2), (0, "b", "a"), ("b", "scale", "x"), (0, 1, "named", "scale")]
)
def test_inputs_may_go_into_variadic_parameters(tmp_path, keys):
    model, inputs = Variadic(2, 2), {key: torch.randn(7, 2) for key in keys}
    module = torch.export.load(export(model, inputs, tmp_path / "m.pt2")).module()
    args = [inputs.pop(key) for key in keys if isinstance(key, int)]
    torch.testing.assert_close(module(*args, **inputs), model(*args, **inputs))
    assert module.state_dict().keys() == model.state_dict().keys()


class Postprocessed(nn.Linear):
    def __init__(self, step):
        super().__init__(4, 2)
        self.step = step

    def forward(self, x):
        return self.step(super().forward(x))


@pytest.mark.parametrize(
    ("step", "name", "message"),
    [
        (lambda h: h, "m.pt", "must end in .onnx or .pt2"),
        (lambda h: h if h.sum() > 0 else -h, "m.pt2", "cannot trace"),
        (lambda h: h + torch.rand(2), "m.pt2", "other outputs"),
        (lambda h: h / len(h), "m.pt2", "number of rows"),
    ],
)
def test_a_failure_leaves_the_old_file(tmp_path, earlier_export, step, name, message):
    (path := tmp_path / name).write_bytes(earlier_export)
    with pytest.raises(ValueError, match=message):
        export(Postprocessed(step), {0: torch.randn(3, 4)}, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [earlier_export]


@pytest.fixture(scope="module")
def earlier_export(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "m.pt2"
    return export(nn.Linear(4, 2), {0: torch.randn(3, 4)}, path).read_bytes()


@pytest.fixture(params=[".pt2", ".onnx"])
def path(request, tmp_path):
    if request.param == ".onnx":
        pytest.importorskip("onnxruntime")
    return tmp_path / f"model{request.param}"


def load_export(path):
    """Return a function of one tensor that runs the file at `path`."""
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.scale = pool, nn.Parameter(torch.randn(4, 1))

    def forward(self, x):
        return self.pool(x[:, None] * self.scale)


@pytest.mark.parametrize(
    ("pool", "accepted_lengths", "rejected_lengths"),
    [
        (lambda h: functional.max_pool1d(h, h.size(2)), [20], [19, 36]),
        (lambda h: h[..., -300:].mean(2) if h.size(2) > 5 else h.sum(2), [6, 300], [5]),
        (lambda h: (h[..., -24:] if h.size(2) > 24 else h).mean(2), [1, 24], [25, 2000]),
        (lambda h: h.sum(2) if h.size(2) > 5000 else h.mean(2), [1, 5000], [5001]),
        (lambda h: h.sum(2) if h.size(2) % 2 else h.mean(2), [20], [19, 21]),
    ],
)
@torch.no_grad()
def test_the_file_matches_the_model_or_rejects_the_length(
    path, pool, accepted_lengths, rejected_lengths
):
    run_file = load_export(export(model := Pooled(pool), {0: torch.randn(3, 20)}, path))
    for length in accepted_lengths:
        torch.testing.assert_close(run_file(x := torch.randn(2, length)), model(x))
    for length in rejected_lengths:
        with pytest.raises(Exception, match=r"Guard failed|must be|invalid dimensions"):
            run_file(torch.randn(2, length))


def test_a_guard_that_changes_no_output_sets_no_limit(path):
    model = Pooled(lambda h: h.mean(2) if h.size(2) != 30 else h.sum(2) / 30)
    run_file = load_export(export(model, {0: torch.randn(3, 20)}, path))
    for length in (30, 2 * limits.MAX_COMPARED_SIZE):
        torch.testing.assert_close(run_file(x := torch.randn(2, length)), model(x))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def test_a_recurrent_model_takes_any_length(tmp_path):
    model = Recurrent(4, 3, batch_first=True)
    run_file = load_export(export(model, {0: torch.randn(3, 7, 4)}, tmp_path / "m.pt2"))
    torch.testing.assert_close(run_file(x := torch.randn(2, 31, 4)), model(x))


def test_integer_columns_keep_their_width(tmp_path):
    model = nn.Sequential(nn.Embedding(20, 4), nn.Flatten(), nn.Linear(20, 3))
    run_file = load_export(export(model, {0: torch.randint(20, (3, 5))}, tmp_path / "m.pt2"))
    torch.testing.assert_close(run_file(x := torch.randint(20, (9, 5))), model(x))


def test_the_inputs_take_the_models_dtype_or_float32_in_onnx(path):
    model = Postprocessed(torch.tanh).bfloat16()
    run_file = load_export(export(model, {0: torch.randn(3, 4, dtype=torch.float64)}, path))
    assert model.weight.dtype == torch.bfloat16
    dtype = torch.float32 if path.suffix == ".onnx" else torch.bfloat16
    torch.testing.assert_close(run_file(x := torch.randn(9, 4, dtype=dtype)), model.to(dtype)(x))


def test_large_weights_become_external_data_that_the_next_export_removes(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    model, x, path = Postprocessed(nn.Linear(2, 4000)), torch.randn(3, 4), tmp_path / "m.onnx"
    with monkeypatch.context() as patch:
        patch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
        export(model, {0: x}, path)
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"]
    torch.testing.assert_close(load_export(path)(x), model(x))
    export(model, {0: x}, path)
    assert os.listdir(tmp_path) == ["m.onnx"]


@pytest.mark.parametrize("suffix", ["", ".data"])
def test_an_unrelated_file_is_not_overwritten(path, suffix):
    (unrelated := path.with_name(path.name + suffix)).write_text("the user's")
    with pytest.raises(FileExistsError, match="not marked as an export"):
        export(Postprocessed(torch.tanh), {0: torch.randn(3, 4)}, path)
    assert unrelated.read_text() == "the user's"


@pytest.mark.skipif(os.name != "posix", reason="needs a lock on a directory")
def test_a_killed_export_leaves_nothing_beside_the_destination(tmp_path, monkeypatch):
    (tmp_path / ".l1sel-abcd1234").mkdir()
    listings, load = [], torch.export.load
    monkeypatch.setattr(
        torch.export, "load", lambda file: listings.append(os.listdir(tmp_path)) or load(file)
    )
    export(Postprocessed(torch.tanh), {0: torch.randn(3, 4)}, tmp_path / "m.pt2")
    assert (listings, os.listdir(tmp_path)) == ([[".l1sel-abcd1234"]], ["m.pt2"])
