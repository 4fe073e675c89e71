"""Loading and saving Hugging Face directories."""

import copy
import json
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

import l1sel
from l1sel.cli.prune import write_pool
from l1sel.io.staging import list_files
from l1sel.models.adapters.huggingface import config_files
from l1sel.models.origin import get_origin
from tests.helpers.huggingface_models import (
    VOCABULARY,
    build_bert,
    build_tokenizer,
    build_vit,
    build_wav2vec2,
    narrow_attention,
    narrow_layers,
    write_sentence_encoder,
)
from tests.helpers.report_stub import plain_page  # noqa: F401


def create_inputs(model, rows=5):
    if model.main_input_name == "pixel_values":
        return torch.randn(rows, 3, 8, 8)
    return torch.randint(1, len(VOCABULARY), (rows, 6))


def assert_same_outputs(actual, model):
    x = create_inputs(model)
    torch.testing.assert_close(actual(x).logits, model(x).logits)


def test_each_directory_is_built_from_its_own_config(tmp_path):
    models = {"deep": build_bert(), "shallow": build_bert(1, hidden_act="relu"), "vit": build_vit()}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name, max_shard_size="9KB" if name == "deep" else "1GB")
        torch.save({"step": torch.ones(1)}, tmp_path / name / "optimizer.pt")
    pool = l1sel.Checkpoints(tmp_path)
    assert list(pool) == list(models)
    assert len(pool.files("deep")) > 3
    for name, model in models.items():
        assert_same_outputs(pool[name], model)
    assert_same_outputs(l1sel.Checkpoints(tmp_path / "deep", build_bert)["deep"], models["deep"])
    assert_same_outputs(l1sel.Checkpoints(tmp_path / "vit", build_vit)["model"], models["vit"])
    pool.files("deep")[2].unlink()
    with pytest.raises(ValueError, match=r"^deep/.*shard model-00002.*cannot be opened"):
        pool["deep"]


def test_masks_and_narrower_layers_load_under_the_names_that_save_pretrained_gives(tmp_path):
    model = build_vit()
    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    prune.l1_unstructured(linears[0], "weight", 0.5)
    narrow_layers([linears[4]], linears[5], torch.arange(7))
    model.save_pretrained(tmp_path / "vit")
    assert_same_outputs(l1sel.Checkpoints(tmp_path)["vit"], model)


def test_older_names_load_and_a_missing_or_surplus_weight_does_not(tmp_path):
    model = build_bert()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    state = {k.replace("Norm.weight", "Norm.gamma"): t for k, t in model.state_dict().items()}
    torch.save(state, tmp_path / "old.pt")
    assert_same_outputs(l1sel.Checkpoints(tmp_path)["old"], model)
    for other, message in (
        (build_bert(1), "the file lacks"),
        (build_bert(3), "which the model lacks"),
    ):
        torch.save(other.state_dict(), tmp_path / "other.pt")
        with pytest.raises(ValueError, match=message):
            l1sel.Checkpoints(tmp_path)["other"]


def test_a_pooler_that_the_architecture_never_calls_is_skipped(tmp_path):
    (model := transformers.BertForTokenClassification(build_bert().config).eval()).save_pretrained(
        tmp_path
    )
    torch.save(build_bert().state_dict() | model.state_dict(), tmp_path / "old.pt")
    assert_same_outputs(actual := l1sel.Checkpoints(tmp_path)["old"], model)
    assert "skipped 'bert.pooler.dense.weight'" in get_origin(actual).notes[0]


def test_pretraining_heads_are_skipped_under_older_names_too(tmp_path):
    model = transformers.BertForPreTraining(build_bert().config).eval()
    model.config.architectures = ["BertForMaskedLM"]
    model.config.save_pretrained(tmp_path)
    state = {k.replace("Norm.weight", "Norm.gamma"): t for k, t in model.state_dict().items()}
    torch.save(state, tmp_path / "old.pt")
    actual, x = l1sel.Checkpoints(tmp_path)["old"], create_inputs(model)
    torch.testing.assert_close(actual(x).logits, model(x).prediction_logits)
    assert "skipped 'bert.pooler" in get_origin(actual).notes[0]


def test_a_sentence_encoder_loads_without_the_head_that_its_config_names(tmp_path):
    write_sentence_encoder(model := build_bert().bert, tmp_path)
    model.config.architectures = ["BertForMaskedLM"]
    model.config.save_pretrained(tmp_path)
    actual = l1sel.Checkpoints(tmp_path)[tmp_path.name]
    torch.testing.assert_close(actual.state_dict(), model.state_dict())


def test_a_speech_model_loads_without_its_mask_embedding(tmp_path):
    state = (model := build_wav2vec2()).state_dict()
    del state["wav2vec2.masked_spec_embed"]
    torch.save(state, tmp_path / "net.pt")
    actual, x = l1sel.Checkpoints(tmp_path, build_wav2vec2)["net"], torch.randn(2, 64)
    torch.testing.assert_close(actual(x).logits, model(x).logits)


def test_remote_code_is_never_run(tmp_path):
    (model := build_bert()).save_pretrained(directory := tmp_path / "net")
    (directory / "own.py").write_text("raise SystemExit")
    config = json.loads((directory / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    config["attn_implementation"] = config["_attn_implementation_internal"] = "no such kernel"
    (directory / "config.json").write_text(json.dumps(config))
    assert_same_outputs(l1sel.Checkpoints(directory)["net"], model)
    (directory / "config.json").write_text(json.dumps(config | {"architectures": ["Model"]}))
    with pytest.raises(ValueError, match="remote code is never run"):
        l1sel.Checkpoints(directory)["net"]


def test_skipping_initial_values_does_not_stall_rejection_sampling():
    weight = nn.Parameter(torch.full((50,), 9.0))
    with config_files._SkipInitialisation():
        nn.init.trunc_normal_(weight)
    assert weight.abs().max() <= 2


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    build_bert().save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match="pip install transformers"):
        l1sel.Checkpoints(tmp_path)


def test_the_split_of_narrowed_attention_into_heads_is_never_assumed_silently(tmp_path):
    model = copy.deepcopy(build_bert())
    narrow_attention(model.bert.encoder.layer[0], torch.arange(8), heads=2)
    torch.save(model.state_dict(), tmp_path / "slim.pt")
    with pytest.warns(UserWarning, match="read as 2 of its 4 heads"):
        actual = l1sel.Checkpoints(tmp_path, build_bert)["slim"]
    assert_same_outputs(actual, model)
    assert "attention heads" in get_origin(actual).notes[0]


def select_single(model):
    x = create_inputs(model, 60)
    return l1sel.select([model], (x, model(x).logits.argmax(1)))


def test_a_saved_winner_loads_in_a_pipeline_with_its_tokenizer(tmp_path):
    build_bert().save_pretrained(tmp_path / "net")
    build_tokenizer().save_pretrained(tmp_path / "net")
    result = select_single(l1sel.Checkpoints(tmp_path / "net")["net"])
    result.save(tmp_path / "best")
    (prediction,) = transformers.pipeline("text-classification", str(tmp_path / "best"))(
        "very good"
    )
    expected = result.model(torch.tensor([[2, 9, 5, 3]])).logits[0].softmax(0)
    assert prediction["label"] == ["POSITIVE", "NEGATIVE"][expected.argmax()]
    assert prediction["score"] == pytest.approx(expected.max().item())
    l1sel.select([nn.Linear(2, 1)], (torch.randn(9, 2), torch.randn(9))).save(tmp_path / "best")
    assert len(list((tmp_path / "best").iterdir())) == 3


@pytest.mark.parametrize("build", [build_bert, build_vit])
def test_the_saved_config_has_the_winners_depth_and_width(tmp_path, build):
    model = build()
    (blocks,) = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    del blocks[0]
    *_, inner, outer = (layer for layer in blocks[0].modules() if isinstance(layer, nn.Linear))
    narrow_layers([inner], outer, torch.arange(7))
    (result := select_single(model)).save(tmp_path)
    assert_same_outputs(type(model).from_pretrained(tmp_path), result.model)
    assert model.config.num_hidden_layers == 2


@pytest.mark.parametrize("factory", [None, lambda: build_bert(3)])
def test_narrowed_attention_loads_again_as_it_was_saved(tmp_path, factory):
    model = build_bert(3)
    del (blocks := model.bert.encoder.layer)[1]
    narrow_attention(blocks[0], torch.arange(8), heads=2)
    narrow_attention(blocks[1], torch.arange(8), heads=4)
    (result := select_single(model)).save(tmp_path)
    (actual,) = l1sel.Checkpoints(tmp_path, factory).values()
    assert_same_outputs(actual, result.model)
    assert get_origin(actual).notes == ()


@pytest.mark.parametrize("build", [build_bert, build_vit])
def test_the_output_of_the_narrow_pruner_reloads(tmp_path, build):
    dense = build()
    pool = l1sel.make_pool(dense, create_inputs(dense, 64), [0.3, 0.5], "narrow")
    write_pool(pool, {}, tmp_path)
    for name, actual in l1sel.Checkpoints(tmp_path).items():
        assert_same_outputs(actual, pool.pop(name))
    assert not pool


def test_a_config_is_replaced_only_if_it_describes_the_earlier_winner(tmp_path):
    result = select_single(build_bert())
    result.save(tmp_path)
    build_bert(1).config.save_pretrained(tmp_path)
    result.save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["num_hidden_layers"] == 2
    (tmp_path / "config.json").write_text('{"rate": 0.1}')
    with pytest.raises(FileExistsError, match=r"config\.json was not written by l1sel"):
        result.save(tmp_path)


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(content))


def test_the_files_that_the_configs_name_are_saved_and_no_others(tmp_path):
    build_bert().save_pretrained(source := tmp_path / "net")
    companions = {
        "tokenizer_config.json": {"tokenizer_class": "PhobertTokenizer"},
        "bpe.codes": "",
        "modules.json": [{"path": path} for path in ("", "1_Pooling", "2_Dense", "..")],
        "sentence_bert_config.json": {},
        "1_Pooling/config.json": {},
        "2_Dense/model.safetensors": "",
    }
    write_files(source, companions | {"rows.csv": "", "keys.json": "", "logs/config.json": ""})
    result = select_single(l1sel.Checkpoints(source)["net"])
    for _ in range(2):
        result.save(output := tmp_path / "best")
    written_files = ["config.json", "model.safetensors", "report.html", "report.json"]
    assert list_files(output) == sorted([*companions, *written_files])
    select_single(build_bert()).save(output)
    assert sorted(path.name for path in output.iterdir()) == written_files


def test_the_tokenizer_comes_from_the_revision_that_has_the_models_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, models = tmp_path / "models--owner--net", {commit: build_bert() for commit in "abc"}
    for commit, model in models.items():
        model.save_pretrained(repository / "snapshots" / commit)
        write_files(repository / "snapshots" / commit, {"tokenizer.json": commit})
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("c")
    models["b"].config.name_or_path = "owner/net"
    select_single(models["b"]).save(tmp_path / "best")
    assert json.loads((tmp_path / "best" / "tokenizer.json").read_text()) == "b"


def build_qwen(layer_types=("sliding_attention", "full_attention", "sliding_attention")):
    config = transformers.Qwen2Config(
        **{
            "vocab_size": len(VOCABULARY),
            "hidden_size": 8,
            "intermediate_size": 8,
            "pad_token_id": 0,
        },
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5},
        **{"use_sliding_window": True, "sliding_window": 2, "use_cache": False},
        num_hidden_layers=len(layer_types),
        layer_types=list(layer_types),
    )
    return transformers.Qwen2ForSequenceClassification(config).eval()


@pytest.mark.parametrize("factory", [None, build_qwen])
def test_per_layer_lists_reload_after_a_dropped_block(tmp_path, factory):
    del (model := build_qwen()).model.layers[0]
    model.config.num_hidden_layers, model.config.layer_types = 2, model.config.layer_types[1:]
    (result := select_single(model)).save(tmp_path)
    (reloaded,) = l1sel.Checkpoints(tmp_path, factory).values()
    assert_same_outputs(reloaded, result.model)


def test_a_config_that_builds_another_network_is_not_saved(tmp_path):
    def build_model():
        model = build_bert()
        model.bert.encoder.layer[0].intermediate.intermediate_act_fn = nn.Tanh()
        return model

    with pytest.warns(UserWarning, match="no config.json describes"):
        (result := select_single(build_model())).save(tmp_path)
    assert not (tmp_path / "config.json").exists()
    assert_same_outputs(l1sel.Checkpoints(tmp_path, build_model)["model"], result.model)


def test_a_half_precision_model_with_eager_attention_keeps_its_config(tmp_path):
    (model := build_qwen().bfloat16()).set_attn_implementation("eager")
    select_single(model).save(tmp_path)
    assert (tmp_path / "config.json").exists()
