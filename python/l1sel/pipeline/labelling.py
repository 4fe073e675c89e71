"""Reads the caller's rows, and prepares those of language models and embedding models."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from l1sel.data.rows import Arity, Rows, clone_inputs, move_inputs, read_rows
from l1sel.data.targets import Kind
from l1sel.io.checkpoints.companions import find_companions
from l1sel.models.adapters.huggingface import decoders, labels
from l1sel.models.adapters.huggingface.pooling import Pooling, is_headless_output, load_pooling
from l1sel.models.cloning import get_placement, unwrap_model, weight_sharing_copy
from l1sel.models.errors import CandidateError, call_candidate, wrap_candidate_errors
from l1sel.models.output import compute_embeddings
from l1sel.models.teacher import get_arity
from l1sel.options import Options
from l1sel.utils.arrays import get_compute_device
from l1sel.utils.limits import get_row_memory_budget


class PreparedRows(NamedTuple):
    parts: list[Rows]  # the caller's data, and then any separate hold-out
    kind: Kind | None  # None if the targets and the candidates' outputs must decide
    as_is: str | None = None  # why no head can be refitted for these rows
    pooling: Pooling | None = None  # set for task="embedding"


def prepare_rows(models: Mapping[Any, Any], data: Any, options: Options) -> PreparedRows:
    """Return `data` and any separate hold-out, with the task if the model's class implies it."""
    reference = options.teacher or options.dense
    arity = None if reference is None else get_arity(reference)
    if options.task == "causal_lm":  # its labels are optional
        arity = arity or Arity(1, 1)
    named = {"data": data} | ({"holdout": options.holdout} if options.has_separate_holdout else {})
    budget = get_row_memory_budget(options.memory_mb)
    parts = [read_rows(value, name, budget, arity) for name, value in named.items()]
    model = reference
    if model is None and (
        options.task in ("embedding", "causal_lm") or labels.has_token_labels(parts[0])
    ):
        model = _load_first_candidate(models)
    model = None if model is None else unwrap_model(model)
    parts = [decoders.add_decoder_inputs(model, rows) for rows in parts]
    if options.loss is not None:  # it reads the model's whole output, and the labels as given
        return PreparedRows(parts, options.task)
    return (
        _prepare_embeddings(parts, model, options)
        or _prepare_next_tokens(parts, model, options)
        or PreparedRows(parts, options.task)
    )


def get_requested_device(options: Options) -> torch.device | None:
    """Return the device on which this process computes, or None if that is each model's own."""
    if options.device is None:
        return None
    if options.backend == "ray" and not torch.cuda.is_available():
        return torch.device("cpu")  # the cluster may have GPUs where this process has none
    return get_compute_device(torch.empty(0, device=options.device).device)


def _copy_to_device(model: nn.Module, options: Options) -> nn.Module:
    device = get_requested_device(options) or get_compute_device(get_placement(model)[0])
    return weight_sharing_copy(model, forward_only=True).to(device)


def _load_first_candidate(models: Mapping[Any, Any]) -> nn.Module | None:
    for key in models:
        with contextlib.suppress(CandidateError), wrap_candidate_errors():  # the race reports it
            if isinstance(model := models[key], nn.Module):
                return model
    return None


def _prepare_embeddings(
    parts: list[Rows], model: nn.Module | None, options: Options
) -> PreparedRows | None:
    """Return the rows for task="embedding", or None if that is neither given nor inferred."""
    y = parts[0].buckets[0].y
    has_vectors = y.is_floating_point() and y.ndim > 1 and y.numel() > 0
    uses_teacher = options.teacher is not None or (options.dense is not None and not has_vectors)
    may_infer = options.task is None and options.head is None and uses_teacher
    if model is None or not (options.task == "embedding" or may_infer):
        return None
    copy = _copy_to_device(model, options)
    probe = move_inputs(parts[0].get_probe(), *get_placement(copy))
    try:
        returned = call_candidate(copy, clone_inputs(probe))
    except CandidateError as error:
        if may_infer:  # the inspection of the pool gives the more precise error
            return None
        raise ValueError(f"the model fails on these rows: {error}") from error
    is_headless = is_headless_output(returned)
    if may_infer and not is_headless:
        return None
    if labels.has_vocabulary_head(model):
        raise ValueError(
            f"task='embedding' needs a model without a head, not a {type(model).__name__}; "
            "pass its base_model"
        )
    pooling = load_pooling(model, find_companions(model)) if is_headless else Pooling()
    width = compute_embeddings(pooling, returned, probe).shape[1]
    if uses_teacher:
        parts = [_remove_labels(rows) for rows in parts]
    return PreparedRows(parts, "embedding", f"it returns embeddings of width {width}", pooling)


def _remove_labels(rows: Rows) -> Rows:
    return Rows([replace(bucket, y=torch.empty(len(bucket.rows), 0)) for bucket in rows.buckets])


def _prepare_next_tokens(
    parts: list[Rows], model: nn.Module | None, options: Options
) -> PreparedRows | None:
    """Return rows labelled with next tokens, or None if the model predicts something else."""
    is_declared = options.task == "causal_lm" or (
        options.task is None and decoders.is_language_model(model)
    )
    if decoders.is_encoder_decoder(model):
        if not is_declared:
            return None
        parts = [_label_decoder_rows(rows, options) for rows in parts]
    elif is_declared or labels.are_labels_input_tokens(parts[0]):
        parts = [labels.label_next_tokens(rows) for rows in parts]
    else:
        return None
    return PreparedRows(parts, options.task or "causal_lm", "the model predicts the next token")


def _label_decoder_rows(rows: Rows, options: Options) -> Rows:
    """Return an encoder-decoder's rows with labels: the caller's, or else derived or generated."""
    if labels.has_token_labels(rows):
        return rows
    if decoders.has_decoder_inputs(rows):
        return decoders.label_decoder_tokens(rows)
    reference = options.teacher or options.dense
    if reference is None:
        raise ValueError("an encoder-decoder needs labels, decoder_input_ids, dense or teacher")
    model = _copy_to_device(reference, options)
    try:
        with wrap_candidate_errors():
            return decoders.generate_labels(model, rows)
    except CandidateError as error:
        raise ValueError(f"data has no labels, and generate() fails on it: {error}") from error
