"""Statistics of a sample that arrives in chunks of shape (groups, positions, columns).

Sums are taken about the first chunk's mean, so that centring them afterwards loses no precision.
"""

import torch
from torch import Tensor

from l1sel.solvers.least_squares import compute_gram_matrix


class ColumnMoments:
    """The (groups, 1, columns) mean and variance of the chunks that `add_chunk` receives."""

    count = 0

    def add_chunk(self, x: Tensor) -> Tensor:
        """Return `x` minus the first chunk's mean."""
        if not self.count:
            self._origin = x.mean(1, keepdim=True)
            self._sum, self._squares = (torch.zeros_like(self._origin) for _ in range(2))
        x = x - self._origin
        self.count += x.shape[1]
        self._sum += x.sum(1, keepdim=True)
        self._squares += x.square().sum(1, keepdim=True)
        return x

    @property
    def shifted_mean(self) -> Tensor:
        """The mean of what `add_chunk` returned."""
        return self._sum / self.count

    @property
    def mean(self) -> Tensor:
        return self._origin + self.shifted_mean

    @property
    def variance(self) -> Tensor:
        return (self._squares / self.count - self.shifted_mean.square()).clamp(min=0)


class NormalEquations:
    """Accumulates the products of inputs with inputs, and of outputs with inputs.

    The first `validation_count` positions are held out. Call `finalize` after the last chunk.

    Attributes:
        counts, grams, cross_moments: the positions and the mean products, first of the whole
            sample and then of its training part. Without outputs, `cross_moments` is empty.
    """

    def __init__(self, weights: Tensor, validation_count: int, has_outputs: bool) -> None:
        """`weights` gives the shape (groups, units, inputs), the dtype and the device."""
        groups, units, inputs = weights.shape
        self.validation_count, self.counts = validation_count, [0, 0]
        self.grams = weights.new_zeros(2, groups, inputs, inputs)
        self.cross_moments = weights.new_zeros(2 * has_outputs, groups, units, inputs)
        self._input_sums = weights.new_zeros(2, groups, 1, inputs)
        self._output_sums = weights.new_zeros(2, groups, 1, units)

    def add_chunk(self, inputs: Tensor, outputs: Tensor) -> None:
        split = self.validation_count - self.counts[0]
        for part, positions in enumerate((slice(split), slice(split, None))):
            x, y = inputs[:, positions], outputs[:, positions]
            if count := x.shape[1]:
                self.counts[part] += count
                self._input_sums[part] += x.sum(1, keepdim=True)
                self._output_sums[part] += y.sum(1, keepdim=True)
                self.grams[part].add_(compute_gram_matrix(x), alpha=count)
                if len(self.cross_moments):
                    self.cross_moments[part].baddbmm_(y.mT, x)

    def finalize(self, centre: bool) -> tuple[Tensor, Tensor]:
        """Turn the sums into means. Return the input and output means subtracted if `centre`."""
        self.counts[0] += self.counts[1]
        for sums in self._input_sums, self._output_sums, self.grams, self.cross_moments:
            sums[:1] += sums[1:]
        input_mean = self._input_sums[0] * centre / self.counts[0]
        output_mean = self._output_sums[0] * centre / self.counts[0]
        for products, sums, mean in (
            (self.grams, self._input_sums, input_mean),
            (self.cross_moments, self._output_sums, output_mean),
        ):
            for part, product in enumerate(products):
                count = self.counts[part]
                left = torch.cat([sums[part], mean], 1)
                right = torch.cat([input_mean, self._input_sums[part] - count * input_mean], 1)
                product.baddbmm_(left.mT, right, alpha=-1).div_(max(1, count))
        self.grams.diagonal(dim1=2, dim2=3).clamp_(min=0)  # that of a constant input is rounded
        return input_mean, output_mean
