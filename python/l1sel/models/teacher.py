"""Computes targets from a teacher model's outputs."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from l1sel.data.rows import Arity, Bucket, Rows, call_model, clone_inputs, move_inputs, split_inputs
from l1sel.data.targets import IGNORE_INDEX, Kind, OutputSpec, sort_by_frequency
from l1sel.models.adapters.huggingface.labels import get_declared_task
from l1sel.models.adapters.huggingface.masks import MASK_KEY
from l1sel.models.adapters.huggingface.pooling import Pooling
from l1sel.models.cloning import unwrap_model, weight_sharing_copy
from l1sel.models.head import HeadError, find_head, get_float_outputs
from l1sel.models.output import compute_embeddings
from l1sel.utils.arrays import are_probabilities, normalize_probabilities, require_finite
from l1sel.utils.limits import require_memory, reraise_out_of_memory
from l1sel.utils.signatures import get_parameters

logger = logging.getLogger(__name__)

# Input values per batch, on the CPU and on a GPU. They bound the memory of the activations.
TEACHER_BATCH_VALUES = 2**17, 2**21
TARGET_BYTES = 28  # per output value: the original in float32, and three copies in float64


def get_arity(model: nn.Module) -> Arity:
    parameters = get_parameters(unwrap_model(model).forward).values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    max_count = math.inf if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(positional)
    return Arity(max(1, sum(p.default is p.empty for p in positional)), max_count)


def _to_probabilities(y: Tensor, link: str) -> Tensor:
    if y.shape[2] == 1:
        positive = {"probabilities": y, "logs": y.exp(), "logits": y.sigmoid()}[link]
        return torch.cat([1 - positive, positive], 2)
    return normalize_probabilities(y) if link == "probabilities" else y.softmax(2)


class Teacher:
    """Runs a copy of any module, such as an ensemble. `heads` describes the candidates' outputs."""

    def __init__(
        self,
        model: nn.Module,
        heads: Sequence[OutputSpec],
        device: torch.device,
        pooling: Pooling | None = None,
    ) -> None:
        """With `pooling`, the targets are the teacher's pooled embeddings."""
        self.model, self.device = weight_sharing_copy(model, forward_only=True).to(device), device
        floats = (p.dtype for p in self.model.parameters() if p.is_floating_point())
        self.dtype = next(floats, torch.float32)
        self.head, self.pooling = sort_by_frequency(heads)[0], pooling

    def label_rows(self, rows: Rows, kind: Kind | None) -> tuple[Rows, Kind]:
        """Return `rows` with the teacher's targets, and `kind`, which is inferred if None."""
        if not self.head.size:
            raise ValueError("the candidates return no single tensor to compare with the teacher's")
        outputs: list[Tensor] = []
        value_count = 0
        for bucket in rows.buckets:
            outputs.append(self._compute_outputs(bucket, value_count))
            value_count += outputs[-1].numel()
        link = self._infer_link(torch.cat([part.flatten(0, 1) for part in outputs]))
        if kind is None:
            kind = self._infer_kind(rows, outputs[0], link)
            logger.info("inferred the task %r from the teacher's outputs", kind)
        buckets = []
        for bucket, y in zip(rows.buckets, outputs, strict=True):
            y = y.double()
            if kind == "classification":
                y = _to_probabilities(y, link)
            elif kind == "multilabel" and not ((y >= 0) & (y <= 1)).all():
                y = y.sigmoid()
            y = (
                y.masked_fill(self._find_padding(bucket, y), IGNORE_INDEX)
                if self.head.per_token
                else y[:, 0]
            )
            buckets.append(replace(bucket, y=y))
        return Rows(buckets), kind

    def _infer_kind(self, rows: Rows, outputs: Tensor, link: str) -> Kind:
        """Return the task. Ambiguous outputs give "regression", which also suits logits."""
        if self.head.independent:
            return "multilabel"
        declared = get_declared_task(self.model)
        if declared is not None and self.head.size > 1:
            return declared
        labels = rows.buckets[0].y
        labelled = labels.numel() == outputs.shape[:2].numel()
        if self.head.size > 1:
            labelled = labelled and not labels.is_floating_point()
        else:
            labelled = labelled and labels[labels != IGNORE_INDEX].unique().tolist() == [0, 1]
        is_bounded = link != "logits" and (not self.head.fraction_like or self._ends_in_link(rows))
        return (
            "classification" if self.head.probabilities or labelled or is_bounded else "regression"
        )

    def _ends_in_link(self, rows: Rows) -> bool:
        try:
            probe = move_inputs(rows.get_probe(), self.device, self.dtype)
            return find_head(self.model, probe).outputs.probabilities
        except HeadError:
            return False

    def _compute_outputs(self, bucket: Bucket, previous_count: int) -> Tensor:
        """Return (rows, tokens, outputs). Earlier buckets gave `previous_count` values."""
        max_values = TEACHER_BATCH_VALUES[self.device.type != "cpu"]
        count = min(len(bucket.rows), math.ceil(len(bucket.rows) * bucket.row_values / max_values))
        parts = []
        for part in split_inputs(bucket.inputs, count):
            try:
                inputs = move_inputs(clone_inputs(part), self.device, self.dtype)
                returned = call_model(self.model, inputs)
                if self.pooling is not None:
                    returned = compute_embeddings(self.pooling, returned, part)
            except Exception as error:  # the user's code
                reraise_out_of_memory(error)
                raise ValueError(f"the teacher fails on these rows: {error!r}") from error
            row_count = len(next(iter(part.values())))
            predictions = list(get_float_outputs(returned).values())
            parts.append(self._select_prediction(predictions, row_count).cpu())
            if len(parts) == 1:
                require_memory(
                    TARGET_BYTES * (previous_count + len(bucket.rows) * parts[0][0].numel()),
                    parts[0].device,
                    "keeping the teacher's outputs",
                    "give labels in place of a teacher, or use fewer rows",
                )
        outputs = torch.cat(parts)
        require_finite(outputs, "the teacher's output")
        return outputs

    def _select_prediction(self, outputs: list[Tensor], row_count: int) -> Tensor:
        size, matches = self.head.size, []
        for output in outputs:
            has_positions = self.head.per_token and output.ndim > 2
            if has_positions and (self.head.channels_first or output.shape[-1] != size):
                output = output.movedim(1, -1)
            per_token = self.head.per_token and output.ndim > 1 + (size > 1)
            per_token = per_token and size in (1, output.shape[-1])
            per_row = output.numel() == row_count * size and not self.head.per_token
            if per_row or (per_token and output.numel() % row_count == 0):
                matches.append(output.reshape(row_count, -1, size))
        if len(matches) != 1:
            shapes = [tuple(output.shape) for output in outputs]
            raise ValueError(
                f"the teacher must give one tensor with the candidates' {size} outputs; for "
                f"{row_count} rows it gives {shapes}"
            )
        return matches[0]

    def _infer_link(self, outputs: Tensor) -> str:
        """Return "probabilities", "logs" or "logits", assuming that the teacher is a classifier."""
        if self.head.size == 1:
            if bool(((outputs >= 0) & (outputs <= 1)).all()):
                return "probabilities"
            return "logs" if self.head.probabilities and bool((outputs <= 0).all()) else "logits"
        if are_probabilities(outputs):
            return "probabilities"
        return "logs" if are_probabilities(outputs.exp()) else "logits"

    @staticmethod
    def _find_padding(bucket: Bucket, y: Tensor) -> Tensor:
        padding = torch.zeros(y.shape[:2], dtype=torch.bool)
        for tensor, value in ((bucket.y, IGNORE_INDEX), (bucket.inputs.get(MASK_KEY), 0)):
            if tensor is not None and tensor.numel() == padding.numel():
                padding |= tensor.cpu().reshape(padding.shape) == value
        return padding[..., None]
