"""Saved Hugging Face results load with their usual loaders, with code only where it is needed."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import l1sel
from l1sel.io.load_code import format_load_code
from l1sel.io.model_writer import write_companions, write_model
from l1sel.io.reload_check import check_config
from l1sel.models.adapters.huggingface import modeling_pruned
from l1sel.models.adapters.huggingface.configs import set_source
from l1sel.models.layer_settings import update_layer_sizes
from tests.helpers.huggingface_models import (
    VOCABULARY,
    build_bert,
    build_tokenizer,
    build_wav2vec2,
    narrow_attention,
    write_sentence_encoder,
)
from tests.helpers.report_stub import plain_page  # noqa: F401

LOADER = "modeling_pruned.py"
TOKENS = {"input_ids": torch.tensor([[2, 9, 5, 3], [2, 6, 8, 3]])}
DECODER = {"vocab_size": len(VOCABULARY), "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
DECODER |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER |= {"initializer_range": 0.5}

STANDALONE_SCRIPT = """
import sys
sys.modules["l1sel"] = None
import torch, transformers
from sentence_transformers import CrossEncoder
lines, logits, embedding, generated = torch.load("expected.pt")
models = {}
for name, line in lines.items():
    exec(line, scope := {})
    models[name] = scope["model"]
tokens = transformers.AutoTokenizer.from_pretrained("classifier")("very good", return_tensors="pt")
torch.testing.assert_close(models["classifier"](**tokens).logits[0], logits[0])
classify = transformers.pipeline("text-classification", "classifier", trust_remote_code=True)
torch.testing.assert_close(classify("very good")[0]["score"], logits[0].softmax(0).max().item(),
    atol=1e-5, rtol=0)
reranker = CrossEncoder("classifier", trust_remote_code=True)
(scores,) = reranker.predict([("good", "bad")], convert_to_tensor=True)
torch.testing.assert_close(scores, logits[1])
models["encoder"].save("copy")
for encoder in models["encoder"], type(models["encoder"])("copy", trust_remote_code=True):
    torch.testing.assert_close(encoder.encode("very good", convert_to_tensor=True), embedding)
assert torch.equal(models["decoder"].generate(generated[:, :4], max_new_tokens=5), generated)
"""


@pytest.fixture(autouse=True)
def isolate_module_cache(tmp_path_factory, monkeypatch):
    """Keep transformers' copies of the loader out of the user's cache."""
    directory = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setenv("HF_MODULES_CACHE", directory)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", directory)
    monkeypatch.syspath_prepend(directory)


@torch.no_grad()
def save_model(model, directory, inputs=TOKENS):
    """Write `model` as `save` does, and return the line that loads it."""
    directory.mkdir(exist_ok=True)
    path = write_model(model, {}, directory / "model", {})
    write_companions(model, directory)
    check_config(model, {}, inputs, path)
    return format_load_code(model, path)


def run_code(code, **scope):
    exec(code, scope)
    return scope["model"]


def assert_same_logits(actual, expected, inputs=TOKENS):
    torch.testing.assert_close(actual(**inputs).logits, expected(**inputs).logits)


def resize_tensors(model, sizes):
    """Keep the leading part of each tensor whose name contains a key of `sizes`."""
    for name, layer in model.named_modules():
        for size in (size for part, size in sizes.items() if name.endswith(part)):
            layer.weight = nn.Parameter(layer.weight[: size[0], : size[1]].clone())
            if layer.bias is not None:
                width = layer.weight.shape[0 if isinstance(layer, nn.Linear) else 1]
                layer.bias = nn.Parameter(layer.bias[:width].clone())
            update_layer_sizes(layer)
    return model


def build_narrowed_bert():
    model = build_bert()
    narrow_attention(model.bert.encoder.layer[0], torch.arange(8), heads=2)
    return resize_tensors(model, {"1.intermediate.dense": (7, 16), "1.output.dense": (16, 7)})


def build_decoder(class_name, **settings):
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**DECODER | settings)).eval()


def build_llama():
    return build_decoder("LlamaForCausalLM", intermediate_size=12, num_key_value_heads=2)


def remove_key_value_group(model, layer):
    sizes = {"q_proj": (8, 16), "k_proj": (4, 16), "v_proj": (4, 16), "o_proj": (16, 8)}
    return resize_tensors(model, {f"{layer}self_attn.{name}": s for name, s in sizes.items()})


@torch.no_grad()
def test_results_load_in_a_process_without_l1sel(tmp_path, monkeypatch):
    pytest.importorskip("sentence_transformers")
    monkeypatch.chdir(tmp_path)
    classifier, encoder = build_narrowed_bert(), build_narrowed_bert().bert
    build_tokenizer().save_pretrained("tokenizer")
    set_source(classifier, "tokenizer")
    set_source(encoder, str(write_sentence_encoder(encoder, Path("source"))))
    decoder = remove_key_value_group(build_llama(), "0.")
    models = {"classifier": classifier, "encoder": encoder, "decoder": decoder}
    lines = {name: save_model(model, Path(name)) for name, model in models.items()}
    assert all("trust_remote_code=True" in line for line in lines.values())
    texts = [
        build_tokenizer()(*text, return_tensors="pt") for text in (["very good"], ["good", "bad"])
    ]
    logits = [classifier(**tokens).logits[0] for tokens in texts]
    embedding = nn.functional.normalize(encoder(**texts[0]).last_hidden_state.mean(1))[0]
    generated = decoder.generate(**TOKENS, max_new_tokens=5)
    torch.save((lines, logits, embedding, generated), "expected.pt")
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], check=True)


def build_bert_with_other_epsilon():
    (model := build_bert()).bert.embeddings.LayerNorm.eps = 1.0
    return model


@pytest.mark.parametrize("build", [build_narrowed_bert, build_bert_with_other_epsilon])
def test_a_load_without_the_loader_raises(tmp_path, build):
    assert_same_logits(run_code(save_model(model := build(), tmp_path)), model)
    for load in (
        transformers.AutoModelForSequenceClassification.from_pretrained,
        lambda path: transformers.BertModel.from_pretrained(path, ignore_mismatched_sizes=True),
        lambda path: transformers.pipeline("text-classification", path),
    ):
        with pytest.raises(ValueError, match=r"pruned; .* trust_remote_code=True"):
            load(str(tmp_path))


def test_checkpoints_applies_the_edits_without_running_the_loader(tmp_path):
    save_model(model := build_narrowed_bert(), tmp_path)
    (tmp_path / LOADER).write_text("raise SystemExit")
    assert_same_logits(l1sel.Checkpoints(tmp_path)[tmp_path.name], model)
    config = json.loads((tmp_path / "config.json").read_text())
    for edit in ({"settings": {"forward": 1}}, {"config": {"_attn_implementation_internal": "x"}}):
        config["module_edits"]["base_model"] = edit
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(ValueError, match="has no public attribute"):
            l1sel.Checkpoints(tmp_path)[tmp_path.name]


def test_labels_and_paths_stay_data(tmp_path):
    text = "x'\"); raise SystemExit #\n"
    (model := build_narrowed_bert()).config.id2label = {0: text, 1: "b"}
    code = save_model(model, tmp_path / text)
    assert code.isprintable()
    assert run_code(code).config.id2label[0] == text
    assert (tmp_path / text / LOADER).read_bytes() == Path(modeling_pruned.__file__).read_bytes()


def test_a_loaded_model_is_saved_pickled_and_selected_again(tmp_path):
    loaded = run_code(save_model(model := build_narrowed_bert(), tmp_path / "first"))
    assert_same_logits(pickle.loads(pickle.dumps(loaded)), model)
    loaded.save_pretrained(tmp_path / "second")
    assert_same_logits(type(loaded).from_pretrained(tmp_path / "second"), model)
    assert_same_logits(l1sel.Checkpoints(tmp_path / "second")["second"], model)
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        transformers.AutoModel.from_pretrained(tmp_path / "second")
    rows = torch.randint(1, len(VOCABULARY), (60, 6))
    result = l1sel.select([loaded], (rows, model(rows).logits.argmax(1)))
    result.save(tmp_path / "third")
    code = format_load_code(result.model, tmp_path / "third" / "model.safetensors")
    assert_same_logits(run_code(code), result.model)


def test_the_base_model_loads_without_its_head_and_under_another(tmp_path):
    save_model(model := build_narrowed_bert(), tmp_path / "classifier")
    save_model(model.bert, tmp_path / "base")
    for auto_class, name in (
        (transformers.AutoModel, "classifier"),
        (transformers.AutoModelForTokenClassification, "base"),
    ):
        loaded = auto_class.from_pretrained(tmp_path / name, trust_remote_code=True)
        torch.testing.assert_close(loaded.base_model(**TOKENS)[0], model.bert(**TOKENS)[0])


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (build_bert, {}),
        (
            lambda: remove_key_value_group(build_llama(), ""),
            {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4},
        ),
        (
            lambda: resize_tensors(
                build_decoder("GPT2LMHeadModel"), {"mlp.c_fc": (16, 9), "mlp.c_proj": (9, 16)}
            ),
            {"n_inner": 9},
        ),
    ],
)
def test_no_code_is_written_if_a_config_describes_the_model(tmp_path, build, expected):
    code = save_model(model := build(), tmp_path)
    assert "trust_remote_code" not in code
    assert not list(tmp_path.glob("*.py"))
    assert_same_logits(loaded := run_code(code), model)
    assert expected.items() <= loaded.config.to_dict().items()


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 24)), min_size=3, max_size=3))
def test_any_heads_widths_and_blocks_reload(tmp_path_factory, sizes):
    model = build_bert(3)
    blocks = model.bert.encoder.layer
    for index, (head_count, width) in reversed(list(enumerate(sizes))):
        if head_count == 0 and len(blocks) > 1:
            del blocks[index]
        elif head_count:
            narrow_attention(blocks[index], torch.arange(4 * head_count), head_count)
            widths = {"intermediate.dense": (width, 16), "output.dense": (16, width)}
            resize_tensors(model, {f"{index}.{name}": size for name, size in widths.items()})
    directory = tmp_path_factory.mktemp("model")
    assert_same_logits(run_code(save_model(model, directory)), model)
    assert_same_logits(l1sel.Checkpoints(directory)[directory.name], model)


def test_removed_and_added_parts_reload(tmp_path):
    model = build_llama()
    first, second = model.model.layers
    first.mlp = nn.Identity()
    second.mlp.down_proj.bias = nn.Parameter(torch.randn(16))
    assert_same_logits(run_code(save_model(model, tmp_path / "llama")), model)
    (model := build_bert()).classifier.bias = None
    assert_same_logits(run_code(save_model(model, tmp_path / "bert")), model)


def test_a_baked_weight_norm_is_saved_under_its_original_names(tmp_path):
    model = build_wav2vec2()
    convolution = model.wav2vec2.encoder.pos_conv_embed.conv
    nn.utils.parametrize.remove_parametrizations(convolution, "weight")
    convolution.weight.data[..., 0] = 0
    inputs = {"input_values": torch.randn(2, 64)}
    assert_same_logits(run_code(save_model(model, tmp_path, inputs)), model, inputs)
    assert not (tmp_path / LOADER).exists()


def test_the_config_has_the_dtype_of_the_saved_weights(tmp_path):
    model = build_llama()
    model.config.dtype = torch.bfloat16  # as after from_pretrained(...).float()
    assert_same_logits(run_code(save_model(model, tmp_path)), model)


def test_from_pretrained_is_disabled_if_only_checkpoints_rebuilds_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("l1sel.models.adapters.huggingface.modeling_pruned.apply_edit", print)
    with pytest.warns(UserWarning, match="from_pretrained does not rebuild"):
        code = save_model(model := build_bert_with_other_epsilon(), tmp_path)
    assert not (tmp_path / LOADER).exists()
    with pytest.raises(ValueError, match=r"load it with l1sel\.Checkpoints"):
        transformers.AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
    assert_same_logits(run_code(code, build_model=build_bert_with_other_epsilon), model)


def test_a_quantised_model_keeps_its_config(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model := build_narrowed_bert(), quantization.Int8WeightOnlyConfig())
    code = save_model(model, tmp_path)
    assert_same_logits(l1sel.Checkpoints(tmp_path, trust=True)["model"], model)
    assert_same_logits(run_code(code, build_model=build_narrowed_bert), model)


def test_the_line_for_a_plain_module_names_its_factory(tmp_path, monkeypatch):
    (tmp_path / "plain_net.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(4, 2)")
    monkeypatch.syspath_prepend(tmp_path)
    path = write_model(model := nn.Linear(3, 2), {}, tmp_path / "model", {})
    assert torch.equal(
        run_code(format_load_code(model, path, "plain_net.py:build")).weight, model.weight
    )
