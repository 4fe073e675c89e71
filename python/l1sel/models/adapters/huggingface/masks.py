"""Attention masks: (rows, tokens) tensors that hold 0 for padding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from l1sel.data.rows import MASK_KEY as MASK_KEY
from l1sel.data.rows import get_attention_mask as get_attention_mask

# These branch on a mask's values only to choose between kernels with equal results.
MASK_DISPATCH_MODULES = (
    "transformers.masking_utils",
    "transformers.modeling_attn_mask_utils",
    "transformers.integrations.sdpa_attention",
)


def get_sequence_lengths(inputs: Mapping[Any, Tensor]) -> Tensor | None:
    """Return each row's token count; None unless all inputs are right-padded under one mask."""
    mask = get_attention_mask(inputs)
    if mask is None or any(x.shape != mask.shape for x in inputs.values()):
        return None
    lengths = mask.bool().sum(1)
    expected = torch.arange(mask.shape[1], device=mask.device) < lengths[:, None]
    return lengths.cpu() if torch.equal(mask.bool(), expected) and lengths.all() else None
