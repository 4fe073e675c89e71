"""The dataclasses of a result. The text, plot and file writers depend on them, not conversely."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.refit.problem import HeadProblem
from l1sel.selection.race import Epoch as Epoch


@dataclass(frozen=True)
class Metrics:
    """The metrics of one model on the holdout rows. Accuracies are fractions, or None."""

    loss: float
    accuracy: float | None
    nonzero: int
    head_nonzero: int
    loss_error: float  # standard errors, which count groups and rows, and not tokens
    accuracy_error: float | None
    loss_interval: list[float]  # 95 %
    accuracy_interval: list[float] | None = None
    balanced_accuracy: float | None = None
    recall: list[float | None] | None = None  # of each class; None for one without rows
    precision: list[float | None] | None = None
    macs: int | None = None  # per row
    bytes: int | None = None
    ms: float | None = None  # per row; None unless the run measured latency
    agreement: float | None = None  # the fraction of predictions that equal the teacher's
    cosine: float | None = None  # the mean over rows, between the embedding and its target
    neighbor_overlap: float | None = None  # of each row's ten nearest neighbors among these rows
    rank_correlation: float | None = None  # Spearman's, between a single score and the teacher's
    perplexity: float | None = None  # of next tokens


@dataclass(repr=False, eq=False)
class CandidateResult:
    """A candidate after its refit: the winner, or a point of the Pareto front."""

    winner: Hashable
    model: nn.Module | None
    before: Metrics | None
    after: Metrics
    notes: list[str]
    stored_dtypes: dict[str, torch.dtype]  # of its checkpoint, where they are not the model's
    head: str | None = None  # None, like `weight` and `bias`, if scored without a refit
    weight: Tensor | None = None
    bias: Tensor | None = None
    penalty: float | None = None  # None, like `pull`, if the original head was kept
    pull: float | None = None
    scale: float = 1.0  # the factor on the original head, whether kept or used as the prior
    converged: bool = True
    repaired: bool = False  # whether layers before the head were refitted
    problem: HeadProblem | None = None

    def __repr__(self) -> str:
        return f"<{self.winner!r}: {self.after.nonzero:,} nonzero, loss {self.after.loss:.4g}>"


@dataclass(frozen=True)
class CandidateRecord:
    """A candidate's status in the race. Losses are comparable only at equal `rows`."""

    status: Literal["winner", "finalist", "eliminated", "over_budget", "failed"]
    rows: int
    loss: float | None
    nonzero: int | None  # weights, before any refit
    reason: str | None = None  # why it failed, or never ran
    as_is: str | None = None  # why it was scored without a refit
    macs: int | None = None
    bytes: int | None = None
    ms: float | None = None


@dataclass
class Provenance:
    """The inputs of a run, recorded to repeat it and to avoid overwriting them."""

    checkpoints: dict[Hashable, list[Path]] = field(default_factory=dict)
    data: list[Path] = field(default_factory=list)
    command: dict[str, Any] | None = None

    @property
    def files(self) -> list[Path]:
        return [*(path for paths in self.checkpoints.values() for path in paths), *self.data]


@dataclass(repr=False, eq=False, kw_only=True)
class RunResult(CandidateResult):
    """The winner, with the history of the race and the records of all candidates."""

    candidates: dict[Hashable, CandidateRecord]
    history: list[Epoch]
    front: list[CandidateResult]  # the cheapest first; empty unless requested
    dense: Metrics | None
    task: str
    teacher: bool  # whether the targets were a teacher's outputs
    options: dict[str, Any]
    rows: int
    held_out: int
    candidate_rows: int
    seconds: float
    example: Inputs  # a few rows of the data, on which to export the model
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def ties(self) -> list[Hashable]:
        """The finalists that are statistically indistinguishable from the winner, best first."""
        tied = self.history[-1].survivors
        return [key for key in self.ranking[1:] if key in tied and self.winner in tied]

    @property
    def ranking(self) -> list[Hashable]:
        """All candidates: the winner, then by rows evaluated and by loss, then the failed."""

        def get_sort_key(key: Hashable) -> tuple[bool, bool, int, float]:
            record = self.candidates[key]
            return key != self.winner, record.loss is None, -record.rows, record.loss or 0.0

        return sorted(self.candidates, key=get_sort_key)
