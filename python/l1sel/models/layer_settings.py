"""Updates a layer's size attributes after its tensors have been narrowed."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from l1sel.models.adapters.huggingface.modeling import is_transposed_linear
from l1sel.models.multihead_attention import update_attention_sizes

# What the attention modules of Hugging Face, timm and others call their head count and width.
HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "num_attention_heads", "heads")
KEY_VALUE_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head")
HEAD_WIDTHS = ("all_head_size", "attn_dim", "inner_dim", "dim", "embed_dim", "split_size")


def update_head_count(attention: nn.Module, before: int, after: int) -> None:
    """Scale the head counts and widths of `attention` from `before` units to `after`.

    A unit is a head, or a key-value head with the query heads that share it.
    """
    state, counts = vars(attention), HEAD_COUNTS + KEY_VALUE_HEAD_COUNTS
    numbers = {name: state[name] for name in counts + HEAD_WIDTHS if type(state.get(name)) is int}
    has_units = any(numbers[name] % before == 0 for name in numbers.keys() & counts)
    if has_units and not isinstance(attention, nn.MultiheadAttention):  # its tensors determine them
        state.update({name: n // before * after for name, n in numbers.items() if n % before == 0})


def update_group_count(layer: nn.Module) -> None:
    """Set the sizes of a grouped convolution or a GroupNorm that has lost whole groups."""
    if isinstance(layer, nn.GroupNorm):
        names, before = ["num_groups", "num_channels"], layer.num_channels
    elif isinstance(layer, _ConvNd) and layer.groups > 1:
        names = ["groups", "in_channels", "out_channels"]
        before = layer.in_channels if layer.transposed else layer.out_channels
    else:
        return
    state = vars(layer)
    state.update({name: state[name] * len(layer.weight) // before for name in names})


def update_layer_sizes(layer: nn.Module) -> bool:
    """Set the sizes of `layer` from its tensors. Return False if those do not determine them."""
    tensors = {**layer._parameters, **layer._buffers}
    shapes = {key: t.shape for key, t in tensors.items() if t is not None and t.ndim}
    weight = shapes.get("weight") or next(iter(shapes.values()))
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = weight
        return shapes.get("bias", weight[:1]) == weight[:1]
    if isinstance(layer, _ConvNd):
        is_updated = _update_convolution(layer, weight)
        return is_updated and shapes.get("bias") in (None, (layer.out_channels,))
    if is_transposed_linear(layer):
        vars(layer).update(nx=weight[0], nf=weight[1])
        return shapes.get("bias") == weight[1:]
    if isinstance(layer, nn.MultiheadAttention):
        return update_attention_sizes(layer)
    if isinstance(layer, nn.Embedding):
        layer.num_embeddings, layer.embedding_dim = weight
    elif isinstance(layer, _NormBase):
        layer.num_features = weight[0]
    elif isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        layer.normalized_shape = tuple(weight)
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = weight[0]
    elif isinstance(layer, nn.GroupNorm) and layer.num_groups == 1:
        layer.num_channels = weight[0]
    else:
        return False
    return len(set(shapes.values())) == 1


def _update_convolution(layer: _ConvNd, weight: torch.Size) -> bool:
    if weight[2:] != layer.kernel_size:
        return False
    if layer.groups > 1:
        # Only a depthwise layer shows how many of its groups are left.
        if not (layer.groups == layer.in_channels == layer.out_channels and weight[1] == 1):
            return False
        layer.groups = weight[0]
    sizes = weight[0], weight[1] * layer.groups
    layer.out_channels, layer.in_channels = sizes[::-1] if layer.transposed else sizes
    return True
