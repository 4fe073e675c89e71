"""L-BFGS as a generator. torch.optim hides the iterates, and takes seconds to import dynamo."""

from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

HISTORY_SIZE = 20  # each curvature pair holds two copies of the parameters


def iterate_lbfgs(
    evaluate: Callable[[Tensor], tuple[float, Tensor]], x: Tensor, evaluations: int
) -> Iterator[Tensor]:
    """Yield `x` and each accepted iterate, right after `evaluate` returns (value, gradient)."""
    pairs: deque[tuple[Tensor, Tensor]] = deque(maxlen=HISTORY_SIZE)
    value, gradient = evaluate(x)
    yield x
    step = -gradient * value / gradient.square().sum()  # Polyak step for a minimum of 0
    for _ in range(evaluations - 1):
        slope = float(step @ gradient)
        if not slope < 0:
            return
        new_value, new_gradient = evaluate(x + step)
        if not new_value <= value + 1e-4 * slope:
            step = step / 4
            continue
        change = new_gradient - gradient
        if step @ change > 0:
            pairs.append((step, change))
        x, value, gradient = x + step, new_value, new_gradient
        yield x
        if pairs:
            step = -_apply_inverse_hessian(pairs, gradient)


def _apply_inverse_hessian(pairs: deque[tuple[Tensor, Tensor]], vector: Tensor) -> Tensor:
    """Multiply `vector` by the inverse Hessian estimate, with the two-loop recursion."""
    alphas = []
    for step, change in reversed(pairs):
        alphas.append(step @ vector / (step @ change))
        vector = torch.addcmul(vector, alphas[-1], change, value=-1)
    step, change = pairs[-1]
    vector *= step @ change / (change @ change)
    for (step, change), alpha in zip(pairs, reversed(alphas), strict=True):
        vector.addcmul_(alpha - change @ vector / (step @ change), step)
    return vector
