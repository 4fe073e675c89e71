"""Pooled embeddings, against sentence-transformers itself."""

import json

import pytest
import torch
import transformers

from l1sel.io.checkpoints.companions import find_companions
from l1sel.models.adapters.huggingface.pooling import (
    PooledEncoder,
    is_headless_output,
    load_pooling,
)
from tests.helpers.huggingface_models import build_bert, build_tokenizer, build_vit

SENTENCES = ["good film", "very very bad café film", "bad"]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.fixture
def directory(tmp_path):
    build_bert().bert.save_pretrained(tmp_path / "base")
    build_tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def embed_sentences(directory):
    model = transformers.AutoModel.from_pretrained(directory)
    tokens = build_tokenizer()(SENTENCES, padding=True, return_tensors="pt")
    encoder = PooledEncoder(model, load_pooling(model, find_companions(model)))
    return encoder(**tokens)["sentence_embedding"]


def write_pipeline(directory, type_name, config):
    modules = [{"path": "", "type": "Transformer"}, {"path": "1_Module", "type": type_name}]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Module").mkdir()
    (directory / "1_Module" / "config.json").write_text(json.dumps(config))


def test_embeddings_match_sentence_transformers(directory):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    encoder = library.SentenceTransformer(str(directory), device="cpu")
    expected = encoder.encode(SENTENCES, convert_to_tensor=True)
    torch.testing.assert_close(embed_sentences(directory), expected)

    layers = [modules.Pooling(16, MODES), modules.Dense(96, 5), modules.Normalize()]
    encoder = library.SentenceTransformer(modules=[encoder[0], *layers], device="cpu")
    encoder.save(str(directory.with_name("pipeline")), create_model_card=False)
    expected = encoder.encode(SENTENCES, convert_to_tensor=True)
    torch.testing.assert_close(embed_sentences(directory.with_name("pipeline")), expected)


def test_pooling_flags_of_older_configs_are_read(directory):
    config = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    write_pipeline(directory, "sentence_transformers.models.Pooling", config)
    tokens = build_tokenizer()(SENTENCES, padding=True, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(directory)(**tokens).last_hidden_state
    torch.testing.assert_close(embed_sentences(directory), states[:, 0])


@pytest.mark.parametrize(
    ("type_name", "config", "message"),
    [
        ("LSTM", {}, "type 'LSTM'"),
        ("Pooling", {"pooling_mode": "median"}, "median"),
        ("Dense", {"activation_function": "mine.Swish"}, "mine.Swish"),
    ],
)
def test_unsupported_module_is_an_error(directory, type_name, config, message):
    write_pipeline(directory, type_name, config)
    with pytest.raises(ValueError, match=message):
        embed_sentences(directory)


def test_vision_model_uses_its_own_pooled_output():
    classifier, images = build_vit(), torch.randn(2, 3, 8, 8)
    model = transformers.ViTModel(classifier.config)
    returned = model(images)
    assert is_headless_output(returned)
    assert not is_headless_output(classifier(images))
    assert torch.equal(load_pooling(model, {})(returned), returned.pooler_output)
