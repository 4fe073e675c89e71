"""Reads the caller's data, and infers the task from its targets and the candidates' outputs."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from l1sel.data.rows import TOKEN_VALUES, Bucket, Rows
from l1sel.data.targets import OutputSpec, Task, infer_task_from_heads, infer_task_from_targets
from l1sel.models.adapters.huggingface.labels import get_declared_task, is_reranker
from l1sel.models.cloning import unwrap_model
from l1sel.models.inspection import RunContext
from l1sel.models.teacher import Teacher
from l1sel.options import Options
from l1sel.pipeline.labelling import PreparedRows, get_requested_device, prepare_rows
from l1sel.pipeline.pool import Pool, PoolLoader
from l1sel.sources.base import FailureLog, as_keyed_pool
from l1sel.sources.features import FeatureSource, PrecomputedFeatures
from l1sel.utils.arrays import as_tensor

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")


@dataclass
class Dataset:
    parts: list[Rows]  # the caller's data, and then any separate hold-out
    task: Task
    device: torch.device
    # For each part, every candidate's ready features. They stand in for the inputs.
    feature_tables: Sequence[Sequence[Tensor]]
    may_reweight: bool  # whether default fits even out skewed classes; not for ready features


@dataclass
class ModelDataset(Dataset):
    context: RunContext  # what models are inspected on


def load_dataset(
    models: Mapping[Any, Any], data: Any, options: Options, loader: PoolLoader, local: bool = False
) -> tuple[ModelDataset, Pool, Options]:
    """Return `data` with its task, the inspected pool of `models`, and the options in effect."""
    prepared = prepare_rows(models, data, options)
    context = create_context(prepared, options)
    pool = loader.load_models(models, context, local)
    dataset = _infer_dataset(prepared, pool, context, options)
    if dataset.task.kind == "custom" and any(each.width for each in pool.metadata.values()):
        logger.info("only the caller's loss can read the targets, so no head is refitted")
        options = replace(options, refit=False)
        context = replace(context, as_is="refit=False", layouts={})
        pool = loader.load_models(models, context, local)
        dataset = _infer_dataset(prepared, pool, context, options)
    return dataset, pool, options


def load_feature_dataset(
    features: Any, y: Any, options: Options, loader: PoolLoader
) -> tuple[Dataset, Pool]:
    """Return the targets `y` with their task, and the pool of ready `features`."""
    candidates, rows = _read_features(features, y)
    task = infer_task_from_targets(rows.buckets[0].y, options.task)
    task = replace(task, loss=options.loss, ignore_index=options.ignore_index)
    device = get_requested_device(options) or next(iter(candidates.values())).table.device
    parts, tables, holdout_source = [rows], [[each.table for each in candidates.values()]], None
    if options.has_separate_holdout:
        holdout, holdout_rows = _read_features(*options.holdout)
        for key, candidate in candidates.items():
            width = candidate.metadata.width
            if key not in holdout or holdout[key].metadata.width != width:
                raise ValueError(f"holdout has no features of width {width} for {key!r}")
        parts.append(holdout_rows)
        tables.append([holdout[key].table for key in candidates])
        holdout_source = FeatureSource(holdout)
    pool = loader.load(FeatureSource(candidates), list(candidates))
    dataset = Dataset(parts, task, device, tables, may_reweight=False)
    return dataset, replace(pool, holdout_source=holdout_source)


def infer_task(
    rows: Rows, outputs: Mapping[Any, OutputSpec], options: Options, failures: FailureLog
) -> Task:
    """Return the task that suits most of `outputs`, and add the other candidates to `failures`."""
    task = infer_task_from_heads(
        rows, list(outputs.values()), options.task, options.ignore_index, options.loss
    )
    if task.kind != "custom":
        for key, each in outputs.items():
            if reason := _find_mismatch(each, task):
                failures[key] = reason
    return task


def _find_mismatch(outputs: OutputSpec, task: Task) -> str | None:
    if (outputs.size, outputs.per_token) != (task.outputs, task.per_token):
        unit = " a token" if outputs.per_token else ""
        return f"the model has {outputs.size} outputs{unit}, unlike the rest or the targets"
    if outputs.probabilities and not task.classifies:
        return "a softmax or sigmoid follows the head, and the task is regression"
    if outputs.probabilities and outputs.size > 1 and outputs.independent == task.predicts_class:
        link = "sigmoid" if outputs.independent else "softmax"
        return f"a {link} follows the head, which does not suit {task.kind}"
    return None


def create_context(prepared: PreparedRows, options: Options) -> RunContext:
    """Return the context in which models are inspected on the rows of `prepared`."""
    probe, y = prepared.parts[0].get_labelled_probe()
    if options.teacher is not None and prepared.kind != "causal_lm":
        y = y.new_empty((len(y), 0), dtype=torch.float32)
    return RunContext(
        probe,
        options.head,
        get_requested_device(options),
        probe_y=y,
        as_is=prepared.as_is or (None if options.refit else "refit=False"),
        has_custom_loss=options.loss is not None,
        pooling=prepared.pooling,
    )


def _infer_dataset(
    prepared: PreparedRows, pool: Pool, context: RunContext, options: Options
) -> ModelDataset:
    """Return the rows of `prepared` with their task, labelled by a teacher if they need one."""
    parts, kind, device = prepared.parts, prepared.kind, _find_device(pool, context)
    keys = pool.get_valid_keys()
    outputs = {key: each for key in keys if (each := pool.metadata[key].outputs)}
    has_labels = parts[0].buckets[0].y.numel() > 0
    teacher = options.teacher or (None if has_labels else options.dense)
    if kind == "causal_lm":  # a teacher's targets would be a vocabulary's logits for every token
        teacher = None
    if teacher is not None:
        labeler = Teacher(teacher, list(outputs.values()), device, prepared.pooling)
        rows, kind = labeler.label_rows(parts[0], kind)
        parts = [rows, *(labeler.label_rows(each, kind)[0] for each in parts[1:])]
    task = infer_task(parts[0], outputs, replace(options, task=kind), pool.evaluator.failures)
    if teacher is not None:
        is_inferred = task.kind == "regression" and options.task is None and options.loss is None
        model = unwrap_model(teacher)
        task = replace(
            task,
            has_teacher=True,
            may_be_logits=is_inferred and task.outputs > 1 and get_declared_task(model) is None,
            is_reranker=is_inferred and is_reranker(model),
        )
    if kind == "causal_lm":  # the logits are the largest activation, so they set a batch's size
        token_values = max(TOKEN_VALUES, task.outputs)
        parts = [Rows([replace(b, token_values=token_values) for b in p.buckets]) for p in parts]
    return ModelDataset(parts, task, device, [()] * len(parts), may_reweight=True, context=context)


def _find_device(pool: Pool, context: RunContext) -> torch.device:
    """Return the first candidate's device. A cache or a cluster may have left all unopened."""
    for key in pool.metadata:
        if context.device is None:
            with pool.evaluator.failures.capture_errors(key):
                pool.source.open(key)
    return context.device or CPU


def _read_features(features: Any, y: Any) -> tuple[dict[Hashable, PrecomputedFeatures], Rows]:
    tables, y = as_keyed_pool(features, "candidates"), as_tensor(y, "y").cpu()
    if y.ndim == 0 or len(y) == 0:
        raise ValueError("y has no rows")
    candidates = {key: PrecomputedFeatures(key, table, len(y)) for key, table in tables.items()}
    return candidates, Rows([Bucket({}, y, torch.arange(len(y)))])
