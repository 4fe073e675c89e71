"""Networks, correlated inputs and an output error, for tests of layerwise reconstruction."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.helpers.networks import BasicBlock, prune_copy


def make_correlated_inputs(*shape):
    """Return random inputs of `shape` whose channels have rank 3, plus noise."""
    row_count, width, *spatial_shape = shape
    x = torch.randn(row_count, *spatial_shape, 3) @ torch.randn(3, width) + 0.1 * torch.randn(
        row_count, *spatial_shape, width
    )
    return x.movedim(-1, 1).contiguous() + 0.5


def compute_output_error(model, dense, x):
    """Return the mean squared difference between the outputs of `model` and `dense` on `x`."""
    return float((model(x) - dense(x)).square().mean())


def build_mlp(*widths):
    pairs = itertools.pairwise(widths)
    layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


def make_resnet_and_inputs(blocks=1):
    """Return a small ResNet with calibrated BatchNorm statistics, and 400 images for it."""
    stem = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)]
    body = [*(BasicBlock(8, 8) for _ in range(blocks)), BasicBlock(8, 16)]
    dense = nn.Sequential(*stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    x = functional.interpolate(make_correlated_inputs(400, 3, 2, 2), 8, mode="bilinear")
    torch.optim.swa_utils.update_bn([x], dense)
    for module in dense.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.5)
            module.bias.normal_(0, 0.3)
    return dense.eval(), x


def build_tiny_transformer(name):
    transformers = pytest.importorskip("transformers")
    if name == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=12, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
    else:
        config = transformers.DistilBertConfig(
            vocab_size=12, dim=32, n_layers=2, n_heads=2, hidden_dim=48
        )
    config.initializer_range = 0.1
    return transformers.AutoModel.from_config(config).eval()


def make_token_batch(rows, length):
    """Return random token IDs, and an attention mask of random lengths."""
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    return {"input_ids": torch.randint(12, (rows, length)), "attention_mask": mask.long()}


class ReusedLayerNet(nn.Module):
    """Has a layer that runs twice and a GRU, neither of which can be refitted."""

    def __init__(self):
        super().__init__()
        self.twice, self.recurrent, self.last = nn.Linear(6, 6), nn.GRU(6, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.last(self.recurrent(self.twice(self.twice(x)))[0])


def make_repair_case():
    """Return the dense network, two pruned copies, `(x, y)` to select on, and test inputs."""
    dense, x = (
        build_mlp(24, 30, 1).requires_grad_(False),
        2 * torch.randn(1100, 8) @ torch.randn(8, 24),
    )
    pool = [prune_copy(dense, 0.6, seed) for seed in range(2)]
    return dense, pool, (x[:600], dense(x[:600])[:, 0]), x[600:]
