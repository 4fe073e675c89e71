"""Skips the tokens that cannot affect a transformer's head, in its linear layers."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.models.adapters.huggingface.masks import MASK_KEY, get_sequence_lengths
from l1sel.models.cloning import weight_sharing_copy
from l1sel.models.errors import CandidateError
from l1sel.models.head import is_close

FeatureFunction = Callable[[nn.Module, Inputs], Tensor]
Linear = Callable[[Tensor], Tensor]


class TokenLayers(NamedTuple):
    """The names of linear layers that read one vector per token."""

    padded: tuple[str, ...] = ()  # those that can leave out the padding
    first: tuple[str, ...] = ()  # those of which the head reads only the first token


def find_token_layers(
    model: nn.Module, get_features: FeatureFunction, probe: Inputs, paddings: Sequence[Inputs]
) -> TokenLayers:
    """Return the layers that can skip tokens. `paddings` comes from `find_ignored_paddings`."""

    def preserves_features(layers: TokenLayers) -> bool:
        try:
            return is_close(get_features(copy_with_token_skipping(model, layers), probe), expected)
        except CandidateError:
            return False

    names = list(_record_token_shapes(model, get_features, probe))
    if not names:
        return TokenLayers()
    expected, layers = get_features(model, probe), TokenLayers()
    while names and preserves_features(TokenLayers(first=(names[-1], *layers.first))):
        layers = TokenLayers(first=(names.pop(), *layers.first))
    # At one width, another axis could be as long as the sentences by chance.
    traces = [(_record_token_shapes(model, get_features, x), x[MASK_KEY].shape) for x in paddings]
    padded = (name for name in names if all(shapes.get(name) == shape for shapes, shape in traces))
    extended = layers._replace(padded=tuple(padded))
    return extended if traces and preserves_features(extended) else layers


def copy_with_token_skipping(model: nn.Module, layers: TokenLayers) -> nn.Module:
    """Return a copy that skips tokens. Those after the first become NaN, to expose any use."""
    clone, skipper = weight_sharing_copy(model, forward_only=True), _PaddingSkipper()
    if layers.padded:
        clone.register_forward_pre_hook(skipper.record_mask, with_kwargs=True)
    forwards = (layers.padded, skipper.forward_unpadded), (layers.first, _forward_first_token)
    for names, forward in forwards:
        for name in names:
            layer: Any = clone.get_submodule(name)
            # A bound method would make a cycle, which keeps the weights until a collection.
            linear = partial(nn.functional.linear, weight=layer.weight, bias=layer.bias)
            layer.forward = partial(forward, linear)
    return clone


def _record_token_shapes(
    model: nn.Module, get_features: FeatureFunction, inputs: Inputs
) -> dict[str, torch.Size]:
    """Return the (rows, tokens) of each plain linear layer with a 3-D input, in call order."""
    shapes = {}

    def record_shape(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args and args[0].ndim == 3 and not args[0].is_nested:
            shapes[name] = args[0].shape[:2]

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            if type(layer).forward is nn.Linear.forward:
                hooks.enter_context(layer.register_forward_pre_hook(partial(record_shape, name)))
        get_features(model, inputs)
    return shapes


def _forward_first_token(layer: Linear, x: Tensor) -> Tensor:
    first = layer(x[..., :1, :])
    return nn.functional.pad(first, (0, 0, 0, x.shape[-2] - 1), value=torch.nan)


class _PaddingSkipper:
    """Runs linear layers on the unpadded tokens of the current batch."""

    shape: torch.Size | None = None

    def record_mask(self, _: nn.Module, __: Any, inputs: Any) -> None:
        self.shape = None
        if get_sequence_lengths(inputs) is not None and not inputs[MASK_KEY].all():
            mask = inputs[MASK_KEY]
            self.shape, self.token_indices = mask.shape, mask.flatten().nonzero()[:, 0]
            # Padding repeats the token before it, which is as good as any other finite value.
            self.scatter_indices = mask.bool().flatten().cumsum(0) - 1

    def forward_unpadded(self, layer: Linear, x: Tensor) -> Tensor:
        if x.shape[:-1] != self.shape:
            return layer(x)
        outputs = layer(x.flatten(0, 1).index_select(0, self.token_indices))
        return outputs.index_select(0, self.scatter_indices).unflatten(0, self.shape)
