"""From Yuan and Li, Exponential Generalization Bounds with Near-Optimal Rates for L_q-Stable
Algorithms.

The two `_bound`s are guarantees, given true inputs. The `_rate`s hold only up to unknown factors:
compare them between settings, and never read one as a loss.
"""

import math

from l1sel.theory.checks import (
    require_at_least,
    require_count,
    require_positive,
    require_probability,
    require_range,
)

KAPPA = 1.271  # the universal constant κ in the paper's Theorem 2


def moment_bound(rows: int, q: float, gamma: float, moment: float) -> float:
    """Theorem 2: return a bound on the L_q norm of population loss minus training loss.

    `gamma` is the L_q-stability and `moment` the L_q norm of the loss.
    """
    require_at_least(2, rows=rows, q=q)
    require_at_least(0, gamma=gamma, moment=moment)
    sampling_term = 4 * math.sqrt(2 * KAPPA * q / rows) * moment
    return sampling_term + (8 * KAPPA * q * math.ceil(math.log2(rows)) + 2) * gamma


def order(delta: float) -> float:
    """Return the q at which `gap_bound` needs its stability and moment."""
    require_range("above 0 and at most 1/e", math.ulp(0), 1 / math.e, delta=delta)
    return 1 - math.log(delta)


def gap_bound(rows: int, delta: float, gamma: float, moment: float) -> float:
    """Lemma 4: return a bound on |population loss - training loss|, with probability 1 - `delta`.

    `gamma` and `moment` are those at q = `order(delta)`.
    """
    return math.e * moment_bound(rows, order(delta), gamma, moment)


def excess_risk_rate(
    rows: int, q: float, gamma: float, *, constant: float, optimisation_error: float = 0.0
) -> float:
    """Theorem 3: how the L_q norm of a stable algorithm's excess risk scales.

    `constant` is G²/μ under quadratic growth, or else the loss's bound plus its Bernstein constant.
    """
    require_at_least(2, rows=rows, q=q)
    require_at_least(0, gamma=gamma, constant=constant, optimisation_error=optimisation_error)
    return 2 * optimisation_error + q * gamma * math.log(rows) + constant * q / rows


def support_stability_rate(
    rows: int,
    q: float,
    *,
    lipschitz: float,
    head_bound: float,
    sparse_convexity: float,
    convexity_failure: float,
) -> float:
    """Lemma 1: how the L_q-stability of a fit on a fixed support scales.

    Args:
        lipschitz: G, of the loss in the head.
        head_bound: D, on the head's norm.
        sparse_convexity: μ_k, the sample's strong convexity on heads with that many nonzeros.
        convexity_failure: δ_N, the probability of a sample that lacks it.
    """
    require_at_least(2, rows=rows, q=q)
    require_positive(lipschitz=lipschitz, head_bound=head_bound, sparse_convexity=sparse_convexity)
    require_probability(convexity_failure=convexity_failure)
    span = 2 * lipschitz * head_bound
    failure_term = span * q * math.log(rows) / -math.log(convexity_failure)
    return (4 * lipschitz**2 / sparse_convexity + span) / rows + failure_term


def sparse_excess_risk_rate(
    rows: int,
    delta: float,
    *,
    nonzero: int,
    weights: int,
    lipschitz: float,
    head_bound: float,
    convexity: float,
    sparse_convexity: float,
    convexity_failure: float,
    sparsity_cost: float = 0.0,
    optimisation_error: float = 0.0,
) -> float:
    """Theorem 4: how the L0 head's excess over the best head of its size scales.

    Args:
        nonzero, weights: k, of the head's d.
        convexity: μ, the population's strong convexity.
        sparsity_cost: E, the best sparse head's loss minus the best dense head's.

    The others are those of `support_stability_rate`.
    """
    require_at_least(2, rows=rows)
    require_count(1, nonzero=nonzero)
    require_count(nonzero, weights=weights)
    require_positive(lipschitz=lipschitz, head_bound=head_bound)
    require_positive(convexity=convexity, sparse_convexity=sparse_convexity)
    require_probability(delta=delta, convexity_failure=convexity_failure)
    require_at_least(0, sparsity_cost=sparsity_cost, optimisation_error=optimisation_error)
    complexity = nonzero * (1 + math.log(weights / nonzero)) + 1 - math.log(delta)
    span, log_rows = lipschitz * head_bound, math.log(rows)
    failure_term = span * (complexity * log_rows) ** 2 / -math.log(convexity_failure)
    fast_term = log_rows * (lipschitz**2 / sparse_convexity + span) + lipschitz**2 / convexity
    slow_term = lipschitz * math.sqrt(complexity * sparsity_cost / (rows * convexity))
    return failure_term + fast_term * complexity / rows + slow_term + 2 * optimisation_error
