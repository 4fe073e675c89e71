"""Folds BatchNorm into convolutions, and puts channels last. The caller verifies each copy."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from l1sel.models.cloning import weight_sharing_copy


def can_rewrite(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in model.modules())


def generate_rewrites(model: nn.Module, run: Callable[[nn.Module], Any]) -> Iterator[nn.Module]:
    """Yield copies of `model`, fastest first. `run` makes one forward pass."""
    if not can_rewrite(model):
        return
    for fold in (True, False):
        clone = weight_sharing_copy(model, forward_only=True)
        if fold:
            for convolution, norm in _find_foldable_pairs(clone, run):
                _fold_batchnorm(convolution, norm)
        for module in clone.modules():
            if isinstance(module, nn.Conv2d):
                module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
        yield clone


def _find_foldable_pairs(
    model: nn.Module, run: Callable[[nn.Module], Any]
) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Return the convolutions whose unmodified output goes into a BatchNorm, each called once."""
    call_counts: Counter[nn.Module] = Counter()
    last_convolution: list[Any] = [None, None, None]
    pairs: list[tuple[Any, Any]] = []

    def record_call(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        call_counts[module] += 1
        if isinstance(module, nn.Conv2d):
            last_convolution[:] = module, output, output.clone()  # to detect in-place changes
        elif args and args[0] is last_convolution[1] and torch.equal(args[0], last_convolution[2]):
            pairs.append((last_convolution[0], module))

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            is_supported = type(module) is nn.Conv2d or (
                type(module) is nn.BatchNorm2d and module.running_mean is not None
            )
            # Folding in half precision would round the weights again.
            if is_supported and all(p.element_size() >= 4 for p in module.parameters()):
                hooks.enter_context(module.register_forward_hook(record_call))
        run(model)
    return [(conv, norm) for conv, norm in pairs if call_counts[conv] == call_counts[norm] == 1]


def _fold_batchnorm(convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    convolution.weight, convolution.bias = nn.utils.fuse_conv_bn_weights(
        convolution.weight,
        convolution.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    norm.__class__ = nn.Identity  # type: ignore[assignment]
