"""Divides a budget of multiply-adds among the groups of units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]


class WidthConfig(NamedTuple):
    """The widths and the blocks of one narrowed network."""

    widths: tuple[int, ...]  # the units that each group keeps
    dropped_blocks: tuple[str, ...] = ()  # the names of the removed blocks


def list_aligned_widths(unit_count: int, are_heads: bool) -> NDArray[np.int64]:
    """Return a group's widths. Kernels tile by 4 to 32 channels; a wide layer can step by more."""
    step = 1 if are_heads else min(32, 2 ** int(math.log2(unit_count) / 2))
    return np.array([*range(step, unit_count, step), unit_count])


@dataclass
class MacCostModel:
    """Predicts each step's MACs as its dense MACs times the fractions that its groups keep."""

    macs: FloatArray  # (steps,), for a row
    powers: NDArray[np.int64]  # (steps, groups): the exponent of each group's fraction
    blocks: dict[str, NDArray[np.bool_]]  # the steps of each block that can be dropped
    width_choices: list[NDArray[np.int64]]  # each group's widths, rising to all of its units
    # The indices of groups that keep one fraction. Their `width_choices` correspond.
    ties: list[list[int]] = field(default_factory=list)

    def predict_step_fractions(self, config: WidthConfig) -> FloatArray:
        fractions = np.array(config.widths) / [choice[-1] for choice in self.width_choices]
        macs = self.macs * (fractions**self.powers).prod(1)
        for block in config.dropped_blocks:
            macs[self.blocks[block]] = 0
        return macs / self.macs.sum()

    def predict_fraction(self, config: WidthConfig) -> float:
        """Return the predicted fraction of the dense network's MACs."""
        return float(self.predict_step_fractions(config).sum())

    @property
    def narrowest(self) -> WidthConfig:
        return WidthConfig(tuple(int(choice[0]) for choice in self.width_choices))

    def find_minimal_blocks(self, config: WidthConfig) -> tuple[str, ...]:
        """Return the blocks that have internal groups, all at their narrowest in `config`."""
        is_narrowest = np.equal(config.widths, self.narrowest.widths)
        return tuple(
            block
            for block, inside in self.blocks.items()
            if (is_internal := ~self.powers[~inside].any(0)).any()
            and is_narrowest[is_internal].all()
        )

    def allocate_widths(
        self, losses: Sequence[FloatArray], fraction: float, dropped: tuple[str, ...] = ()
    ) -> WidthConfig:
        """Return widths within `fraction` of the MACs that greedily minimise the sum of `losses`.

        `losses` is indexed like `width_choices`. If `fraction` is too low, return the narrowest.
        """
        if not self.ties:
            return self._allocate_freely(losses, fraction, dropped)
        tied = {group for tie in self.ties for group in tie}
        ties = self.ties + [[group] for group in range(len(losses)) if group not in tied]
        is_present = self.find_present_groups(dropped)
        powers = np.stack([self.powers[:, tie].sum(1) for tie in ties], 1)
        choices = [self.width_choices[tie[0]] for tie in ties]
        tie_losses = [np.sum([losses[g] * is_present[g] for g in tie], 0) for tie in ties]
        merged = MacCostModel(self.macs, powers, self.blocks, choices)
        tie_widths = merged._allocate_freely(tie_losses, fraction, dropped).widths
        widths = {
            group: int(self.width_choices[group][np.searchsorted(choice, width)])
            for tie, choice, width in zip(ties, choices, tie_widths, strict=True)
            for group in tie
        }
        return WidthConfig(tuple(widths[group] for group in range(len(losses))), dropped)

    def find_present_groups(self, dropped: tuple[str, ...]) -> NDArray[np.bool_]:
        """Return, for each group, whether it has a step outside the blocks `dropped`."""
        is_present = np.ones(len(self.macs), bool)
        for block in dropped:
            is_present &= ~self.blocks[block]
        return self.powers[is_present].any(0)

    def _allocate_freely(
        self, losses: Sequence[FloatArray], fraction: float, dropped: tuple[str, ...]
    ) -> WidthConfig:
        if not losses:
            return WidthConfig((), dropped)
        counts = [len(choice) for choice in self.width_choices]
        group = np.repeat(np.arange(len(counts)), counts)
        widths, loss = np.concatenate(self.width_choices), np.concatenate(losses)
        current = np.cumsum(counts) - 1  # each group's index among all the choices

        def evaluate_moves() -> tuple[float, FloatArray, FloatArray]:
            """Return the excess over `fraction`, and the MACs and loss that each choice adds."""
            steps = self.predict_step_fractions(WidthConfig(tuple(widths[current]), dropped))
            extra_macs = (steps @ self.powers)[group] * (widths / widths[current][group] - 1)
            return steps.sum() - fraction, extra_macs, loss - loss[current][group]

        while True:
            excess, extra_macs, extra_loss = evaluate_moves()
            (cheaper,) = np.nonzero(extra_macs < 0)
            if not (excess > 0 and len(cheaper)):
                break
            # A move gets no credit for saving more than is needed.
            saving = np.minimum(-extra_macs[cheaper], excess)
            best = cheaper[np.argmin(extra_loss[cheaper] / saving)]
            current[group[best]] = best
        while True:  # what was saved beyond the goal is spent again
            excess, extra_macs, extra_loss = evaluate_moves()
            is_within_budget = (extra_macs > 0) & (extra_macs <= -excess)
            (affordable,) = np.nonzero(is_within_budget & (extra_loss <= 0))
            if not len(affordable):
                return WidthConfig(tuple(map(int, widths[current])), dropped)
            best = affordable[np.argmin(extra_loss[affordable] / extra_macs[affordable])]
            previous, current[group[best]] = current[group[best]], best
            excess, _, _ = evaluate_moves()
            if excess > 0:  # a layer from a group to itself costs more than the linear estimate
                current[group[best]], loss[best] = previous, np.inf
