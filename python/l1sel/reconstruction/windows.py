"""A convolution as a linear layer: the inputs that each of its output positions reads."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class ConvolutionWindow:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # at the start of each axis
    dilation: tuple[int, ...]
    groups: int
    transposed: bool

    def extract_patches(
        self, x: Tensor, output_shape: tuple[int, ...], positions: Tensor
    ) -> Tensor:
        """Return the inputs of `positions`, as (groups, positions, kernel entries x channels)."""
        table = _build_index_table(self, tuple(x.shape[2:]), tuple(output_shape)).to(x.device)
        input_indices = table[positions % len(table)]
        starts = positions // len(table) * x[0, 0].numel()
        rows = x.movedim(1, -1).reshape(-1, x.shape[1])
        patches = rows.index_select(0, (input_indices.clamp(min=0) + starts[:, None]).flatten())
        patches.index_fill_(0, (input_indices.flatten() < 0).nonzero()[:, 0], 0)
        return patches.view(*input_indices.shape, self.groups, -1).movedim(2, 0).flatten(2)


@lru_cache(4)
def _build_index_table(
    window: ConvolutionWindow, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
) -> Tensor:
    """Return the input position for each (output position, kernel entry), or -1 for padding."""
    table = torch.zeros(1, 1, dtype=torch.int64)
    for axis, size in enumerate(input_shape):
        stride, padding = window.stride[axis], window.padding[axis]
        index = torch.arange(output_shape[axis])[:, None]
        offset = torch.arange(window.kernel[axis]) * window.dilation[axis]
        if window.transposed:
            source = index + padding - offset
            source = (source // stride).where(source % stride == 0, -1)
        else:
            source = index * stride - padding + offset
        outer, inner = table[:, None, :, None], source[None, :, None, :]
        inside = (outer >= 0) & (inner >= 0) & (inner < size)
        table = (outer * size + inner).where(inside, -1).flatten(2).flatten(0, 1)
    return table
