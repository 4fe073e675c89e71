"""Finds the groups whose widths follow from the same entries of a Hugging Face config."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch

from l1sel.graph.channel_groups import UnitGroup, UnitPartition
from l1sel.models.adapters.huggingface.width_entries import (
    AxisSizes,
    Scaling,
    WidthConfigEditor,
    WidthEntry,
)
from l1sel.pruning.structured.widths import list_aligned_widths

MAX_TIED_WIDTHS = 32  # each is checked by building the model, and a step is 3 % of a layer


@dataclass(eq=False)
class ConfigTie:
    """Groups that all keep the fraction of their units by which `entries` are multiplied."""

    entries: tuple[WidthEntry, ...]
    groups: list[UnitGroup]
    fractions: list[Fraction]  # rising to 1


class TieFinder:
    def __init__(self, editor: WidthConfigEditor, units: UnitPartition) -> None:
        self.editor, self.units = editor, units

    def find_ties(self, groups: Sequence[UnitGroup]) -> Iterator[ConfigTie]:
        """Yield the entries, alone or in pairs, that resize some of `groups` and nothing else.

        Ties may overlap: a head count and a head size give the same shapes.
        """
        axes, incomplete = {axis for group in groups for axis in group.axes}, []
        for entry in self.editor.list_entries({len(group.units) for group in groups}):
            resized = self.editor.find_resized_axes(((entry, _choose_trial_fraction([entry])),))
            if resized is not None and not (resized and resized.keys() <= axes):
                continue
            if (tie := self._build_tie((entry,), groups)) is not None:
                yield tie
            else:  # such as the count of query heads, without that of key-value heads
                incomplete.append(entry)
        for first, second in itertools.combinations(incomplete, 2):
            if first.path != second.path and (tie := self._build_tie((first, second), groups)):
                yield tie

    def is_described(self, fractions: Mapping[ConfigTie, Fraction]) -> bool:
        """Return whether the scaled config builds exactly the tensors of the narrowed groups."""
        expected: AxisSizes = {}
        for tie, fraction in fractions.items():
            for group in tie.groups if fraction < 1 else ():
                for axis in group.axes:
                    units = self.units.axes[axis]
                    removed = int(torch.isin(units, group.units).sum()) * (1 - fraction)
                    expected[axis] = expected.get(axis, len(units)) - int(removed)
        return self.editor.find_resized_axes(get_scaling(fractions)) == expected

    def _build_tie(
        self, entries: tuple[WidthEntry, ...], groups: Sequence[UnitGroup]
    ) -> ConfigTie | None:
        trial = _choose_trial_fraction(entries)
        resized = self.editor.find_resized_axes(tuple((entry, trial) for entry in entries)) or {}
        tie = ConfigTie(entries, [g for g in groups if resized.keys() >= set(g.axes)], [])
        if not tie.groups or not self.is_described({tie: trial}):
            return None
        smallest = min(tie.groups, key=lambda group: len(group.units))
        widths = list_aligned_widths(len(smallest.units), bool(smallest.attention_steps))
        sizes = [len(g.units) for g in tie.groups] + [
            e.value for e in entries if type(e.value) is int
        ]
        fractions = [Fraction(int(width), len(smallest.units)) for width in widths]
        fractions = [x for x in fractions if all(x * size % 1 == 0 for size in sizes)]
        fractions = fractions[:: -math.ceil(len(fractions) / MAX_TIED_WIDTHS)][::-1]
        tie.fractions = [x for x in fractions if self.is_described({tie: x})]
        return tie if len(tie.fractions) > 1 else None


def get_scaling(fractions: Mapping[ConfigTie, Fraction]) -> Scaling:
    return tuple((entry, x) for tie, x in fractions.items() if x < 1 for entry in tie.entries)


def _choose_trial_fraction(entries: Sequence[WidthEntry]) -> Fraction:
    """Return the largest fraction 1/n that leaves the integer entries whole; 1 if there is none."""
    common = math.gcd(*(entry.value for entry in entries if type(entry.value) is int)) or 2
    divisors = (n for n in range(2, math.isqrt(common) + 1) if common % n == 0)
    return Fraction(1, next(divisors, common))
