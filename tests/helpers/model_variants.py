"""Output wrappers, pruning masks, and small token models."""

import copy

import torch
from torch import nn
from torch.nn.utils import prune


class OutputWrapper(nn.Module):
    """Applies the function `after` to the output of `net`."""

    def __init__(self, net, after):
        super().__init__()
        self.net, self.after = net, after

    def forward(self, x):
        return self.after(self.net(x))


class MaskParametrization(nn.Module):
    """A parametrization that multiplies a weight by `mask`."""

    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, weight):
        return weight * self.mask


def copy_with_masks(model, apply=prune.custom_from_mask):
    """Return an equivalent copy whose zero weights become ones under masks attached by `apply`."""
    model = copy.deepcopy(model)
    for layer in list(model.modules()):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.ndim > 1:
                mask = weight != 0
                weight.data += ~mask
                apply(layer, name, mask)
    return model


class Tagger(nn.Module):
    """Returns logits for each token."""

    def __init__(self, outputs=3):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 12), nn.Linear(12, outputs)

    def forward(self, input_ids):
        return self.head(self.embedding(input_ids).tanh())


class TextClassifier(Tagger):
    """Returns logits for each sequence, with the signature and output of a Hugging Face model."""

    def forward(self, input_ids=None, attention_mask=None, labels=None):
        states = self.embedding(input_ids) * attention_mask[..., None]
        pooled = states.sum(1) / attention_mask.sum(1, keepdim=True)
        return {"logits": self.head(torch.tanh(pooled))}
