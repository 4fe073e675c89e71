"""Optimised SciPy and torch solvers, which the benchmarks compare with l1sel's."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import OptimizeResult, minimize


class PeerFit(NamedTuple):
    weight: np.ndarray | torch.Tensor
    bias: np.ndarray | torch.Tensor
    objective: float


def compute_softmax_objective(
    x: np.ndarray, y: np.ndarray, penalty: float, weight: np.ndarray, bias: np.ndarray
) -> float:
    """Return the L1-penalised cross-entropy in float64, independently of every solver."""
    logits = x.astype(float) @ weight.T.astype(float) + bias
    logits -= logits.max(1, keepdims=True)
    loss = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y]
    return loss.mean() + penalty * np.abs(weight).sum(dtype=float)


def solve_lbfgsb(
    x: np.ndarray,
    y: np.ndarray,
    penalty: float | np.ndarray,
    *,
    intercept: bool = True,
    mask: np.ndarray | None = None,
    stop_at: float = 0.0,
    timeout: float = math.inf,
) -> PeerFit:
    """Solve L1 multinomial regression on W = W+ - W-, until `stop_at` or `timeout` seconds.

    `penalty` may have one value per feature. Matrix products use the dtype of `x`.
    """
    (n, d), classes = x.shape, int(y.max()) + 1
    free = np.flatnonzero(np.ones((classes, d)) if mask is None else mask)
    free_count, deadline = len(free), time.perf_counter() + timeout
    cost = np.broadcast_to(penalty, (classes, d)).take(free)
    costs = np.r_[cost, cost]
    by_feature = np.ascontiguousarray(x.T)  # classes first: NumPy reduces far faster in that layout
    label_indices = y * n + np.arange(n)

    def unpack_head(v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weight = np.zeros(classes * d, x.dtype)
        weight[free] = v[:free_count] - v[free_count : 2 * free_count]
        return weight.reshape(classes, d), v[2 * free_count :].astype(x.dtype)

    def compute_value_and_gradient(v: np.ndarray) -> tuple[float, np.ndarray]:
        weight, bias = unpack_head(v)
        z = weight @ by_feature
        z += bias[:, None]
        z -= z.max(0)
        label_logit_sum = z.take(label_indices).sum(dtype=float)
        total = np.exp(z, out=z).sum(0)
        z /= total
        z.ravel()[label_indices] -= 1
        gradient = (z @ x).take(free) / n
        value = (np.log(total).sum(dtype=float) - label_logit_sum) / n + costs @ v[: 2 * free_count]
        return value, np.r_[cost + gradient, cost - gradient, intercept * z.sum(1) / n]

    def check_stop(intermediate_result: OptimizeResult) -> None:
        if intermediate_result.fun <= stop_at or time.perf_counter() > deadline:
            raise StopIteration

    result = minimize(
        compute_value_and_gradient,
        np.zeros(2 * free_count + classes),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0, None)] * (2 * free_count) + [(None, None)] * classes,
        callback=check_stop,
        options={"ftol": 0, "gtol": 1e-10, "maxiter": 20_000, "maxfun": 40_000},
    )
    return PeerFit(*unpack_head(result.x), result.fun)


def solve_fista(
    x: torch.Tensor, y: torch.Tensor, penalty: float | np.ndarray, *, stop_at: float, timeout: float
) -> PeerFit:
    """Solve the same problem by accelerated proximal gradient, with restarts and adaptive steps."""
    deadline, rows = time.perf_counter() + timeout, torch.arange(len(y))
    x = torch.cat([x, torch.ones(len(x), 1)], 1)
    cost = torch.zeros(x.shape[1])
    cost[:-1] = torch.as_tensor(penalty)
    point = previous = torch.zeros(int(y.max()) + 1, x.shape[1])
    logits = previous_logits = point @ x.T
    step, momentum_age, objective = 1.0, 0, math.inf
    while objective > stop_at and time.perf_counter() < deadline:
        momentum = -momentum_age / (momentum_age + 3)
        extrapolated = point.lerp(previous, momentum)
        log_probabilities = logits.lerp(previous_logits, momentum).log_softmax(0)
        base_loss = -float(log_probabilities[y, rows].double().mean())
        residual = log_probabilities.exp_()
        residual[y, rows] -= 1
        gradient, step = residual @ x / len(y), step * 1.1
        previous, previous_logits = point, logits
        while True:
            point = extrapolated - step * gradient
            point -= point.clamp(-step * cost, step * cost)
            update, logits = point - extrapolated, point @ x.T
            loss = -float(logits.log_softmax(0)[y, rows].double().mean())
            if loss <= base_loss + float((update * (gradient + update / (2 * step))).sum()) + 1e-7:
                break
            step /= 2
        momentum_age = 0 if float((update * (point - previous)).sum()) < 0 else momentum_age + 1
        objective = loss + float((point.abs() * cost).sum())
    return PeerFit(point[:, :-1], point[:, -1], objective)


def solve_wide_fista(
    x: torch.Tensor,
    y: torch.Tensor,
    penalty: float,
    pull: float,
    anchor: torch.Tensor,
    mask: torch.Tensor,
    *,
    stop_at: float,
    timeout: float,
) -> float:
    """Run FISTA for many classes, from `anchor` and pulled towards it. Return the objective.

    The last column of `x` is ones, and that of `anchor` and `mask` belongs to the bias.
    """
    deadline, cost = time.perf_counter() + timeout, torch.full((x.shape[1],), penalty)
    cost[-1], minus_one, y = 0, torch.full((len(y), 1), -1.0), y[:, None]
    point = previous = anchor
    logits = previous_logits = x @ point.T
    step, momentum_age, objective = 1.0, 0, math.inf
    while objective > stop_at and time.perf_counter() < deadline:
        momentum = -momentum_age / (momentum_age + 3)
        extrapolated = point.lerp(previous, momentum)
        log_probabilities = logits.lerp(previous_logits, momentum).log_softmax(1)
        base_loss = -float(log_probabilities.gather(1, y).double().mean())
        residual = log_probabilities.clamp_(min=-40).exp_().scatter_add_(1, y, minus_one)
        gradient, step = (residual.T @ x).mul_(mask).div_(len(y)), step * 1.1
        previous, previous_logits = point, logits
        while True:
            point = extrapolated.add(gradient, alpha=-step).add_(anchor, alpha=step * pull)
            point.sub_(point.clamp(-step * cost, step * cost)).div_(1 + step * pull)
            update, logits = (point - extrapolated).view(-1), x @ point.T
            loss = -float(logits.log_softmax(1).gather(1, y).double().mean())
            if (
                loss
                <= base_loss
                + float(update @ gradient.view(-1) + update @ update / (2 * step))
                + 1e-7
            ):
                break
            step /= 2
        momentum_age = 0 if float(update @ (point - previous).view(-1)) < 0 else momentum_age + 1
        ridge = pull / 2 * float((point - anchor).square_().sum()) if pull else 0
        objective = loss + float(point.abs().sum(0) @ cost) + ridge
    return objective


def solve_standardised(
    peer: Callable[..., PeerFit], x: Any, y: Any, penalty: float, **options: Any
) -> float:
    """Run `peer` on standardised features, with penalties rescaled to keep the same optimum."""
    features = torch.as_tensor(x)
    centred = features - features.mean(0)
    scale = (centred.square().mean(0)).sqrt()
    scale = scale.where(scale > 0, 1)
    centred /= scale
    standardised = centred if isinstance(x, torch.Tensor) else centred.numpy()
    return peer(standardised, y, penalty / scale.double().numpy(), **options).objective
