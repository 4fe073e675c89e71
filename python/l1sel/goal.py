"""The goal of `compress`. Like the options of `select`, it is declared without torch."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Real
from typing import Any

from l1sel.options import COUNT, FLAG, NONNEGATIVE, Constraint, check_values, option

GOALS = ("macs", "speedup", "max_drop", "sparsity")
# The options of `select` that the goal settles.
SELECT_ONLY_OPTIONS = (
    "dense",
    "max_drop",
    "max_macs",
    "max_ms",
    "max_bytes",
    "max_weights",
    "front",
)

MAX_CANDIDATES = 100_000  # as for make_pool: the widths of more take minutes to draw


def parse_pattern(text: Any) -> tuple[int, int] | None:
    """Return (N, M) if `text` is a valid "N:M", or else None."""
    match = isinstance(text, str) and re.fullmatch(r"\s*(\d{1,4})\s*:\s*(\d{1,4})\s*", text)
    return (int(match[1]), int(match[2])) if match and 0 < int(match[1]) < int(match[2]) else None


PATTERN = Constraint(
    lambda value: parse_pattern(value) is not None, "N:M with 0 < N < M, such as '2:4'", str
)
_MODULE_NAMES = Constraint(
    lambda value: isinstance(value, Collection) and all(isinstance(name, str) for name in value),
    "a module's name, or a list of them",
    list[str],
)
_CANDIDATE_COUNT = Constraint(
    lambda value: COUNT.allows(value) and value <= MAX_CANDIDATES,
    f"a whole number from 1 to {MAX_CANDIDATES:,}",
    int,
)
_FRACTION = Constraint(
    lambda value: isinstance(value, Real) and 0 < float(value) < 1,
    "a fraction between 0 and 1, such as 0.5",
    float,
)
_FACTOR = Constraint(
    lambda value: NONNEGATIVE.allows(value) and value > 1, "a finite number above 1", float
)


@dataclass(frozen=True, kw_only=True)
class Goal:
    macs: float | None = option(None, _FRACTION, "The fraction of the multiply-adds to keep.")
    speedup: float | None = option(
        None, _FACTOR, "How many times as fast the network must run, measured on this device."
    )
    max_drop: float | None = option(
        None,
        NONNEGATIVE,
        "The accuracy that may be lost (0.01 is a point), or for regression the relative rise in "
        "each target's squared error. The network with the fewest multiply-adds within it wins.",
    )
    sparsity: float | None = option(
        None,
        _FRACTION,
        "The fraction of the weights to set to zero. Size and speed stay as they are.",
    )
    candidates: int | None = option(
        None, _CANDIDATE_COUNT, "The most networks to race. By default fewer for a costly network."
    )
    exclude: str | Collection[str] | None = option(
        None, _MODULE_NAMES, "The name of a module to leave as it is; repeat for several."
    )
    pattern: str | None = option(
        None, PATTERN, "N:M, such as '2:4': keep N weights of every M in a row. It sets sparsity."
    )
    standard_config: bool = option(
        False,
        FLAG,
        "Keep to shapes that the model's Hugging Face config describes, so that from_pretrained "
        "needs no trust_remote_code.",
    )

    def __post_init__(self) -> None:
        check_values(self)
        given = [name for name in GOALS if getattr(self, name) is not None]
        if (pattern := parse_pattern(self.pattern)) is not None and self.sparsity is None:
            given.append("pattern")
            object.__setattr__(self, "sparsity", 1 - pattern[0] / pattern[1])
        if len(given) != 1:
            detail = f", not {' and '.join(given)}" if given else ""
            raise ValueError(f"give one goal: macs, speedup, max_drop, sparsity or pattern{detail}")

    @property
    def excluded_modules(self) -> list[str]:
        return [self.exclude] if isinstance(self.exclude, str) else list(self.exclude or ())
