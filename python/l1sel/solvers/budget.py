"""Best-subset search: at most k nonzero weights, which minimise the loss on their support."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from l1sel.solvers.backends import solve_batch
from l1sel.solvers.batch import Batch, Solution
from l1sel.solvers.saliency import compute_saliency

BUDGET_GAP = 1e-4  # the tolerance during the search; only the final fit needs the batch's own
COARSE_STAGES = 3  # of weight removal when ranking candidates, which repeats in every epoch
FINE_STAGES = 12  # for the winner, which is searched once
MAX_SWAP_ROUNDS = 40  # a cap: the search ends earlier once no swap improves the objective
BUDGET_BISECTIONS = 30  # bounds the worst case, where no penalty gives exactly k weights


@dataclass
class SupportSearch:
    """Searches supports for all problems of `batch` at once. Its penalty only starts the search."""

    batch: Batch
    max_nonzero: int

    def search_coarse(self) -> Solution:
        """Return a support that is good enough to rank candidates by."""
        return self._drop_weights(solve_batch(self.batch), stages=COARSE_STAGES)

    def search_fine(self) -> Solution:
        """Return a fit no worse than a refitted Lasso of this size, standardised or not."""
        best = self._drop_weights(solve_batch(self._make_search_batch()), stages=FINE_STAGES)
        for resolution in (self.batch.resolution, 0.0):
            lasso = self._bisect_penalty(resolution)
            best, _ = _keep_better(best, self._refit(lasso.weight != 0, lasso.heads))
        return self._swap_weights(best)

    def search_local(self) -> Solution:
        """Return the local optimum that swaps reach from the batch's start."""
        assert self.batch.start is not None
        weight, _ = self.batch.start
        return self._swap_weights(self._refit(weight != 0, self.batch.start))

    def _make_search_batch(self) -> Batch:
        gap = np.maximum(self.batch.tolerance, BUDGET_GAP)
        return replace(self.batch, tolerance=gap, verify=False)

    def _refit(self, support: Tensor, start: tuple[Tensor, Tensor]) -> Solution:
        return solve_batch(
            replace(self._make_search_batch(), penalty=0.0, mask=support, start=start)
        )

    def _resize_support(self, fit: Solution, count: Tensor | int) -> Solution:
        """Drop the least salient weights, or add the most salient, until `count` are nonzero."""
        assert self.batch.mask is not None
        score, support = compute_saliency(self.batch, fit), fit.weight != 0
        score = (score + support * (score.amax((1, 2), keepdim=True) * 2)).flatten(1)
        score = score.where((support | self.batch.mask).flatten(1), -1)
        ranked, order = score.sort(dim=1, descending=True, stable=True)
        ranks = torch.arange(score.shape[1], device=score.device)
        limits = torch.as_tensor(count, device=score.device).reshape(-1, 1)
        chosen = (ranks < limits) & (ranked > 0)
        return self._refit(chosen.scatter(1, order, chosen).view_as(support), fit.heads)

    def _drop_weights(self, fit: Solution, stages: int) -> Solution:
        """Drop weights in `stages`, since correlated weights all look redundant at once."""
        excess = (_count_nonzero(fit) - self.max_nonzero).clamp(min=0)
        for stage in range(1, stages if excess.any() else 1):
            fit = self._resize_support(
                fit, self.max_nonzero + (excess * (1 - stage / stages) ** 2).long()
            )
        return self._resize_support(fit, self.max_nonzero)

    def _bisect_penalty(self, resolution: float) -> Solution:
        """Return the densest Lasso fit within the budget, by bisection on the penalty."""
        batch = replace(self._make_search_batch(), resolution=resolution, start=None)
        penalty = np.full(batch.size, batch.penalty) + 1e-12
        low, high = np.zeros_like(penalty), np.full_like(penalty, math.inf)
        fit = best = solve_batch(
            replace(batch, mask=torch.zeros(1, 1, 1, device=batch.y.device) > 0)
        )
        for _ in range(BUDGET_BISECTIONS):
            fit = solve_batch(replace(batch, penalty=penalty, start=fit.heads))
            within = _count_nonzero(fit) <= self.max_nonzero
            best = _select_where(within & (_count_nonzero(fit) >= _count_nonzero(best)), fit, best)
            feasible = within.cpu().numpy()
            low, high = np.where(feasible, low, penalty), np.where(feasible, penalty, high)
            slack = (low == 0) & (high < 1e-4 * batch.penalty)  # the budget does not bind
            if ((_count_nonzero(best) == self.max_nonzero).cpu().numpy() | slack).all():
                break
            middle = np.sqrt(low * high.clip(max=1e300))
            penalty = np.where(low == 0, high / 4, np.where(high == math.inf, 4 * low, middle))
        return best

    def _swap_weights(self, fit: Solution) -> Solution:
        """Add and drop weights while the objective improves, then solve to full tolerance."""
        swap_count = torch.full_like(_count_nonzero(fit), max(1, self.max_nonzero // 4))
        for _ in range(MAX_SWAP_ROUNDS):
            wider = self._resize_support(fit, self.max_nonzero + swap_count)
            fit, improved = _keep_better(fit, self._resize_support(wider, self.max_nonzero))
            swap_count = swap_count.where(improved, swap_count // 2)
            if not swap_count.any():
                break
        return solve_batch(replace(self.batch, penalty=0.0, mask=fit.weight != 0, start=fit.heads))


def _count_nonzero(fit: Solution) -> Tensor:
    return fit.weight.count_nonzero((1, 2))


def _select_where(condition: Tensor, a: Solution, b: Solution) -> Solution:
    pairs = zip(a, b, strict=True)
    return Solution(*(p.where(condition.view(-1, *[1] * (p.ndim - 1)), q) for p, q in pairs))


def _keep_better(current: Solution, proposal: Solution) -> tuple[Solution, Tensor]:
    """Return the better fit of each problem, and where `proposal` wins by over BUDGET_GAP."""
    improved = proposal.objective < current.objective * (1 - BUDGET_GAP)
    return _select_where(improved, proposal, current), improved
