"""Checks that a pool fits in memory, before any of it is built."""

from collections import Counter

import torch

from l1sel.pruning.plan import PruningPlan
from l1sel.pruning.weights import PrunableWeights
from l1sel.utils.limits import require_memory


def require_pool_memory(weights: PrunableWeights, plan: PruningPlan) -> None:
    """Raise ValueError if the pool and one pruner's gradients and factors exceed the memory."""
    settings, dense, weight_count = plan.settings, weights.dense, len(weights.dense)
    pool_bytes: Counter[torch.device] = Counter()
    network_count = len(plan)
    for tensor in (*weights.model.parameters(), *weights.model.buffers()):
        pool_bytes[tensor.device] += tensor.nbytes * network_count
    count, block = settings.mfac_gradients, min(settings.mfac_block, weight_count)
    factor_bytes = 8 * min(count, block) ** 2 * weight_count // block
    mfac_bytes = count * dense.nbytes + factor_bytes + 24 * count * block
    count, block = settings.chita_gradients, min(settings.chita_block, max(weights.sizes))
    chita_bytes = count * dense.nbytes + 24 * count * (block or count)
    for device, required in pool_bytes.items():
        advice = "lower draws, or pass fewer sparsities"
        require_memory(required, device, f"a pool of {network_count:,} networks", advice)
    for method, work_bytes in (("mfac", mfac_bytes), ("chita", chita_bytes)):
        if method in plan.methods:
            required = work_bytes + len(plan.sparsities) * dense.nbytes + pool_bytes[dense.device]
            advice = f"lower {method}_gradients, exclude layers, or leave the method out"
            require_memory(required, dense.device, f"{method} on {weight_count:,} weights", advice)
