"""A model's prunable weights as one vector, and a model from such a vector."""

import torch
from torch import Tensor, nn

from l1sel.models.cloning import independent_copy
from l1sel.models.exclusion import require_modules
from l1sel.models.tensor_unpacking import is_additive, is_layer_weight
from l1sel.utils.arrays import get_working_dtype, require_finite

_NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def find_prunable_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights of linear, convolution, attention, recurrent and expert layers."""
    return {name: p.data for name, p in _find_matrices(model).items() if is_layer_weight(name, p)}


def _find_matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters with several axes that no embedding or normalisation layer holds."""
    others = {p for m in model.modules() if isinstance(m, _NOT_LINEAR) for p in m.parameters()}
    return {name: p for name, p in model.named_parameters() if p.ndim > 1 and p not in others}


class PrunableWeights:
    """The prunable weights of a copy of `source`, without those of the modules in `exclude`.

    Attributes:
        dense: all of them as one vector, on `device`.
        unrecognised: the names of other matrices, which may be weights but are not pruned.
    """

    def __init__(
        self, source: nn.Module, exclude: list[str], device: torch.device | str | None
    ) -> None:
        if not isinstance(source, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(source).__name__}")
        self.model = independent_copy(source)
        require_modules(self.model, exclude)
        excluded = {p for name in exclude for p in self.model.get_submodule(name).parameters()}
        self.excluded = {name for name, p in self.model.named_parameters() if p in excluded}
        prunable = find_prunable_weights(self.model)
        weights = {name: weight for name, weight in prunable.items() if name not in self.excluded}
        self.unrecognised = [
            name
            for name, parameter in _find_matrices(self.model).items()
            if parameter.squeeze().ndim > 1 and not is_additive(name)
            if name not in prunable and name not in self.excluded
        ]
        if not weights:
            raise ValueError("the model has no linear or convolution weights to prune")
        for name, weight in weights.items():
            require_finite(weight, f"the model's {name!r}")
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        self.sizes = [weight.numel() for weight in weights.values()]
        device = device or next(iter(weights.values())).device
        dtype = get_working_dtype(*(weight.dtype for weight in weights.values()))
        self.dense = torch.cat([weight.flatten().to(device, dtype) for weight in weights.values()])

    def split_vector(self, vector: Tensor) -> dict[str, Tensor]:
        parts = zip(self.shapes.items(), vector.split(self.sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    def restore_device(self, model: nn.Module) -> nn.Module:
        """Move a pruned `model` to the device of the original, and return it."""
        return model.to(next(self.model.parameters()).device)

    def build_model(self, vector: Tensor) -> nn.Module:
        """Return a copy with the weights in `vector`, and the original's dtypes and devices."""
        model = independent_copy(self.model)
        for name, value in self.split_vector(vector).items():
            require_finite(model.get_parameter(name).data.copy_(value), f"the pruned {name!r}")
        return model
