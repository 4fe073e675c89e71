"""Transformers run without their padding, and their last layers on the first token alone."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import l1sel
from tests.helpers.transformer_models import make_sentences, make_tiny_bert, real_devices


@pytest.fixture(autouse=True)
def rewrite_models_of_any_size(monkeypatch):
    monkeypatch.setattr("l1sel.execution.runner.REWRITE_BYTES", (0, 0))


class Pooled(nn.Module):
    """Mixes the tokens once with `mix`, and reduces them with `pool`."""

    def __init__(self, pool, mix=None):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.inner, self.last = nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.head, self.pool = nn.Linear(8, 2), pool
        self.mix = mix or (lambda x, mask: x + (x * mask).sum(1, keepdim=True))

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None]
        x = self.last(self.mix(self.inner(self.table(input_ids)), mask).tanh())
        return self.head(self.pool(x, input_ids, mask))


def pool_first_token(x, ids, mask):
    return x[:, 0]


def pool_mean(x, ids, mask):
    return (x * mask).sum(1) / mask.sum(1)


def pool_marked_token(x, ids, mask):
    """Return the first token, or the second for sentences that start with token 7."""
    return x[torch.arange(len(x)), (ids[:, 0] == 7).long()]


def mix_next_token(x, mask):
    """Mix in the next token, so that the last one reads the padding."""
    return ((x * nn.functional.pad(x, (0, 0, -1, 1), value=1.0)) * mask).sum(1, keepdim=True) + x


def assert_true_loss(model, **options):
    rows, holdout_rows = make_sentences(60, 12), make_sentences(200, 12, seed=1)
    rows["labels"], y = torch.arange(60) % 2, torch.arange(200) % 2
    holdout = [holdout_rows | {"labels": y}]
    result = l1sel.select([model], [rows], holdout=holdout, prune_unused=False, **options)
    output = model(**holdout_rows)
    loss = nn.functional.cross_entropy(getattr(output, "logits", output), y)
    assert result.before.loss == pytest.approx(loss.item(), 1e-4)


@real_devices
@pytest.mark.parametrize(("kind", "attention"), [("bert", "eager"), ("distilbert", "sdpa")])
def test_berts_keep_their_losses(device, kind, attention):
    assert_true_loss(make_tiny_bert(kind, attention)[0], device=device)


@pytest.mark.parametrize("pool", [pool_first_token, pool_mean, pool_marked_token])
@pytest.mark.parametrize("mix", [None, mix_next_token])
def test_any_pooling_keeps_its_losses(pool, mix):
    assert_true_loss(Pooled(pool, mix))


class NeedsSortedRows(Pooled):
    def forward(self, input_ids, lengths):
        if (lengths.diff() > 0).any():
            raise RuntimeError("the lengths must be sorted")
        return super().forward(input_ids, (torch.arange(12) < lengths[:, None]).long())


def test_a_model_that_needs_whole_batches_may_read_a_later_token():
    model, batches = NeedsSortedRows(pool_marked_token), []
    for _ in range(10):
        ids = torch.randint(8, 50, (12, 12))
        ids[-1, 0] = 7 if batches else 8
        batches.append((ids, torch.arange(12, 0, -1), torch.arange(12) % 2))
    result = l1sel.select([model], batches, holdout=0, prune_unused=False)
    z, y = torch.cat([model(*batch[:2]) for batch in batches]), torch.arange(120) % 2
    assert result.before.loss == pytest.approx(nn.functional.cross_entropy(z, y).item(), 1e-4)


def test_each_checkpoint_runs_with_its_own_weights(tmp_path):
    for index in range(6):
        model = Pooled(pool_first_token)
        model.inner.weight.data[index] = 0
        save_file(model.state_dict(), tmp_path / f"{index}.safetensors")
    files = l1sel.Checkpoints(tmp_path, Pooled(pool_first_token))
    rows = [make_sentences(60, 12) | {"labels": torch.arange(60) % 2}]
    runs = (l1sel.select(pool, rows, method="exhaustive") for pool in (files, dict(files)))
    losses, expected = ([each.loss for each in run.candidates.values()] for run in runs)
    assert len(set(expected)) == 6
    assert losses == pytest.approx(expected)


def test_products_for_padding_and_later_tokens_are_skipped(monkeypatch):
    model, rows = make_tiny_bert("distilbert")[0], make_sentences(600, 12)
    monkeypatch.setattr("l1sel.execution.runner.BATCH_TOKENS", (10**6, 10**6))
    with FlopCounterMode(display=False) as actual:
        l1sel.select([model], [rows | {"labels": torch.arange(600) % 2}], prune_unused=False)
    with FlopCounterMode(display=False) as baseline:
        model(**rows)
    products = [
        each.get_flop_counts()["Global"][torch.ops.aten.addmm] for each in (actual, baseline)
    ]
    assert products[0] < rows["attention_mask"].float().mean() * products[1]
