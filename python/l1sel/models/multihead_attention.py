"""nn.MultiheadAttention with fewer heads. torch's own needs heads that span `embed_dim`."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import wrap_torch_function


# The tracer records each of these two functions as one step.
@wrap_torch_function(lambda input, weight, *_: (input, weight))
def project_input(
    input: Tensor, weight: Tensor, bias: Tensor | None, part: int, packed: bool
) -> Tensor:
    """Return the queries, keys or values, by `part`. Biases and `packed` weights are stacked."""
    bias = None if bias is None else bias.chunk(3)[part]
    return functional.linear(input, weight.chunk(3)[part] if packed else weight, bias)


@wrap_torch_function(lambda query, key, value, *_: (query, key, value))
def attend_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_count: int,
    mask: Tensor | None,
    dropout: float,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the context of (tokens, rows, width) projections, and perhaps each head's weights."""
    query, key, value = (
        x.unflatten(-1, (head_count, -1)).movedim(0, -2) for x in (query, key, value)
    )
    weights = None
    if need_weights:
        scores = query @ key.mT * query.shape[-1] ** -0.5
        weights = (scores if mask is None else scores + mask).softmax(-1)
        context = (weights := functional.dropout(weights, dropout)) @ value
    else:
        context = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
    return context.movedim(-2, 0).flatten(-2), weights


class NarrowMultiheadAttention(nn.MultiheadAttention):
    """Has the parameters and the call signature of its base class, and any number of heads."""

    @property
    def _qkv_same_embed_dim(self) -> bool:
        return False  # keeps nn.TransformerEncoderLayer from its fused kernel

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # only a hint about `attn_mask`
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested:
            return self._attend_nested(query), None
        swaps_axes, packed = self.batch_first and query.ndim == 3, self.in_proj_weight is not None
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        inputs = [x.transpose(0, 1) if swaps_axes else x for x in (query, key, value)]
        projected = [
            project_input(x, self.in_proj_weight if packed else w, self.in_proj_bias, part, packed)
            for part, (x, w) in enumerate(zip(inputs, separate, strict=True))
        ]
        mask = None if attn_mask is None else _to_additive(attn_mask, query)
        if mask is not None and mask.ndim == query.ndim == 3:
            mask = mask.unflatten(0, (-1, self.num_heads))
        if key_padding_mask is not None:
            padding = _to_additive(key_padding_mask, query)[..., None, None, :]
            mask = padding if mask is None else mask + padding
        dropout = self.dropout if self.training else 0.0
        context, weights = attend_heads(*projected, self.num_heads, mask, dropout, need_weights)
        output = functional.linear(context, self.out_proj.weight, self.out_proj.bias)
        if weights is not None and average_attn_weights:
            weights = weights.mean(-3)
        return output.transpose(0, 1) if swaps_axes else output, weights

    def _attend_nested(self, x: Tensor) -> Tensor:
        """Run self-attention on the nested tensor into which nn.TransformerEncoder packs rows."""
        lengths, padded = [len(row) for row in x.unbind()], x.to_padded_tensor(0.0)
        is_padding = torch.arange(padded.shape[1]) >= torch.tensor(lengths)[:, None]
        output, _ = self.forward(padded, padded, padded, is_padding.to(x.device), False)
        rows = [row[:length] for row, length in zip(output, lengths, strict=True)]
        return torch.nested.as_nested_tensor(rows)


def update_attention_sizes(layer: nn.MultiheadAttention) -> bool:
    """Set the head count of `layer` from its tensors. Return False if they are not whole heads."""
    embed_dim, width = layer.out_proj.weight.shape
    is_stock = type(layer) in (nn.MultiheadAttention, NarrowMultiheadAttention)
    if not is_stock or embed_dim != layer.embed_dim or width % layer.head_dim:
        return False
    if width < embed_dim:
        layer.__class__, layer.num_heads = NarrowMultiheadAttention, width // layer.head_dim
    return True


def _to_additive(mask: Tensor, query: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=query.dtype).masked_fill(mask, -torch.inf)
