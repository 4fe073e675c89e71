"""Groups batches by shape, in memory up to a limit and in a temporary file beyond it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from l1sel.utils.scratch import ScratchFile, TensorSlot

logger = logging.getLogger(__name__)

# A model's arguments: positional ones under their index, keyword ones under their name.
Inputs = dict[int | str, Tensor]


def clone_inputs(inputs: Inputs) -> Inputs:
    """Return a copy of `inputs`, since a model may modify its arguments in place."""
    return {key: x.clone() for key, x in inputs.items()}


@dataclass
class _ShapeGroup:
    """Batches of one shape."""

    inputs: list[Inputs] = field(default_factory=list)
    spilled: list[dict[int | str, TensorSlot]] = field(default_factory=list)  # precede `inputs`
    y: list[Tensor] = field(default_factory=list)
    rows: list[range] = field(default_factory=list)


class BatchAccumulator:
    def __init__(self, memory_limit: float) -> None:
        self.memory_limit, self.stored_bytes, self.row_count = memory_limit, 0, 0
        self._groups: dict[Any, _ShapeGroup] = {}
        self._scratch: ScratchFile | None = None

    def add(self, inputs: Inputs, y: Tensor, copy: bool) -> None:
        """Append a batch. Set `copy` if it comes from a loader, which may reuse its buffer."""
        if not len(y):
            return
        if copy:
            inputs, y = clone_inputs(inputs), y.clone()
            self.stored_bytes += sum(x.nbytes for x in inputs.values())
        shapes = (y.shape[1:], *((key, x.shape[1:], x.dtype) for key, x in inputs.items()))
        group = self._groups.setdefault(shapes, _ShapeGroup())
        group.inputs.append(inputs)
        group.y.append(y)
        group.rows.append(range(self.row_count, self.row_count + len(y)))
        self.row_count += len(y)
        if 2 * self.stored_bytes > self.memory_limit:  # concatenation doubles the memory
            self._spill()

    def iterate_groups(self) -> Iterator[tuple[Inputs, Tensor, Tensor, Tensor]]:
        """Yield the inputs, labels, row indices and batch indices of each shape."""
        groups = list(self._groups.values())
        merged = self._merge_on_disk(groups) if self._scratch else map(self._merge, groups)
        for group, inputs in zip(groups, merged, strict=True):
            rows = torch.cat([torch.arange(span.start, span.stop) for span in group.rows])
            sizes = torch.tensor([len(span) for span in group.rows])
            yield inputs, _concatenate(group.y), rows, torch.repeat_interleave(sizes)

    def _spill(self) -> None:
        logger.debug("Spilling %d bytes of inputs to a temporary file", self.stored_bytes)
        self._scratch = scratch = self._scratch or ScratchFile()
        for group in self._groups.values():
            if parts := group.inputs:
                slots = {key: scratch.write(part[key] for part in parts) for key in parts[0]}
                group.spilled.append(slots)
                parts.clear()
        self.stored_bytes = 0

    @staticmethod
    def _merge(group: _ShapeGroup) -> Inputs:
        parts, group.inputs = group.inputs, []
        return {key: _concatenate([part[key] for part in parts]) for key in parts[0]}

    def _merge_on_disk(self, groups: list[_ShapeGroup]) -> list[Inputs]:
        """Rewrite each input contiguously, and return it as one memory-mapped tensor."""
        self._spill()
        scratch = ScratchFile()
        slots = [
            {key: scratch.write(part[key].read() for part in parts) for key in parts[0]}
            for parts in (group.spilled for group in groups)
        ]
        return [{key: slot.map_tensor() for key, slot in group.items()} for group in slots]


def _concatenate(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
