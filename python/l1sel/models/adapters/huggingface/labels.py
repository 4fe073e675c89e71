"""What a model's labels mean: its task, its class names, and the shift of a language model."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from l1sel.data.rows import Bucket, Rows
from l1sel.data.targets import IGNORE_INDEX, Kind
from l1sel.models.adapters.huggingface.masks import get_attention_mask
from l1sel.models.adapters.huggingface.modeling import is_pretrained

_MIN_EQUAL_TOKENS = 16  # fewer labels could equal their tokens by chance
_PROBLEM_TYPES: dict[str | None, Kind] = {
    "regression": "regression",
    "multi_label_classification": "multilabel",
}


def get_declared_task(model: nn.Module) -> Kind | None:
    """Return the task of a `...ForSequenceClassification` or similar class, or else None."""
    if not type(model).__name__.endswith(("Classification", "ForCTC", "ForSemanticSegmentation")):
        return None
    problem_type = getattr(getattr(model, "config", None), "problem_type", None)
    return _PROBLEM_TYPES.get(problem_type, "classification")


def is_reranker(model: nn.Module) -> bool:
    """Return whether `model` is a cross-encoder: a sequence classifier with a single score."""
    label_count = getattr(getattr(model, "config", None), "num_labels", None)
    return type(model).__name__.endswith("ForSequenceClassification") and label_count == 1


def has_vocabulary_head(model: Any) -> bool:
    return is_pretrained(model) and model.get_output_embeddings() is not None


def get_class_names(model: nn.Module | None) -> dict[Any, str]:
    """Return `config.id2label`, or an empty dict. A config has one even without a classifier."""
    return getattr(getattr(model, "config", None), "id2label", None) or {}


def has_token_labels(rows: Rows) -> bool:
    """Return whether the labels are a sequence of integers for each row."""
    return all(b.y.ndim == 2 and b.y.numel() and not b.y.is_floating_point() for b in rows.buckets)


def are_labels_input_tokens(rows: Rows) -> bool:
    """Return whether the labels equal the input tokens, as those of a causal language model do."""
    return _count_equal_labels(rows) >= _MIN_EQUAL_TOKENS


def label_next_tokens(rows: Rows) -> Rows:
    """Return a decoder's `rows` labelled with the next token.

    Token labels that differ from the inputs are taken to be shifted already.
    """
    is_labelled = has_token_labels(rows)
    if is_labelled and not _count_equal_labels(rows):
        return rows
    buckets = []
    for bucket in rows.buckets:
        if (tokens := _get_tokens(bucket)) is None:
            raise ValueError(
                "task='causal_lm' needs (rows, tokens) integers as input_ids or as the first input"
            )
        y = shift_labels(bucket.y if is_labelled else tokens, get_attention_mask(bucket.inputs))
        buckets.append(replace(bucket, y=y))
    return Rows(buckets)


def shift_labels(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Return the next token of each position, or IGNORE_INDEX where either of them is padding."""
    y = tokens[:, 1:].cpu().long()
    if mask is not None and mask.shape == tokens.shape:
        is_padding = mask.cpu() == 0
        y = y.masked_fill(is_padding[:, 1:] | is_padding[:, :-1], IGNORE_INDEX)
    return nn.functional.pad(y, (0, 1), value=IGNORE_INDEX)


def _get_tokens(bucket: Bucket) -> Tensor | None:
    tokens = bucket.inputs.get("input_ids", bucket.inputs.get(0))
    return None if tokens is None or tokens.is_floating_point() or tokens.ndim != 2 else tokens


def _count_equal_labels(rows: Rows) -> int:
    """Return the number of labels if each one equals its input token, and otherwise 0."""
    equal_count = 0
    for bucket in rows.buckets:
        y, tokens = bucket.y, _get_tokens(bucket)
        if tokens is None or tokens.shape != y.shape:
            return 0
        is_equal = (tokens.cpu() == y)[y != IGNORE_INDEX]
        if not is_equal.all():
            return 0
        equal_count += len(is_equal)
    return equal_count
