"""Restores the weight norm that a Hugging Face class declares, and that l1sel has baked in."""

from typing import Any

from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from l1sel.models.adapters.huggingface.weights import find_weight_norms
from l1sel.models.cloning import weight_sharing_copy


def restore_weight_norm(model: nn.Module) -> nn.Module:
    """Return `model`, or an equivalent copy with the tensor names that `from_pretrained` reads."""
    if not (declared := find_weight_norms(model)):
        return model
    model = weight_sharing_copy(model)
    for layer_name, tensor_name, dimension in declared:
        layer: Any = weight_norm(model.get_submodule(layer_name), tensor_name, dimension)
        parts = layer.parametrizations[tensor_name]
        # A slice of zeros has length 0, and needs some direction to avoid 0 / 0.
        parts.original1 = nn.Parameter(parts.original1.masked_fill(parts.original0 == 0, 1))
    return model
