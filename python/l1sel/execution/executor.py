"""The protocol of executors, and the one that runs one candidate at a time."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from l1sel.data.sample import Block


class Executor(Protocol):
    """Runs, in batches, the candidates that have the same instance as their `executor`."""

    def get_capacity(self, block: Block) -> int:
        """Return the largest number of candidates that should run `block` in one call."""

    def compute_features(self, candidates: Sequence[Any], block: Block) -> Tensor:
        """Return (candidates, observations, width) features.

        Raises CandidateError if any of `candidates` fails.
        """


class EagerExecutor:
    """Runs each candidate's own forward pass."""

    def get_capacity(self, block: Block) -> int:
        return 1

    def compute_features(self, candidates: Sequence[Any], block: Block) -> Tensor:
        (candidate,) = candidates
        return candidate.compute_features(block)[None]


EAGER_EXECUTOR = EagerExecutor()
