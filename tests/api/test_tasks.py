"""Tasks beyond one label per row. Each metric is compared with torch's own loss."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

import l1sel
from l1sel.models import inspection as layout
from tests.helpers.pools import make_pool_and_data, mlp, prune_at_random
from tests.helpers.transformer_models import make_sentences


def build_pool(dense):
    return {"heavy": prune_at_random(dense, 0.8), "light": prune_at_random(dense, 0.15)}


@pytest.mark.parametrize(
    ("device", "sigmoid"),
    [
        ("cpu", False),
        ("cpu", True),
        ("emulated", False),
        pytest.param("cuda", False, marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
def test_multi_label(device, sigmoid):
    dense, x = mlp().requires_grad_(False), 2 * torch.randn(300, 10)
    dense[4].weight *= 15
    y, pool = torch.bernoulli(dense(x).sigmoid()), build_pool(dense)
    pool = {key: model.append(nn.Sigmoid()) if sigmoid else model for key, model in pool.items()}
    result = l1sel.select(pool, (x, y), holdout=0, device=device)
    z = result.model[:5](x)
    assert (result.winner, result.task, result.head) == ("light", "multilabel", "4")
    assert result.after.loss == pytest.approx(
        functional.binary_cross_entropy_with_logits(z, y).item(), 1e-5
    )
    assert result.after.accuracy == pytest.approx(((z > 0) == y).double().mean().item())
    assert result.after.loss < 0.95 * result.before.loss
    assert not result.weight[pool["light"][4].weight == 0].any()
    without_refit = l1sel.select(pool, (x, y), holdout=0, refit=False)
    assert without_refit.after.loss == pytest.approx(result.before.loss, 1e-4)


class Segmenter(nn.Sequential):
    """Returns a mapping and resizes to its input, as torchvision's do."""

    def forward(self, x):
        z = super().forward(x)
        return {"out": functional.interpolate(z, x.shape[2:], **self.resizing)}


@pytest.mark.parametrize(
    ("stride", "resizing", "void", "options"),
    [
        (1, {}, 255, {}),
        (1, {}, 7, {"ignore_index": 7}),
        (2, {"mode": "nearest"}, -100, {}),
        (2, {"mode": "bilinear"}, 255, {}),
        (3, {"mode": "bilinear", "align_corners": True}, 255, {}),
        (2, {"mode": "bilinear"}, 255, {"refit": False}),
    ],
)
def test_segmentation(stride, resizing, void, options):
    dense = Segmenter(nn.Conv2d(2, 10, 3, stride, 1), nn.ReLU(), nn.Conv2d(10, 3, 1))
    dense.resizing, x = resizing, torch.randn(80, 2, 6, 9)
    dense[2].weight.data *= 10
    y = dense(x)["out"].argmax(1).masked_fill(torch.rand(80, 6, 9) < 0.2, void)
    y[5] = void
    stored = y.byte() if void == 255 else y
    result = l1sel.select(build_pool(dense), (x, stored), holdout=0, **options)
    z = result.model(x)["out"]
    assert result.winner == "light"
    assert result.after.loss == pytest.approx(
        functional.cross_entropy(z, y, ignore_index=void).item(), 1e-4
    )
    correct = (z.argmax(1) == y)[y != void]
    assert result.after.accuracy == pytest.approx(correct.double().mean().item(), abs=1e-3)
    assert (result.after.loss < result.before.loss) == options.get("refit", True)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 10, batch_first=True), nn.Linear(10, 3)
        self.head.weight.data *= 10

    def forward(self, packed):
        return self.head(self.gru(packed)[1][0])


class RecurrentTagger(Recurrent):
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=self.needs_order)
        return self.head(rnn.pad_packed_sequence(self.gru(packed)[0], True)[0])


def sample_sequences(ordered=False):
    lengths = torch.randint(1, 9, (24,))
    lengths = lengths.sort(descending=True).values if ordered else lengths
    return [torch.randn(length, 3) for length in lengths], lengths


def assert_loss_matches(batches, result):
    z = torch.cat([result.model(*inputs).flatten(0, -2) for *inputs, _ in batches])
    y = torch.cat([batch[-1].flatten() for batch in batches])
    assert result.winner == "light"
    assert result.candidates["heavy"].status != "failed"
    assert result.after.loss == pytest.approx(functional.cross_entropy(z, y).item(), 1e-4)
    assert result.after.loss < result.before.loss


def test_batches_of_packed_sequences():
    dense = Recurrent()
    packed = [rnn.pack_sequence(sample_sequences()[0], enforce_sorted=False) for _ in range(12)]
    batches = [(sequence, dense(sequence).argmax(1)) for sequence in packed]
    assert_loss_matches(batches, l1sel.select(build_pool(dense), batches, holdout=0))


@pytest.mark.parametrize("ordered", [False, True])
def test_a_tagger_that_packs_its_batches_and_trims_its_output(ordered):
    dense, batches = RecurrentTagger(), []
    dense.needs_order = ordered
    for rows, lengths in (sample_sequences(ordered) for _ in range(12)):
        x = rnn.pad_sequence(rows, True)
        padding = torch.arange(x.shape[1]) >= lengths[:, None]
        batches.append((x, lengths, dense(x, lengths).argmax(2).masked_fill(padding, -100)))
    assert_loss_matches(batches, l1sel.select(build_pool(dense), batches, holdout=0))


def build_transformer(task, kind, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, initializer_range=0.4, **sizes, **settings
    )
    return getattr(transformers, f"AutoModel{task}").from_config(config).eval()


@pytest.mark.parametrize("tied", [True, False])
def test_a_causal_language_model_has_the_loss_that_it_gives_itself(tied):
    settings = {"tie_word_embeddings": tied, "bos_token_id": 0, "eos_token_id": 0}
    dense, rows = build_transformer("ForCausalLM", "gpt2", **settings), make_sentences(150, 8)
    for position in range(1, 8):  # its own text, on which it is the best model
        probabilities = dense(rows["input_ids"]).logits[:, position - 1].softmax(1)
        rows["input_ids"][:, position] = probabilities.multinomial(1)[:, 0]
    pool = build_pool(dense)
    result = l1sel.select(pool, rows | {"labels": rows["input_ids"]}, holdout=0)
    labels = rows["input_ids"].masked_fill(rows["attention_mask"] == 0, -100)
    assert result.winner == "light"
    assert "next token" in result.candidates["light"].as_is
    assert result.after.loss == pytest.approx(
        pool["light"](**rows, labels=labels).loss.item(), 1e-5
    )
    assert (result.model.lm_head.weight is result.model.transformer.wte.weight) == tied
    weights = [p for p in pool["light"].parameters() if p.ndim > 1]
    assert result.after.nonzero == sum(int(weight.count_nonzero()) for weight in weights)


def test_directories_of_one_architecture_are_inspected_once(tmp_path, monkeypatch):
    dense = build_transformer("ForCausalLM", "gpt2", bos_token_id=0, eos_token_id=0)
    for key, model in build_pool(dense).items():
        model.save_pretrained(tmp_path / key)
    dense.config.activation_function = "relu"
    dense.save_pretrained(tmp_path / "other")
    counted, count = [], layout.count_bytes
    monkeypatch.setattr(layout, "count_bytes", lambda model: counted.append(1) or count(model))
    tokens = torch.randint(50, (40, 8))
    l1sel.select(l1sel.Checkpoints(tmp_path), (tokens, tokens), memory_mb=0)
    assert len(counted) == 2


def test_question_answering_uses_the_custom_loss():
    def compute_span_loss(output, y):
        logits = torch.stack([output.start_logits, output.end_logits], 2)
        return functional.cross_entropy(logits, y, reduction="none").mean(1)

    dense = build_transformer("ForQuestionAnswering", "bert", intermediate_size=16)
    rows, pool = make_sentences(200, 8), build_pool(dense)
    output = dense(**rows)
    spans = torch.stack([output.start_logits.argmax(1), output.end_logits.argmax(1)], 1)
    data = rows | {"labels": spans}
    result = l1sel.select(pool, data, loss=compute_span_loss, holdout=0)
    expected = pool["light"](**rows, start_positions=spans[:, 0], end_positions=spans[:, 1])
    assert (result.winner, result.after.accuracy) == ("light", None)
    assert result.candidates["light"].as_is
    assert result.after.loss == pytest.approx(expected.loss.item(), 1e-5)
    with pytest.raises(ValueError, match="pass loss="):
        l1sel.select(pool, data)


def test_regression_compares_an_encoders_hidden_states_with_its_teachers():
    dense = build_transformer("", "distilbert", hidden_dim=16)
    rows, pool = make_sentences(150, 8), build_pool(dense)
    result = l1sel.select(pool, rows, teacher=dense, task="regression", holdout=0)
    errors = result.model(**rows).last_hidden_state - dense(**rows).last_hidden_state
    assert (result.winner, result.task) == ("light", "regression")
    assert result.candidates["light"].as_is
    expected = errors.square().sum(2)[rows["attention_mask"] == 1].mean()
    assert result.after.loss == pytest.approx(expected.item(), 1e-4)


def test_the_custom_loss_decides_the_winner():
    pool, (x, y) = make_pool_and_data(size=1)
    biased = copy.deepcopy(pool["best"])
    biased[4].bias.data[0] += 3

    def compute_weighted_loss(z, y):
        return functional.cross_entropy(z, y, reduction="none") * torch.where(y == 0, 100, 1)

    pool = {"even": pool["best"], "biased": biased}
    assert l1sel.select(pool, (x, y), refit=False).winner == "even"
    assert l1sel.select(pool, (x, y), refit=False, loss=compute_weighted_loss).winner == "biased"
    # A refit would minimise the cross-entropy, and be worse by this loss.
    result = l1sel.select([biased], (x, y), loss=compute_weighted_loss, holdout=0)
    assert result.after.loss == pytest.approx(
        compute_weighted_loss(result.model(x), y).mean().item()
    )
    assert result.after.loss <= result.before.loss


def test_a_refit_that_helps_the_custom_loss_is_taken():
    def compute_absolute_error(z, y):
        return (z - y).abs().sum(1)

    pool, (x, y) = make_pool_and_data("regression", size=2)
    result = l1sel.select(pool, (x, y), loss=compute_absolute_error, holdout=0)
    assert result.winner == "best"
    for metrics, model in (result.before, pool["best"]), (result.after, result.model):
        assert metrics.loss == pytest.approx(
            compute_absolute_error(model(x), y).mean().item(), 1e-5
        )
    assert result.after.loss < 0.5 * result.before.loss


@pytest.mark.parametrize("refit", [False, True])
def test_an_error_in_the_custom_loss_fails_no_candidate(refit):
    pool, data = make_pool_and_data(size=1, rows=200)
    with pytest.raises(ValueError, match=r"^loss must return one value per row"):
        l1sel.select(pool, data, loss=functional.cross_entropy, refit=refit)
    with pytest.raises(ZeroDivisionError):
        l1sel.select(pool, data, loss=lambda z, y: 1 / 0, refit=refit)


def test_a_generator_of_candidates_serves_a_custom_task():
    def compute_loss(output, y):
        return (output[:, :2] - y).square().sum(1)

    pool, (x, _) = make_pool_and_data(rows=200, size=2)
    data = x, pool["best"](x)[:, :2].detach()
    result = l1sel.select((model for model in pool.values()), data, loss=compute_loss)
    assert (result.task, result.winner) == ("custom", list(pool).index("best"))
