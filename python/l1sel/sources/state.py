"""A candidate that is only tensors, and gets a module of its own when one is asked for."""

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from l1sel.data.sample import Block
from l1sel.data.targets import OutputSpec
from l1sel.execution.batched import BatchedExecutor
from l1sel.sources.base import CandidateMetadata, HeadTensors, RebuiltModel
from l1sel.sources.network import NetworkCandidate


def get_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `model`, each under one name."""
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


class Architecture:
    """Shared by the candidates that differ from `example` only in the tensors in `names`."""

    def __init__(
        self, example: NetworkCandidate, names: Container[str], budget_bytes: float
    ) -> None:
        self.example = example
        self.tensors = {name: x for name, x in get_tensors(example.model).items() if name in names}
        self.executor = BatchedExecutor(example, list(self.tensors))
        # The number of candidates that may wait in memory for one call of `compute_metadata`.
        self.max_batch_size = min(example.batch_bytes, budget_bytes) // example.nbytes

    @cached_property
    def metadata(self) -> CandidateMetadata:
        return self.example.metadata

    @cached_property
    def head_indices(self) -> list[int]:
        """The indices of the head's weight and of any bias among the tensors; empty if no head."""
        names = [f"{self.metadata.head_name}.{name}".lstrip(".") for name in ("weight", "bias")]
        names = names[: 1 + self.metadata.has_bias] if self.metadata.width else []
        return [self.executor.tensor_names.index(name) for name in names]

    @cached_property
    def zero_bias(self) -> Tensor:
        assert self.example.head is not None
        return self.example.head.weight.new_zeros(len(self.example.head.weight))

    def compute_metadata(self, candidates: Sequence["StateCandidate"]) -> list[CandidateMetadata]:
        """Return the metadata of `candidates`, whose weights are counted together."""
        columns = zip(self.tensors.values(), *(each.tensors for each in candidates), strict=True)
        counts = {
            index: torch.stack(column).flatten(1).count_nonzero(1)
            for index, (tensor, *column) in enumerate(columns)
            if isinstance(tensor, nn.Parameter) and tensor.ndim > 1
        }
        totals = torch.stack(list(counts.values())).sum(0)
        in_head = counts[self.head_indices[0]] if self.head_indices else torch.zeros_like(totals)
        return [
            self.metadata._replace(
                outputs=self._get_outputs(each), nonzero=total, head_nonzero=head
            )
            for each, total, head in zip(candidates, totals.tolist(), in_head.tolist(), strict=True)
        ]

    def _get_outputs(self, candidate: "StateCandidate") -> OutputSpec | None:
        runner = self.executor.runner
        if not runner.may_output_probabilities:
            return self.metadata.outputs
        tensors = [tensor.clone() for tensor in candidate.tensors]
        return self.executor.call_with_tensors(tensors, lambda: runner.outputs)


class StateCandidate:
    def __init__(
        self,
        architecture: Architecture,
        state: Mapping[str, Tensor],
        build: Callable[[], NetworkCandidate],
    ) -> None:
        self.architecture, self.executor, self._build = architecture, architecture.executor, build
        self.tensors = [state[name].to(like) for name, like in architecture.tensors.items()]

    @cached_property
    def network(self) -> NetworkCandidate:
        return self._build()

    @property
    def metadata(self) -> CandidateMetadata:
        return self.architecture.compute_metadata([self])[0]

    @cached_property
    def original_head(self) -> tuple[Tensor, Tensor] | None:
        indices = self.architecture.head_indices
        if not indices:
            return None
        weight, *bias = (self.tensors[index] for index in indices)
        return weight.detach().flatten(1), bias[0] if bias else self.architecture.zero_bias

    @property
    def output_builder(self) -> Callable[[Tensor], Any]:
        return self.architecture.example.output_builder

    def compute_features(self, block: Block) -> Tensor:
        return self.executor.compute_features([self], block)[0]

    def get_storage_dtypes(self, name: str) -> tuple[torch.dtype, torch.dtype]:
        return self.network.get_storage_dtypes(name)

    def rebuild_model(self, head: HeadTensors | None, prune_unused: bool) -> RebuiltModel:
        return self.network.rebuild_model(head, prune_unused)
