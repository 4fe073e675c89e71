"""The conventions in `models/adapters/huggingface` that need no checkpoint."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

from l1sel.data.rows import read_rows
from l1sel.models.adapters.huggingface.hub_cache import list_snapshots
from l1sel.models.adapters.huggingface.labels import (
    are_labels_input_tokens,
    get_class_names,
    label_next_tokens,
)
from l1sel.models.adapters.huggingface.masks import get_sequence_lengths
from l1sel.models.adapters.huggingface.outputs import find_kv_caches


@pytest.mark.parametrize(
    ("mask", "expected"),
    [([[1, 1, 0], [1, 0, 0]], [2, 1]), ([[0, 1, 1], [1, 1, 1]], None), ([[1, 1], [0, 0]], None)],
)
def test_only_right_padded_sequences_have_lengths(mask, expected):
    lengths = get_sequence_lengths({"attention_mask": torch.tensor(mask)})
    assert (None if lengths is None else lengths.tolist()) == expected


def test_causal_labels_are_shifted_and_exclude_padding():
    tokens = torch.arange(20).reshape(5, 4)
    batch = {"input_ids": tokens, "attention_mask": torch.tensor([[1, 1, 1, 0]] * 5)}
    rows, shifted = (read_rows(batch | {"labels": tokens + offset}) for offset in (0, 1))
    assert are_labels_input_tokens(rows)
    assert label_next_tokens(rows).buckets[0].y[0].tolist() == [1, 2, -100, -100]
    assert not are_labels_input_tokens(shifted)
    assert label_next_tokens(shifted) is shifted


def test_kv_caches_are_found_in_mappings_and_tuples():
    cache, logits = transformers.DynamicCache(), torch.ones(2)
    assert find_kv_caches({"logits": logits, "past_key_values": cache}) == {id(cache)}
    assert find_kv_caches((logits, cache)) == {id(cache)}
    assert find_kv_caches(logits) == set()


def test_class_names_come_from_the_config():
    model = nn.Identity()
    assert get_class_names(model) == {}
    model.config = SimpleNamespace(id2label={0: "cat"})
    assert get_class_names(model) == {0: "cat"}


def test_the_main_snapshot_is_listed_first(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--net"
    for name in ("snapshots/a", "snapshots/b", "snapshots/c", "refs"):
        (repository / name).mkdir(parents=True)
    (repository / "refs" / "main").write_text("b")
    assert [snapshot.name for snapshot in list_snapshots("owner/net")] == ["b", "a", "c"]
    assert list_snapshots("owner/absent") == []
