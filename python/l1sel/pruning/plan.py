"""Which networks `make_pool` makes, under which names, and the pruners' settings.

This module imports no torch, so that the command line can build its options from it quickly.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, TypedDict

from l1sel.goal import PATTERN, parse_pattern
from l1sel.options import (
    ANY,
    COUNT,
    FLAG,
    INTEGER,
    NONNEGATIVE,
    TEXT,
    Constraint,
    Kind,
    Options,
    accept_choices,
    check_values,
    option,
)

if TYPE_CHECKING:
    import torch

DEFAULT_METHODS = ("random", "magnitude", "mfac", "chita")
METHODS = (*DEFAULT_METHODS, "layerwise", "narrow")
METHODS_REQUIRING_LABELS = ("mfac", "chita")
METHODS_REQUIRING_DATA = (*METHODS_REQUIRING_LABELS, "layerwise", "narrow")
MAX_POOL_SIZE = 100_000  # a mistyped `draws` fails at once, before its keys are listed
DEFAULT_MAX_ROWS = (
    4096  # above the 2,000 that the joint fit needs of a subsample; time is linear in it
)


_POSITIVE = Constraint(lambda x: NONNEGATIVE.allows(x) and x > 0, "a finite number above 0", float)
_NON_NEGATIVE_INTEGER = Constraint(
    lambda x: INTEGER.allows(x) and x >= 0, "a whole number, 0 or more", int
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    pattern: str | None = option(
        None, PATTERN, "N:M, such as '2:4': 'layerwise' keeps N weights of every M in a row."
    )
    exclude: str | Iterable[str] = option(
        (), ANY, "Names of modules to leave as they are, and out of the count."
    )
    draws: int = option(1, COUNT, "The number of random networks at each sparsity.")
    max_rows: int = option(
        DEFAULT_MAX_ROWS,
        COUNT,
        "The maximum rows that 'layerwise' and 'narrow' use, drawn at random.",
    )
    memory_mb: float | None = option(
        None,
        NONNEGATIVE,
        "The memory for their activations; the rest go to a temporary file. By default a quarter "
        "of the device's.",
    )
    task: Kind | None = option(
        None,
        accept_choices("classification", "multilabel", "regression"),
        "What the labels mean, for 'mfac' and 'chita'. By default it is inferred.",
    )
    head: str | None = option(None, TEXT, "The last layer's module name. By default it is found.")
    device: torch.device | str | None = option(
        None, TEXT, "The device to compute on. By default the model's."
    )
    seed: int = option(0, INTEGER, "Fixes the random draws, and which rows are used.")
    progress: bool | None = option(
        None, FLAG, "Show a bar. By default on a terminal or in a notebook."
    )
    mfac_gradients: int = option(64, COUNT, "The number of gradients at each step.")
    mfac_batch: int = option(32, COUNT, "The rows in each gradient.")
    mfac_block: int = option(128, COUNT, "The weights in a block of the Fisher matrix.")
    mfac_damping: float = option(1e-5, _POSITIVE, "Added to the Fisher matrix's diagonal.")
    mfac_steps: int = option(16, COUNT, "Step t of T reaches the sparsity 1 - (1 - s)^(t/T).")
    chita_gradients: int = option(500, COUNT, "The number of gradients.")
    chita_batch: int = option(16, COUNT, "The rows in each gradient.")
    chita_block: int = option(
        500,
        _NON_NEGATIVE_INTEGER,
        "The minimum number of weights in a block. 0 solves the whole network at once.",
    )
    chita_ridge: float = option(1e-4, _POSITIVE, "The pull towards the dense weights.")
    chita_first_order: bool = option(
        False, FLAG, "Keep the loss's linear term, for a model that is not at a minimum."
    )
    chita_iterations: int = option(
        100, COUNT, "The maximum thresholding steps, with chita_block=0."
    )

    def __post_init__(self) -> None:
        check_values(self)
        Options(device=self.device)


class SettingTypes(TypedDict, total=False):
    """`Settings` as keyword arguments, for editors and type checkers. A test keeps them equal."""

    pattern: str | None
    exclude: str | Iterable[str]
    draws: int
    max_rows: int
    memory_mb: float | None
    task: Kind | None
    head: str | None
    device: torch.device | str | None
    seed: int
    progress: bool | None
    mfac_gradients: int
    mfac_batch: int
    mfac_block: int
    mfac_damping: float
    mfac_steps: int
    chita_gradients: int
    chita_batch: int
    chita_block: int
    chita_ridge: float
    chita_first_order: bool
    chita_iterations: int


class PruningPlan:
    """The validated arguments of `make_pool`. Its length is the number of networks."""

    def __init__(self, sparsities: Any, methods: Any, **options: Any) -> None:
        self.settings = Settings(**options)
        self.methods = list(dict.fromkeys(to_list(methods)))
        if not self.methods or not set(self.methods) <= set(METHODS):
            raise ValueError(f"methods must be one or more of {METHODS}, not {methods!r}")
        fractions = [] if sparsities is None else to_list(sparsities)
        self.pattern = parse_pattern(self.settings.pattern)
        if self.pattern:
            fractions = self._get_pattern_sparsities(
                fractions, 1 - self.pattern[0] / self.pattern[1]
            )
        if not fractions or not all(isinstance(s, Real) and 0 <= float(s) < 1 for s in fractions):
            raise ValueError(f"sparsities must be fractions in [0, 1), not {sparsities!r}")
        # Rounding drops the noise of a float32 or of a sum such as 0.1 + 0.2.
        self.sparsities = list(dict.fromkeys(round(float(fraction), 7) for fraction in fractions))
        if len(self) > MAX_POOL_SIZE:
            raise ValueError(
                f"a pool of {len(self):,} networks is more than the {MAX_POOL_SIZE:,} that can be "
                "made at once; ask for fewer draws or sparsities"
            )

    def _get_pattern_sparsities(self, fractions: list[Any], fraction: float) -> list[float]:
        pattern = f"pattern={self.settings.pattern!r}"
        if self.methods != ["layerwise"]:
            raise ValueError(f"{pattern} needs the method 'layerwise' alone, not {self.methods}")
        if not all(isinstance(s, Real) and abs(float(s) - fraction) < 0.01 for s in fractions):
            raise ValueError(
                f"{pattern} is a sparsity of {fraction:.3g}; omit sparsities={fractions}"
            )
        return [fraction]

    def __len__(self) -> int:
        return len(self.sparsities) * sum(map(self.count_draws, self.methods))

    def count_draws(self, method: str) -> int:
        return int(self.settings.draws) if method == "random" else 1

    def list_keys(self, method: str) -> list[str]:
        """Return the keys by sparsity, then by draw. A dot would be read as a file's suffix."""
        if self.pattern:
            return [f"{method}-{self.pattern[0]}of{self.pattern[1]}"]
        draws = self.count_draws(method)
        suffixes = [f"-{n:0{len(str(draws - 1))}}" for n in range(draws)] if draws > 1 else [""]
        percents = [f"{100 * s:.5f}".rstrip("0").rstrip(".") for s in self.sparsities]
        return [
            f"{method}-{text.replace('.', 'p')}{suffix}" for text in percents for suffix in suffixes
        ]


def to_list(values: Any) -> list[Any]:
    """Return `values` as a list of Python scalars. A single value gives a list of one."""
    values = values.tolist() if hasattr(values, "tolist") else values
    is_collection = isinstance(values, Iterable) and not isinstance(values, str)
    items = values if is_collection else [values]
    return [item.item() if hasattr(item, "item") else item for item in items]
