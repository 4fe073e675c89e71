"""Each task's own figures without labels, against an independent computation."""

import json
import math

import pytest
import torch
import transformers
from scipy.stats import spearmanr
from torch import nn
from torch.nn import functional

import l1sel
from l1sel.models.teacher import Teacher
from tests.helpers.pools import make_true_model, mlp, prune_at_random
from tests.helpers.transformer_models import make_sentences, real_devices

FIGURES = "agreement", "cosine", "neighbor_overlap", "rank_correlation", "perplexity"
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def build_model(head, kind="bert", **settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, intermediate_size=32, initializer_range=0.3, **sizes, **settings
    )
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def build_t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def build_whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        vocab_size=50,
        d_model=16,
        num_mel_bins=4,
        max_source_positions=5,
        max_target_positions=8,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **TOKEN_IDS,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def select_pruned(dense, data, /, **options):
    pool = [prune_at_random(dense, fraction) for fraction in (0.8, 0.1)]
    return l1sel.select(pool, data, **{"dense": dense, "repair": False} | options), pool


def list_figures(result):
    """Return the names of the figures that are set, which must be the same in all three stages."""
    stages = result.before, result.after, result.dense
    (names,) = {tuple(n for n in FIGURES if getattr(stage, n) is not None) for stage in stages}
    return list(names)


def embed_rows(model, rows):
    mask = rows["attention_mask"][..., None]
    return functional.normalize((model(**rows).last_hidden_state * mask).sum(1)).detach()


def find_neighbors(embeddings):
    similarities = (embeddings @ embeddings.T).fill_diagonal_(-2)
    return map(set, similarities.topk(10).indices.tolist())


def compute_next_token_loss(model, rows):
    labels = rows["input_ids"].masked_fill(rows["attention_mask"] == 0, -100)
    return model(**rows, labels=labels).loss.item()


def compute_rank_correlation(model, dense, rows):
    return spearmanr(*(each(**rows).logits[:, 0].detach() for each in (model, dense))).statistic


@real_devices
def test_headless_model_is_judged_by_its_pooled_embedding(device, tmp_path):
    dense, holdout = build_model(""), make_sentences(60, 8, seed=1)
    rows = make_sentences(80, 8) | {"label": torch.arange(80) % 2}  # the labels are not used
    result, _ = select_pruned(dense, rows, holdout=holdout, device=device)
    actual, expected = embed_rows(result.model, holdout), embed_rows(dense, holdout)
    shared = map(set.intersection, find_neighbors(actual), find_neighbors(expected))
    assert (result.task, result.winner) == ("embedding", 1)
    assert list_figures(result) == ["cosine", "neighbor_overlap"]
    assert result.after.cosine == pytest.approx((actual * expected).sum(1).mean().item(), abs=1e-5)
    assert result.after.neighbor_overlap == pytest.approx(sum(map(len, shared)) / 600)
    assert (result.dense.cosine, result.dense.neighbor_overlap) == pytest.approx((1, 1))

    result.save(tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["after"]["cosine"], report["after"]["perplexity"]) == (result.after.cosine, None)
    for text in str(result), (tmp_path / "report.html").read_text():
        assert f"{result.after.cosine:.4f}" in text
        assert f"{result.after.neighbor_overlap:.1%}" in text
        assert "loss against the teacher" not in text
        assert "Too few rows are held out" in text


def test_any_module_can_be_declared_an_embedding_model():
    dense, x = mlp(), torch.randn(100, 10)
    result, pool = select_pruned(dense, x, task="embedding", holdout=0)
    expected = functional.cosine_similarity(pool[1](x), dense(x)).mean().item()
    assert result.after.cosine == pytest.approx(expected, abs=1e-6)
    given = l1sel.select(pool, (x, dense(x)), task="embedding", holdout=0)
    assert given.after.cosine == pytest.approx(expected, abs=1e-6)


@real_devices
def test_reranker_is_judged_by_rank_correlation(device):
    dense = build_model("ForSequenceClassification", num_labels=1)
    holdout = make_sentences(60, 8, seed=1)
    result, pool = select_pruned(dense, make_sentences(200, 8), holdout=holdout, device=device)
    assert list_figures(result) == ["rank_correlation"]
    for metrics, model in (result.before, pool[1]), (result.after, result.model):
        expected = compute_rank_correlation(model, dense, holdout)
        assert metrics.rank_correlation == pytest.approx(expected, abs=1e-4)
    assert f"{result.after.rank_correlation:.4f}" in str(result)


def test_tagger_is_judged_by_agreement_on_its_tokens():
    dense, holdout = build_model("ForTokenClassification", num_labels=3), make_sentences(40, seed=1)
    result, _ = select_pruned(dense, make_sentences(80), holdout=holdout)
    actual, expected = (model(**holdout).logits.argmax(2) for model in (result.model, dense))
    is_equal = (actual == expected)[holdout["attention_mask"] == 1]
    assert list_figures(result) == ["agreement"]
    assert result.after.agreement == pytest.approx(is_equal.double().mean().item())


def test_agreement_is_reported_for_outputs_that_may_be_logits():
    dense, x, y = make_true_model(rows=300)
    result, _ = select_pruned(dense, x, holdout=0)
    expected = (result.model(x).argmax(1) == dense(x).argmax(1)).double().mean().item()
    assert (result.task, result.after.agreement) == ("regression", pytest.approx(expected))
    assert list_figures(select_pruned(dense, x, task="regression")[0]) == []
    assert list_figures(select_pruned(dense, (x, y))[0]) == []


@real_devices
@pytest.mark.parametrize("option", ["dense", "teacher", "task"])
def test_causal_model_is_judged_by_perplexity_without_teacher_logits(option, device, monkeypatch):
    monkeypatch.delattr(Teacher, "label_rows")
    dense, rows = build_model("ForCausalLM", "gpt2", **TOKEN_IDS), make_sentences(60, 8)
    options = {"dense": None, option: "causal_lm" if option == "task" else dense}
    result, _ = select_pruned(dense, rows, holdout=0, device=device, **options)
    expected = math.exp(compute_next_token_loss(result.model, rows))
    assert (result.task, result.teacher, result.after.recall) == ("causal_lm", False, None)
    assert result.after.perplexity == pytest.approx(expected, 1e-5)
    assert f"{expected:,.2f}" in str(result)
    if option == "dense":
        assert list_figures(result) == ["perplexity"]


@pytest.mark.parametrize("build", [build_t5, build_whisper])
def test_encoder_decoder_has_the_loss_that_it_gives_itself(build):
    dense, tokens = build(), make_sentences(40, 6)
    # Labels that equal the encoder's tokens must not be shifted like a decoder's.
    labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)
    inputs = tokens if build is build_t5 else {"input_features": torch.randn(40, 4, 10)}
    result, _ = select_pruned(dense, inputs | {"labels": labels}, dense=None, holdout=0)
    expected = result.model(**inputs, labels=labels).loss.exp().item()
    assert (result.task, result.after.perplexity) == ("causal_lm", pytest.approx(expected, 1e-5))

    decoder_tokens = functional.pad(tokens["input_ids"], (1, 0), value=1)
    result, _ = select_pruned(dense, inputs | {"decoder_input_ids": decoder_tokens}, holdout=0)
    logits = dense(**inputs, decoder_input_ids=decoder_tokens).logits[:, :-1]
    expected = functional.cross_entropy(logits.mT, tokens["input_ids"]).item()
    assert result.dense.loss == pytest.approx(expected, 1e-5)

    # Without either, the targets are the greedy output of the dense model.
    result, _ = select_pruned(dense, inputs, holdout=0)
    assert result.dense.accuracy == pytest.approx(1)


@pytest.mark.parametrize("task", ["embedding", "reranker", "causal_lm"])
def test_max_drop_bounds_the_main_figure(task):
    rows, fresh_rows = make_sentences(600, 8), make_sentences(2000, 8, seed=1)
    dense = {
        "embedding": lambda: build_model(""),
        "reranker": lambda: build_model("ForSequenceClassification", num_labels=1),
        "causal_lm": lambda: build_model("ForCausalLM", "gpt2", **TOKEN_IDS),
    }[task]()
    if task == "causal_lm":  # its own text, on which pruning raises the perplexity
        for each in rows, fresh_rows:
            for position in range(1, 8):
                probabilities = dense(each["input_ids"]).logits[:, position - 1].softmax(1)
                each["input_ids"][:, position] = probabilities.multinomial(1)[:, 0]

    def measure_drop(model):
        if task == "embedding":
            products = embed_rows(model, fresh_rows) * embed_rows(dense, fresh_rows)
            return 1 - products.sum(1).mean().item()
        if task == "reranker":
            return 1 - compute_rank_correlation(model, dense, fresh_rows)
        loss, dense_loss = (compute_next_token_loss(each, fresh_rows) for each in (model, dense))
        return math.expm1(loss - dense_loss)

    pool = l1sel.make_pool(dense, None, [0.1, 0.5, 0.9], "magnitude")
    (_, _), (key, drop), (_, larger_drop) = ((k, measure_drop(m)) for k, m in pool.items())
    options = {"dense": dense, "repair": False, "refit": False, "front": True}
    assert larger_drop > 1.3 * drop
    assert l1sel.select(pool, rows, max_drop=1.3 * drop, **options).winner == key
    assert l1sel.select(pool, rows, max_drop=0.9 * drop, **options).winner == next(iter(pool))


@pytest.mark.parametrize(
    ("row_count", "options", "expected"),
    [
        (128, {}, 32),
        (1000, {}, 200),
        (3000, {}, 300),
        (1000, {"holdout": 0.1}, 100),
        (1000, {"max_drop": 0.5}, 100),
        (1000, {"dense": None}, 100),
    ],
)
def test_holdout_grows_to_show_a_drop_from_dense(row_count, options, expected):
    dense, x, y = make_true_model(rows=row_count)
    result, _ = select_pruned(dense, (x, y), refit=False, **options)
    assert result.held_out == expected
    assert ("Too few rows are held out" in str(result)) == (row_count == 128)


def test_tasks_reject_unsuitable_models_and_options():
    x, rows = torch.randn(20, 10), make_sentences(20)
    with pytest.raises(ValueError, match="pass its base_model"):
        select_pruned(build_model("ForMaskedLM"), rows, task="embedding")
    with pytest.raises(ValueError, match=r"task='causal_lm' needs .* input_ids"):
        select_pruned(mlp(), x, task="causal_lm")
    with pytest.raises(ValueError, match="omit either task or loss"):
        select_pruned(mlp(), x, task="embedding", loss=nn.MSELoss())
    with pytest.raises(ValueError, match="task='embedding' is for networks"):
        l1sel.select_features([x], x, task="embedding")
    with pytest.raises(ValueError, match="needs labels, decoder_input_ids, dense or teacher"):
        l1sel.select([build_t5()], rows, task="causal_lm")
    with pytest.raises(ValueError, match=r"holdout must be .*, not 'half'"):
        select_pruned(mlp(), x, holdout="half")
