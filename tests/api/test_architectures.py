"""The conformance test: common architectures compress, load where they are deployed, and export."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import l1sel
from l1sel.graph.predictions import get_predictions
from tests.helpers.architectures import ARCHITECTURES


def get_model_inputs(rows):
    """An encoder-decoder reads the tokens that it is trained on."""
    return {"decoder_input_ids" if key == "labels" else key: x for key, x in rows.items()}


@torch.no_grad()
def count_flops(model, inputs):
    """Count with torch's own counter, which lacks the experts' and the CPU's attention kernels."""

    def count_expert_flops(rows, weights, *_, **__):
        return 2 * rows[0] * weights[1] * weights[2]

    formulas = {torch.ops.aten._grouped_mm: count_expert_flops}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    # A function mode turns off the fused kernel of nn.MultiheadAttention.
    with sdpa_kernel(SDPBackend.MATH), BaseTorchFunctionMode(), counter:
        model(**inputs)
    return counter.get_total_flops()


def load_model(dense, build_dense, directory):
    if not hasattr(dense, "config"):
        (model,) = l1sel.Checkpoints(directory, model=build_dense).values()
        return model
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(directory)
    name = type(dense).__name__
    classes = [k for k, v in getattr(config, "auto_map", {}).items() if v.endswith(f".{name}")]
    loader = getattr(transformers, classes[0] if classes else name)
    return loader.from_pretrained(directory, trust_remote_code=bool(classes))


@pytest.fixture(autouse=True)
def private_module_cache(monkeypatch, tmp_path):
    """Keep transformers from copying a directory's loader into the user's cache."""
    modules = pytest.importorskip("transformers.dynamic_module_utils")
    monkeypatch.setattr(modules, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_compresses_reloads_and_exports(name, tmp_path):
    build_dense, make_rows = ARCHITECTURES[name]
    dense, rows = build_dense().eval(), make_rows(60)
    result = l1sel.compress(dense, rows, macs=0.6, candidates=1)

    inputs = get_model_inputs(make_rows(5))
    median = inputs
    if "attention_mask" in rows:  # the goal holds at the median length, without padding
        length = int(rows["attention_mask"].sum(1).median())
        median = {"input_ids": inputs["input_ids"][:, :length].clamp(min=3)}
    assert 0.45 < count_flops(result.model, median) / count_flops(dense, median) <= 0.6

    result.save(tmp_path / name)
    loaded = load_model(dense, build_dense, tmp_path / name)
    with torch.no_grad():
        expected = get_predictions(result.model(**inputs))
        torch.testing.assert_close(get_predictions(loaded(**inputs)), expected)
        assert [x.shape for x in get_predictions(dense(**inputs))] == [x.shape for x in expected]

        module = torch.export.load(result.export(tmp_path / "model.pt2")).module()
        exported = get_predictions(module(**{key: inputs[key] for key in result.example}))
    for output in expected[:1]:
        assert any(
            x.shape == output.shape and torch.allclose(x, output, atol=1e-4) for x in exported
        )
