"""The solvers restated in plain float64 torch, as an oracle, and random problems for them."""

import torch
from torch.nn import functional


def normalise_row_weights(x, row_weights):
    weights = torch.ones(len(x)) if row_weights is None else row_weights.cpu()
    return weights.double() / weights.double().sum()


def compute_mean_loss(x, y, weight, bias, softmax=False, row_weights=None):
    outputs = x.cpu().double() @ weight.cpu().double().T + bias.cpu().double()
    if y.is_floating_point() and not softmax:
        losses = (outputs - y.cpu().reshape(len(y), -1)).square().sum(1)
    else:
        losses = functional.cross_entropy(outputs, y.cpu(), reduction="none")
    return losses @ normalise_row_weights(x, row_weights)


def compute_objective(x, y, penalty, weight, bias, row_weights=None):
    loss = compute_mean_loss(x, y, weight, bias, row_weights=row_weights)
    return float(loss + penalty * weight.cpu().double().abs().sum())


def compute_gradients(x, y, weight, bias, row_weights=None):
    weight, bias = (t.cpu().double().clone().requires_grad_() for t in (weight, bias))
    return torch.autograd.grad(
        compute_mean_loss(x, y, weight, bias, False, row_weights), (weight, bias)
    )


def solve_fista(
    x,
    y,
    penalty,
    outputs,
    intercept=True,
    mask=None,
    steps=1500,
    softmax=False,
    pull=0,
    anchor=0,
    row_weights=None,
):
    """Return the weight and bias found by accelerated proximal gradient, with restarts."""
    x = torch.cat([x.cpu().double(), torch.full((len(x), 1), float(intercept))], 1)
    y, squared = y.cpu(), y.is_floating_point() and not softmax
    target = y.reshape(len(y), -1) if y.is_floating_point() else functional.one_hot(y, outputs)
    row_fractions = normalise_row_weights(x, row_weights)[:, None]
    step = 1 / (
        torch.linalg.matrix_norm(x * row_fractions.sqrt(), 2) ** 2 * (2 if squared else 0.5) + pull
    )
    threshold = torch.zeros(outputs, x.shape[1], dtype=torch.float64)
    threshold[:, :-1] = penalty * step
    if mask is not None:
        threshold[:, :-1][~mask.cpu()] = torch.inf
    point = extrapolated = torch.zeros_like(threshold)
    momentum_age = 0
    for _ in range(steps):
        z = x @ extrapolated.T
        residual = 2 * (z - target) if squared else z.softmax(1) - target
        updated = extrapolated - step * (
            residual.T @ (x * row_fractions) + pull * (extrapolated - anchor)
        )
        updated = updated - updated.clamp(-threshold, threshold)
        momentum_age = (
            0 if ((extrapolated - updated) * (updated - point)).sum() > 0 else momentum_age + 1
        )
        point, extrapolated = (
            updated,
            updated + momentum_age / (momentum_age + 3) * (updated - point),
        )
    return point[:, :-1], point[:, -1]


def make_problem(kind, n=300, d=12, outputs=4, noise=1.0, correlation=0.3):
    """Return correlated features and targets for the solver `kind`, "lasso" or "multinomial"."""
    x = (1 - correlation) ** 0.5 * torch.randn(n, d) + correlation**0.5 * torch.randn(n, 1)
    z = x[:, :6] @ torch.randn(min(d, 6), outputs) + noise * torch.randn(n, outputs)
    return x + 0.5, z.argmax(1) if kind == "multinomial" else z + 2
