"""The examples' architectures, and a typical pruning function that produces their checkpoints."""

import copy

import torch
from torch import nn
from torch.nn.utils import prune


class MLPNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = nn.Linear(784, 40, bias=False)
        self.fc2 = nn.Linear(40, 20, bias=False)
        self.fc3 = nn.Linear(20, 10, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu()).log_softmax(1)


def build_regressor() -> nn.Module:
    """Return an MLP that starts with BatchNorm, so that it accepts unscaled columns."""
    layers = nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 20), nn.ReLU(), nn.Linear(20, 1)
    return nn.Sequential(nn.BatchNorm1d(8), *layers)


def prune_copy(dense: nn.Module, sparsity: float, noise: float = 0) -> nn.Module:
    """Prune each layer by magnitude, with log-normal `noise`. The masks stay attached."""
    model = copy.deepcopy(dense)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            scores = layer.weight.detach() * (noise * torch.randn_like(layer.weight)).exp()
            prune.l1_unstructured(layer, "weight", sparsity, importance_scores=scores)
    return model
