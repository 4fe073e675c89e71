"""The outputs of an exported file, and their names."""

from collections import namedtuple
from dataclasses import make_dataclass

import pytest
import torch
import transformers
from torch import nn

import l1sel
from l1sel.io.export import export
from l1sel.io.export.outputs import list_output_names, simplify_output
from tests.helpers.huggingface_models import build_bert, write_sentence_encoder

X = torch.ones(2)


def run_onnx(path, inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    outputs = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return {
        o.name: torch.from_numpy(x) for o, x in zip(session.get_outputs(), outputs, strict=True)
    }


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (X, ["output"]),
        ((X, None, [X, X]), ["output_0", "output_2_0", "output_2_1"]),
        (namedtuple("Pair", "mean scale")(X, X), ["mean", "scale"]),
        (make_dataclass("Pair", ["mean", "scale"])(X, None), ["mean"]),
        ({"x": X, "x_output": X, 3: (X,)}, ["x_output", "x_output_output", "3_0"]),
    ],
)
def test_outputs_are_named_after_their_fields(output, expected):
    assert list_output_names(output, ["x"]) == expected


def test_a_key_value_cache_is_no_output():
    (cache := transformers.DynamicCache()).update(*torch.ones(2, 1, 1, 1, 1), 0)
    output = transformers.modeling_outputs.CausalLMOutputWithPast(logits=X, past_key_values=cache)
    assert simplify_output(output) is X
    assert list_output_names(output, []) == ["logits"]


class CollidingNames(nn.Linear):
    def forward(self, x):
        y = super().forward(x).relu()
        return {"linear": y, "weight": y + 1, "x": x, "relu": y}


@torch.no_grad()
def test_output_names_may_equal_those_of_nodes_and_weights(tmp_path):
    pytest.importorskip("onnxruntime")
    model, inputs = CollidingNames(2, 2), {"x": torch.randn(4, 2)}
    expected = model(**inputs)
    expected["x_output"] = expected.pop("x")
    torch.testing.assert_close(
        run_onnx(export(model, inputs, tmp_path / "m.onnx"), inputs), expected
    )


@torch.no_grad()
def test_a_sentence_encoder_is_exported_with_its_pooling(tmp_path):
    pytest.importorskip("onnxruntime")
    model = l1sel.Checkpoints(write_sentence_encoder(build_bert(1).bert, tmp_path / "net"))["net"]
    ids, mask = torch.randint(1, 9, (4, 7)), (torch.arange(7) < torch.arange(3, 7)[:, None]).long()
    expected = dict(model(ids, mask))
    means = [
        row[:length].mean(0)
        for row, length in zip(expected["last_hidden_state"], mask.sum(1), strict=True)
    ]
    expected = {"sentence_embedding": nn.functional.normalize(torch.stack(means))} | expected
    example, inputs = {0: ids[:, :5], 1: mask[:, :5]}, {"input_ids": ids, "attention_mask": mask}
    actual = run_onnx(export(model, example, tmp_path / "m.onnx"), inputs)
    assert list(actual) == ["sentence_embedding", "last_hidden_state", "pooler_output"]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    module = torch.export.load(export(model, example, tmp_path / "m.pt2")).module()
    torch.testing.assert_close(module(**inputs), expected)
