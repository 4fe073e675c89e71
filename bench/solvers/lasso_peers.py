"""scikit-learn's and skglm's Lasso solvers, each at the loosest sufficient tolerance."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from skglm.datafits import Quadratic
from skglm.penalties import L1
from skglm.solvers import AndersonCD, GramCD
from sklearn.linear_model import Lasso

MAX_EPOCHS = 10**4
# The Gram solvers come first, since they are usually faster and shorten the others' timeout.
SKGLM_SOLVERS = [
    functools.partial(GramCD, MAX_EPOCHS, use_acc=True, greedy_cd=False),
    functools.partial(GramCD, MAX_EPOCHS),
    functools.partial(AndersonCD, max_epochs=MAX_EPOCHS),
]

type Head = tuple[np.ndarray, float]


class TunedFit(NamedTuple):
    fit: Callable[[], Head]
    seconds: float  # of one call
    finished: bool  # false if it timed out before it reached `stop_at`


def tune_tolerance(
    fit: Callable[[float], Head],
    x: np.ndarray,
    y: np.ndarray,
    penalty: float,
    stop_at: float,
    timeout: float,
) -> TunedFit:
    """Tighten the argument of `fit` until its objective is `stop_at`, or a call takes `timeout`."""
    for tolerance in (10 ** (-step / 2) for step in range(2, 17)):
        start = time.perf_counter()
        weight, bias = fit(tolerance)
        seconds = time.perf_counter() - start
        errors = np.einsum("ij,j->i", x, weight, dtype=float) + bias - y
        finished = np.square(errors).mean() + penalty * np.abs(weight).sum(dtype=float) <= stop_at
        if finished or seconds > timeout:
            break
    return TunedFit(functools.partial(fit, tolerance), seconds, bool(finished))


def tune_scikit_lasso(
    x: np.ndarray, y: np.ndarray, penalty: float, stop_at: float, timeout: float
) -> TunedFit:
    def fit(tolerance: float) -> Head:
        precompute = len(x) > x.shape[1]
        model = Lasso(penalty / 2, precompute=precompute, tol=tolerance, max_iter=MAX_EPOCHS)
        with warnings.catch_warnings(action="ignore"):
            model.fit(x, y)
        return model.coef_, model.intercept_

    return tune_tolerance(fit, x, y, penalty, stop_at, timeout)


def tune_skglm_lasso(
    x: np.ndarray, y: np.ndarray, penalty: float, stop_at: float, timeout: float
) -> TunedFit:
    """Return the fastest of SKGLM_SOLVERS. Compilation and a column-major copy are not timed."""
    x = x[:, np.ptp(x, axis=0) > 0]  # GramCD divides by zero on a constant column
    columns = np.asfortranarray(x)
    small_x = np.asfortranarray(np.random.default_rng(0).random((50, 5), x.dtype))
    is_centred = np.abs(x.mean(0, dtype=float)).max() < 1e-5

    def fit(create_solver: Callable, x: np.ndarray, y: np.ndarray, tolerance: float) -> Head:
        centre = np.zeros(x.shape[1], x.dtype) if is_centred else x.mean(0)
        # Its tolerance is on the gradient. The start keeps the Gram solvers in float32.
        solver = create_solver(tol=10 * tolerance * penalty, fit_intercept=False)
        datafit = Quadratic() if isinstance(solver, AndersonCD) else None
        data = x if is_centred else x - centre, y - y.mean()
        start = np.zeros_like(centre), np.zeros_like(y)
        with warnings.catch_warnings(action="ignore"):
            weight = solver.solve(*data, datafit, L1(penalty / 2), *start)[0]
        return weight, y.mean() - centre @ weight

    fits = []
    for create_solver in SKGLM_SOLVERS:
        fit(create_solver, small_x, y[:50], 0.1)  # compiles it
        solve = functools.partial(fit, create_solver, columns, y)
        fits.append(tune_tolerance(solve, x, y, penalty, stop_at, timeout))
        if fits[-1].finished:
            timeout = min(timeout, fits[-1].seconds)
    # One that stalls before the timeout, short of `stop_at`, is no competitor.
    return min(fits, key=lambda fit: (not fit.finished and fit.seconds < timeout, fit.seconds))


LASSO_PEERS = {"scikit-learn": tune_scikit_lasso, "skglm": tune_skglm_lasso}
