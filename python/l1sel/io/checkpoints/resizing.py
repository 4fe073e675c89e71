"""Updates a model's size attributes for tensors that are narrower than the factory's."""

import re

import torch
from torch import nn

from l1sel.models.adapters.huggingface.modeling import is_transposed_linear
from l1sel.models.layer_settings import HEAD_COUNTS, update_head_count, update_layer_sizes

# The names that attention modules give to the width of one head.
_HEAD_SIZES = ("attention_head_size", "head_dim", "dim_head", "head_size")
_ATTENTION = re.compile(r"^attention$|(self|cross|multi_?head).*att", re.IGNORECASE)

# By layer name, the shapes that the factory gave to those of its tensors that have changed.
OriginalShapes = dict[str, dict[str, torch.Size]]


def resize_layers(model: nn.Module, original_shapes: OriginalShapes) -> list[str]:
    """Update layers that already hold their new tensors. Return a note on any assumption."""
    for name, before in original_shapes.items():
        _resize_layer(name, model.get_submodule(name), before)
    owners = dict.fromkeys(name.rpartition(".")[0] for name in original_shapes if name)
    assumptions = {name: _resize_attention(name, model, original_shapes) for name in owners}
    assumed = {name: assumption for name, assumption in assumptions.items() if assumption}
    if not assumed:
        return []
    name, assumption = next(iter(assumed.items()))
    others = f", and likewise {len(assumed) - 1} more" if len(assumed) > 1 else ""
    return [
        "the file's attention is narrower than the model's, and shapes do not determine its "
        f"attention heads: {name!r} was read as {assumption}{others}. If that is wrong, pass a "
        "factory that builds it at this size, or the module itself"
    ]


def _resize_layer(name: str, layer: nn.Module, before: dict[str, torch.Size]) -> None:
    shapes = {key: getattr(layer, key).shape for key in before}
    state = vars(layer)
    if state.get("in_channels") == 0:  # a lazy convolution, whose groups are known
        weight = shapes["weight"]
        state["in_channels"] = weight[0] if state["transposed"] else weight[1] * state["groups"]
    elif not (
        all(len(shapes[key]) == len(before[key]) for key in before) and update_layer_sizes(layer)
    ):
        key, old = next(iter(before.items()))
        raise ValueError(
            f"the {key} of layer {name!r} is {tuple(shapes[key])} in the file and "
            f"{tuple(old)} in the model, and the shapes do not determine such a "
            f"{type(layer).__name__}; pass a factory that builds it at this size"
        )


def _resize_attention(name: str, model: nn.Module, original_shapes: OriginalShapes) -> str | None:
    """Return the assumption made, if any. Most pruners remove whole heads, so that is preferred."""
    attention = model.get_submodule(name)
    integers = {key: value for key, value in vars(attention).items() if type(value) is int}
    head_count = next((integers[key] for key in HEAD_COUNTS if key in integers), None)
    size_keys = [key for key in _HEAD_SIZES if key in integers]
    if not (head_count or size_keys or _ATTENTION.search(type(attention).__name__)):
        return None
    old, new = _get_query_widths(name, attention, original_shapes)
    if new == old or not old:
        return None
    if not head_count:
        return "whatever heads the forward pass derives"
    if head_count * new % old == 0:
        remaining = head_count * new // old
        update_head_count(attention, head_count, remaining)
        return f"{remaining} of its {head_count} heads"
    if new % head_count:
        raise ValueError(f"layer {name!r} is {new} wide, not a multiple of {head_count} heads")
    for key in (*size_keys, *integers.keys() & {"all_head_size", "attn_dim", "inner_dim"}):
        setattr(attention, key, integers[key] * new // old)
    return f"{head_count} narrower heads"


def _get_query_widths(
    name: str, attention: nn.Module, original_shapes: OriginalShapes
) -> tuple[int, int]:
    """Return the output width of the first projection, in the factory's model and now."""
    for child, layer in attention.named_children():
        if isinstance(weight := getattr(layer, "weight", None), torch.Tensor) and weight.ndim > 1:
            before = original_shapes.get(f"{name}.{child}".lstrip("."), {}).get(
                "weight", weight.shape
            )
            axis = 1 if is_transposed_linear(layer) else 0
            return before[axis], weight.shape[axis]
    return 0, 0
