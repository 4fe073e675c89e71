"""The supported input formats."""

from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import l1sel
from l1sel.data.rows import Arity, read_rows
from tests.helpers.model_variants import Tagger, TextClassifier
from tests.helpers.pools import (
    assert_same_selection,
    make_pool_and_data,
    make_targets,
    prune_at_random,
)


def split_batches(x, y):
    return zip(x.split(70), y.split(70), strict=True)


class RowDataset(Dataset):
    def __init__(self, x, y, row):
        self.x, self.y, self.row = x, y, row

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.row(self.x[index], int(self.y[index]))


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def yield_reused_buffer(x, y):
    buffer = torch.empty(50, 10)
    for rows, labels in zip(x.split(50), y.split(50), strict=True):
        yield buffer.copy_(rows), labels


FORMATS = {
    "arrays": lambda x, y: (x.double().numpy(), y.numpy()),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "mapping": lambda x, y: {"x": x, "y": y},
    "TensorDataset": TensorDataset,
    "Subset": lambda x, y: Subset(TensorDataset(x, y), range(len(x))),
    "Dataset of arrays": lambda x, y: RowDataset(x, y, lambda a, b: (a.numpy(), b)),
    "Dataset of dicts": lambda x, y: RowDataset(
        x, y, lambda a, b: {"image": a, "label": b, "file": "f"}
    ),
    "IterableDataset": lambda x, y: Stream(zip(x, y, strict=True)),
    "stream of batches": lambda x, y: DataLoader(Stream(split_batches(x, y)), batch_size=None),
    "list of rows": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "list of batches": lambda x, y: list(split_batches(x, y)),
    "DataLoader": lambda x, y: DataLoader(TensorDataset(x, y), 64),
    "dicts with row numbers": lambda x, y: DataLoader(
        RowDataset(x, y, lambda a, b: {"idx": 7, "image": a, "label": b, "file": "f"}), 64
    ),
    "paths after the labels": lambda x, y: DataLoader(
        RowDataset(x, y, lambda a, b: (a, b, "f")), 64
    ),
    "other mappings": lambda x, y: [UserDict(input=a, labels=b) for a, b in split_batches(x, y)],
    "read once": split_batches,
    "reused buffer": yield_reused_buffer,
    "column of labels": lambda x, y: (x, y[:, None]),
    "one-hot": lambda x, y: (x, functional.one_hot(y).float()),
    "uint8": lambda x, y: (x, y.byte()),
    "whole floats": lambda x, y: (x, y.float()),
}


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_result(form):
    pool, data = make_pool_and_data(size=2, rows=500)
    assert_same_selection(l1sel.select(pool, FORMATS[form](*data)), l1sel.select(pool, data), 1e-5)


def test_a_loader_that_shuffles_augments_and_drops_gives_all_the_same_rows():
    pool, (x, y) = make_pool_and_data()
    noisy = RowDataset(x, y, lambda a, b: (a + 0.1 * torch.randn(10), b))
    loader = DataLoader(noisy, 64, shuffle=True, drop_last=True)
    result = l1sel.select([pool["best"]] * 2, loader, method="exhaustive", holdout=0)
    assert result.rows == 1472
    assert result.candidates[0].loss == pytest.approx(result.candidates[1].loss, rel=1e-6)
    assert (result.model(x).argmax(1) == y).float().mean() > 0.8


def pad_texts(texts):
    ids = pad_sequence(texts, batch_first=True)
    return UserDict(input_ids=ids, attention_mask=(ids > 0).long(), token_type_ids=0 * ids)


@pytest.mark.parametrize("form", ["labels inside", "labels beside", "rows"])
def test_tokenizer_batches_of_varying_length(form):
    dense = TextClassifier()
    texts = [torch.randint(1, 30, (int(length),)) for length in torch.randint(2, 25, (400,))]
    all_inputs = pad_texts(texts)
    y = make_targets(lambda x: dense(x["input_ids"], x["attention_mask"])["logits"], all_inputs)
    parts = [(pad_texts(texts[i : i + 8]), y[i : i + 8]) for i in range(0, 400, 8)]
    data = {
        "labels beside": parts,
        "labels inside": [inputs | {"labels": labels} for inputs, labels in parts],
        "rows": [
            {"input_ids": text.tolist(), "attention_mask": [1] * len(text), "label": int(label)}
            for text, label in zip(texts, y, strict=True)
        ],
    }[form]
    pool = [prune_at_random(dense, 0.7), prune_at_random(dense, 0.1)]
    result = l1sel.select(pool, data)
    assert result.winner == 1
    expected = l1sel.select(pool, (all_inputs, y))
    assert_same_selection(result, expected)


@pytest.mark.parametrize("form", ["batches", "rows"])
def test_token_labels_of_varying_length(form):
    texts = [torch.randint(1, 30, (int(length),)) for length in torch.randint(2, 9, (200,))]

    def batch(chunk):
        labels = pad_sequence([text % 3 for text in chunk], batch_first=True, padding_value=-100)
        return {"input_ids": pad_sequence(chunk, batch_first=True), "labels": labels}

    data = [batch(texts[i : i + 5]) for i in range(0, 200, 5)]
    if form == "rows":
        data = [{"input_ids": text.tolist(), "labels": (text % 3).tolist()} for text in texts]
    model = Tagger()
    assert_same_selection(l1sel.select([model], data), l1sel.select([model], batch(texts)))


def test_a_list_of_regression_rows_is_not_read_as_batches():
    pool, (x, y) = make_pool_and_data("regression", 3, rows=300)
    rows = list(zip(x, y, strict=True))
    assert_same_selection(l1sel.select(pool, rows), l1sel.select(pool, (x, y)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_inputs_and_labels_that_look_alike_are_not_read_as_batches(dtype):
    x, mask, y = torch.randint(5, (3, 20, 6)).to(dtype)
    with pytest.raises(ValueError, match="may be batches"):
        read_rows([x, mask, y], arity=Arity(1, 2))
    (bucket,) = read_rows((x, mask, y), arity=Arity(1, 2)).buckets
    assert list(bucket.inputs) == [0, 1]
    assert torch.equal(bucket.y, y)


def test_several_inputs_are_passed_in_order():
    class TwoInputs(nn.Sequential):
        def forward(self, left, right):
            return super().forward(torch.cat([left, right], 1))

    pool, (x, y) = make_pool_and_data()
    loader = DataLoader(TensorDataset(x[:, :3], x[:, 3:], y), 100)
    result = l1sel.select([TwoInputs(*pool["best"])], loader)
    assert_same_selection(result, l1sel.select([pool["best"]], (x, y)))


def test_a_model_may_take_the_mapping_itself():
    class TakesBatch(nn.Sequential):
        def forward(self, batch):
            return super().forward(batch.get("signal"))

    pool, (x, y) = make_pool_and_data()
    result = l1sel.select([TakesBatch(*pool["best"])], {"signal": x, "y": y})
    assert_same_selection(result, l1sel.select([pool["best"]], (x, y)))
