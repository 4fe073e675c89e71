"""Calls the user's factory, and gives the model that it returns real tensors to fill."""

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from l1sel.models.cloning import unwrap_model
from l1sel.utils.context import use_caller_device

Factory = Callable[[], nn.Module] | nn.Module


def normalize_reference(reference: str) -> str:
    """Return "pkg/module.py:name" or "pkg.module:name" as `pkgutil.resolve_name` takes it."""
    module, _, name = reference.rpartition(":")
    return f"{module.removesuffix('.py').replace('/', '.')}:{name}"


def call_factory(factory: Factory) -> nn.Module:
    """Return the model of `factory`, with empty tensors in place of lazy ones."""
    model = _call_without_side_effects(factory)
    if any(is_lazy(t) or t.is_meta for t in (*model.parameters(), *model.buffers())):
        # `model` may be the caller's. torch can copy a lazy parameter, but not a lazy buffer.
        lazy_buffers: list[Any] = list(filter(is_lazy, model.buffers()))
        model = copy.deepcopy(model, {id(t): type(t)(dtype=t.dtype) for t in lazy_buffers})
        _materialise_lazy_layers(model)
        _materialise_meta_tensors(model)
    return model


def _call_without_side_effects(factory: Factory) -> nn.Module:
    """Return the unwrapped model, and leave the caller's random number generators unchanged."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus), use_caller_device():
            model = factory if isinstance(factory, nn.Module) else factory()
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    if not isinstance(model, nn.Module):
        raise TypeError(f"the factory returned a {type(model).__name__}, not an nn.Module")
    return unwrap_model(model)


def _materialise_lazy_layers(model: nn.Module) -> None:
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "_initialize_hook"):  # which a lazy layer has until its first pass
            kernel = getattr(layer, "kernel_size", ())
            axis_count = 2 + len(kernel) if kernel or hasattr(layer, "in_features") else 1
            for name, tensor in (layer._parameters | layer._buffers).items():
                if is_lazy(tensor):
                    tensor.materialize((0,) * (axis_count if name == "weight" else 1))
            for hook in ("_initialize_hook", "_load_hook"):
                vars(layer).pop(hook).remove()
            layer.__class__ = layer.cls_to_become or type(layer)


def _materialise_meta_tensors(model: nn.Module) -> None:
    """Allocate zeros. `to_empty` would untie tensors, and leave unsaved buffers uninitialised."""
    materialised: dict[Tensor, Tensor] = {}
    for path, layer in model.named_modules():
        for name, tensor in (vars(layer) | layer._parameters | layer._buffers).items():
            if not (isinstance(tensor, Tensor) and tensor.is_meta):
                continue
            if name in vars(layer) or name in layer._non_persistent_buffers_set:
                raise ValueError(
                    f"the model's {f'{path}.{name}'.lstrip('.')!r} is on the meta device and is "
                    "not saved in checkpoints; build the model on the CPU"
                )
            zeros = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
            if isinstance(tensor, nn.Parameter):
                zeros = nn.Parameter(zeros, tensor.requires_grad)
            setattr(layer, name, materialised.setdefault(tensor, zeros))
