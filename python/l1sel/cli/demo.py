"""`l1sel demo`: trains, prunes and selects on scikit-learn's bundled digits."""

import copy
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.utils import prune

from l1sel.api.select import select


def run_demo(echo: Callable[[str], object]) -> None:
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = torch.tensor(images / 16).float()[order], torch.tensor(labels)[order]

    echo("Training a 64-96-32-10 network on 500 handwritten digits.")
    dense = _train_model(x[:500], y[:500])
    echo("Pruning it to 80 % in 60 ways, and selecting on the other 1,297 digits.\n")
    pool = {
        f"noise {noise:g}, seed {seed}": _prune_copy(dense, 0.8, noise)
        for noise in (0.3, 1, 3)
        for seed in range(20)
    }
    echo(str(select(pool, (x[500:], y[500:]), holdout=0.25)))


def _train_model(x: Tensor, y: Tensor) -> nn.Module:
    model = nn.Sequential(
        nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32), nn.ReLU(), nn.Linear(32, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def _prune_copy(dense: nn.Module, sparsity: float, noise: float) -> nn.Module:
    """Return a copy pruned by magnitude, with log-normal `noise` on the scores."""
    model = copy.deepcopy(dense)
    scores = {
        (layer, "weight"): layer.weight.detach() * (noise * torch.randn_like(layer.weight)).exp()
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
    }
    prune.global_unstructured(list(scores), prune.L1Unstructured, scores, amount=sparsity)
    return model
