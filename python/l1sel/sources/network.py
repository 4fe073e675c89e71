"""A candidate that is an `nn.Module`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from l1sel.data.rows import move_inputs
from l1sel.execution.executor import EAGER_EXECUTOR
from l1sel.execution.runner import Runner
from l1sel.models.cloning import (
    count_nonzero,
    get_placement,
    get_weights,
    independent_copy,
    weight_sharing_copy,
)
from l1sel.models.errors import HeadError
from l1sel.models.head import build_model_output, is_close
from l1sel.models.origin import get_origin
from l1sel.pruning.unused import zero_unused_weights
from l1sel.sources.base import CandidateMetadata, HeadTensors, RebuiltModel

MODULE_BYTES = 4000  # the overhead of the Python objects for each cached submodule


class NetworkCandidate(Runner):
    executor = EAGER_EXECUTOR

    @property
    def nbytes(self) -> int:
        return self.layout.bytes + MODULE_BYTES * len(list(self.model.modules()))

    @property
    def metadata(self) -> CandidateMetadata:
        head, layout = self.head, self.layout
        metadata = CandidateMetadata(
            width=0,
            dtype=torch.float64,
            output_dtype=torch.float64,
            has_bias=False,
            outputs=self.outputs,
            nonzero=self.nonzero_count,
            weight_count=self.weight_count,
            macs=layout.macs,
            bytes=layout.bytes,
        )
        if head is None:
            return metadata._replace(as_is=layout.as_is)
        weight = head.weight
        return metadata._replace(
            width=weight.shape[1],
            dtype=min(self.dtype, head.dtype, key=lambda dtype: dtype.itemsize),
            output_dtype=head.dtype,
            has_bias=head.bias is not None,
            head_name=head.name,
            head_nonzero=int(weight.count_nonzero()),
        )

    @property
    def original_head(self) -> tuple[Tensor, Tensor] | None:
        if self.head is None:
            return None
        weight, bias = self.head.weight, self.head.bias
        return weight, weight.new_zeros(len(weight)) if bias is None else bias

    @property
    def output_builder(self) -> Callable[[Tensor], Any]:
        assert self.head is not None
        return partial(
            build_model_output, self.head.link, self.head.output_shape, self.head.output_structure
        )

    def get_storage_dtypes(self, name: str) -> tuple[torch.dtype, torch.dtype]:
        assert self.head is not None
        dtype = self.head.weight.dtype
        stored = get_origin(self.source).dtypes.get(f"{self.head.name}.{name}".lstrip("."), dtype)
        return (stored if stored.itemsize < dtype.itemsize else dtype), dtype

    def rebuild_model(self, head: HeadTensors | None, prune_unused: bool) -> RebuiltModel:
        """Return a copy on the original device. Raise HeadError if `head` changes the features."""
        model = independent_copy(self.source)
        name = None if self.head is None else self.head.name
        if head is not None:
            assert name is not None
            layer = model.get_submodule(name)
            for part, value in zip(("weight", "bias"), head, strict=True):
                if value is not None:
                    parameter = layer.get_parameter(part)
                    parameter.data.copy_(value.reshape(parameter.shape))
            trial = weight_sharing_copy(model, forward_only=True).to(self.device)
            if not is_close(
                self.run_model(trial, self.probe), self.run_model(self.model, self.probe)
            ):
                raise HeadError(f"the features change with the weights of {name!r}, or at random")
        origin, nonzero = get_origin(model), self.nonzero_count
        notes = list(origin.notes)
        if prune_unused and name is not None:
            notes += zero_unused_weights(
                model, move_inputs(self.probe, *get_placement(model)), name
            )
        if name is not None:
            nonzero = count_nonzero(get_weights(model))
        return RebuiltModel(model, nonzero, notes, origin.dtypes)
