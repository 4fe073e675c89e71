"""The rows, penalty and radius of Theorems 1 and 2 of the L1Sel paper.

These are guarantees, for `method="paper"` on this schedule, provided the assumptions hold.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from l1sel.theory.checks import (
    require_at_least,
    require_count,
    require_positive,
    require_probability,
)


class Constants(NamedTuple):
    """As the theorems name them."""

    A: float
    B: float
    C: float
    c: float


@dataclass(frozen=True, kw_only=True)
class Regression:
    """The assumptions of Theorem 1, which must hold for every candidate."""

    feature_bound: float  # φ, on each |feature|
    head_bound: float  # R, on the best head's L2 norm
    target_bound: float  # on |y|
    noise_variance: float  # σ², the residuals' sub-Gaussian constant
    width: int  # d
    support_ratio: float  # s/ψ²: the best head's nonzeros over its compatibility constant

    def __post_init__(self) -> None:
        require_positive(**vars(self))
        require_count(1, width=self.width)

    def constants(self, log_events: float) -> Constants:
        """Return the theorem's constants, where `log_events` is log(4MH/δ)."""
        largest_error = self.target_bound + self.feature_bound * self.head_bound
        return Constants(
            64 * self.feature_bound**2 * self.noise_variance * (log_events + math.log(self.width)),
            largest_error**4 * log_events / 2,
            40 * self.support_ratio,
            5,
        )


@dataclass(frozen=True, kw_only=True)
class Classification:
    """The assumptions of Theorem 2, which must hold for every candidate."""

    feature_bound: float  # φ, on each |feature|
    head_bound: float  # R, on the best head's L1 norm
    classes: int  # K
    flatness: float  # κ0: the softmax's Jacobian has no eigenvalue below 2/κ0
    support_ratio: float  # s/ψ²: the best head's nonzeros over its compatibility constant

    def __post_init__(self) -> None:
        require_positive(**vars(self))
        require_count(2, classes=self.classes)

    def constants(self, log_events: float) -> Constants:
        """Return the theorem's constants, where `log_events` is log(4MH/δ)."""
        largest_loss = 2 * self.feature_bound * self.head_bound + math.log(self.classes)
        return Constants(
            32 * self.feature_bound**2 * log_events,
            largest_loss**2 * log_events / 2,  # the paper omits this log; Hoeffding needs it
            16 * self.flatness * (self.classes - 1) * self.support_ratio,
            4,
        )


@dataclass(frozen=True)
class Plan:
    """What the theorems promise for a pool of `candidates`, with probability 1 - `delta`."""

    assumptions: Regression | Classification
    candidates: int
    epochs: int = 1
    delta: float = 0.05

    def __post_init__(self) -> None:
        if not isinstance(self.assumptions, Regression | Classification):
            actual = type(self.assumptions).__name__
            raise TypeError(f"assumptions must be Regression or Classification, not {actual}")
        require_count(1, candidates=self.candidates, epochs=self.epochs)
        require_probability(delta=self.delta)

    @property
    def constants(self) -> Constants:
        return self.assumptions.constants(math.log(4 * self.candidates * self.epochs / self.delta))

    def rows(self, epsilon: float) -> int:
        """Return the rows needed for the winner's loss to be within `epsilon` of the best."""
        require_positive(epsilon=epsilon)
        linear, square = self._compute_row_terms()
        return math.ceil((linear + square / epsilon) / epsilon)

    def epsilon(self, rows: int) -> float:
        """Return the excess loss that `rows` rows guarantee: the inverse of `Plan.rows`."""
        require_at_least(1, rows=rows)
        linear, square = self._compute_row_terms()
        return (linear + math.sqrt(linear**2 + 4 * rows * square)) / (2 * rows)

    def penalty(self, rows: int) -> float:
        """Return λ at an epoch of `rows` rows."""
        require_at_least(1, rows=rows)
        return self.options["penalty"] / math.sqrt(rows)

    def radius(self, rows: int) -> float:
        """Return the half-width of each candidate's interval at an epoch of `rows` rows."""
        require_at_least(1, rows=rows)
        slow, fast = self.options["radius"]
        return slow / math.sqrt(rows) + fast / rows

    @property
    def options(self) -> dict[str, Any]:
        """Keyword arguments that make `select` or `select_features` follow this plan."""
        A, B, C, c = self.constants
        return {
            "method": "paper",
            "task": "regression" if isinstance(self.assumptions, Regression) else "classification",
            "epochs": self.epochs,
            "penalty": math.sqrt(A),
            "radius": (math.sqrt(B), A * C / c),
        }

    def _compute_row_terms(self) -> tuple[float, float]:
        """Return (a, b) such that a/ε + b/ε² rows are needed."""
        A, B, C, _ = self.constants
        D = self.assumptions.head_bound**2
        return 2 * A * C, 2 * (2 * A * D + 2 * B + 4 * math.sqrt(A * B * D))
