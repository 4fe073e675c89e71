"""`compress` on sentences without labels, for each kind of Hugging Face model."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers

from tests.helpers.cli import run_cli
from tests.helpers.huggingface_models import VOCABULARY, build_tokenizer

ARGUMENTS = "--data rows.csv --text query"


@pytest.fixture(autouse=True)
def sentences(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = random.Random(0)
    texts = [" ".join(generator.choices(VOCABULARY[5:], k=5)) for _ in range(160)]
    lines = map(",".join, zip(texts[::2], texts[1::2], strict=True))
    Path("rows.csv").write_text("\n".join(["query,passage", *lines]), "utf-8")


def save_model(directory, head, kind, **settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(VOCABULARY), initializer_range=0.3, **sizes, **settings
    )
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)


def save_gpt2(directory):
    save_model(directory, "ForCausalLM", "gpt2", bos_token_id=2, eos_token_id=3)


def assert_compress_reports(figure, label, task, arguments=""):
    run = run_cli(f"compress dense {ARGUMENTS} {arguments} --macs 0.7 --candidates 1 --out small")
    assert run.exit_code == 0, run.output
    report = json.loads(Path("small/report.json").read_text())
    assert (report["task"], report["held_out"]) == (task, 20)
    assert all(report[stage][figure] is not None for stage in ("before", "after", "dense"))
    assert f"\n{label} " in run.output
    assert f">{label}<" in Path("small/report.html").read_text()
    assert "Load it with:\nfrom transformers import" in run.output


@pytest.mark.parametrize(
    ("head", "label_count", "arguments", "figure", "task"),
    [
        ("", 2, "", "cosine", "embedding"),
        ("ForSequenceClassification", 1, "--text passage", "rank_correlation", "regression"),
        ("ForTokenClassification", 3, "", "agreement", "classification"),
    ],
)
def test_encoder_reports_its_main_figure(head, label_count, arguments, figure, task):
    save_model("dense", head, "bert", intermediate_size=32, num_labels=label_count)
    assert_compress_reports(figure, figure.replace("_", " "), task, arguments)


def test_decoder_reports_perplexity():
    save_gpt2("dense")
    assert_compress_reports("perplexity", "perplexity", "causal_lm")


def test_select_and_check_need_no_labels_for_language_models():
    for seed in range(2):
        torch.manual_seed(seed)
        save_gpt2(f"runs/{seed}")
    assert "2 of 2 ready for causal_lm" in run_cli(f"check runs {ARGUMENTS}").output
    assert "\nperplexity " in run_cli(f"select runs {ARGUMENTS}").output


def test_only_a_hub_name_is_requested_from_the_hub(monkeypatch):
    save_gpt2("snapshot")
    names = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: names.append(name) or "snapshot"
    )
    assert "does not exist" in run_cli(f"check ./owner/net {ARGUMENTS}").output
    assert not names
    assert "1 of 1 ready" in run_cli(f"check owner/net {ARGUMENTS}").output
    assert names == ["owner/net"]
