"""`compress`."""

from collections.abc import Collection
from typing import Any

from torch import nn

from l1sel.goal import SELECT_ONLY_OPTIONS, Goal
from l1sel.models.adapters.huggingface.modeling import is_pretrained
from l1sel.models.cloning import get_weights
from l1sel.options import Options, document_options
from l1sel.pipeline.compression import run_compression
from l1sel.reporting.result import Selection
from l1sel.utils.arrays import get_compute_device
from l1sel.utils.context import isolate_torch_state


@isolate_torch_state()
def compress(
    dense: nn.Module,
    data: Any,
    *,
    macs: float | None = None,
    speedup: float | None = None,
    max_drop: float | None = None,
    sparsity: float | None = None,
    candidates: int | None = None,
    exclude: str | Collection[str] | None = None,
    pattern: str | None = None,
    standard_config: bool = False,
    **options: Any,
) -> Selection:
    """Make `dense` smaller and faster without fine-tuning. Give exactly one of the five goals.

    It makes networks of many widths that meet the goal, races them, and refits every layer of the
    best. An unreachable `macs` or `speedup` is an error that gives the nearest reachable one. If
    no candidate is within `max_drop`, the closest is returned with a note.

    Args:
        dense: the network, which is not changed.
        data: rows as `select` takes them. Without labels, the targets are the outputs of `dense`.
        macs: the fraction of the multiply-adds to keep.
        speedup: how many times as fast the result must run, measured on this device.
        max_drop: the accuracy that may be lost (0.01 is a point), or for regression the relative
            rise in each target's squared error. The result has the fewest multiply-adds within it.
        sparsity: the fraction of the weights to set to zero. Size and speed stay as they are.
        candidates: the most networks to race. By default fewer for a costly network.
        exclude: the names of modules to leave as they are. `sparsity` does not count their weights.
        pattern: "N:M", such as "2:4", keeps N weights of every M in a row. It implies `sparsity`.
        standard_config: keep to shapes that the model's Hugging Face config describes, so that
            `from_pretrained` needs no `trust_remote_code`.
    """
    goal = Goal(
        macs=macs,
        speedup=speedup,
        max_drop=max_drop,
        sparsity=sparsity,
        candidates=candidates,
        exclude=exclude,
        pattern=pattern,
        standard_config=standard_config,
    )
    if not isinstance(dense, nn.Module):
        raise TypeError(f"dense must be an nn.Module, not {type(dense).__name__}")
    if not get_weights(dense):
        raise ValueError("dense has no weights to prune")
    for name in SELECT_ONLY_OPTIONS:
        if name in options:
            raise TypeError(
                f"compress() does not accept {name!r}; set macs, speedup, max_drop or sparsity"
            )
    if standard_config and not any(map(is_pretrained, dense.modules())):
        raise ValueError(
            f"standard_config=True needs a Hugging Face model, not a {type(dense).__name__}"
        )
    if max_drop is None:
        # A repair takes longer than the race, and a sparse candidate is already repaired.
        options = {"repair": 1 if goal.sparsity is None else False} | options
    settings = Options(dense=dense, max_drop=max_drop, **options)
    if goal.sparsity is not None and (settings.regrow or settings.method == "paper"):
        option = "regrow=True" if settings.regrow else "method='paper'"
        raise ValueError(
            f"{option} refills the head's zeros, so sparsity={goal.sparsity:g} is not met"
        )
    result = run_compression(data, goal, settings)
    assert result.model is not None
    result.model.to(get_compute_device(get_weights(dense)[0].device))
    return result


document_options(compress, Options, SELECT_ONLY_OPTIONS)
