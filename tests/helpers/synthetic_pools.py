"""Generators of feature pools and network pools that are hard for the race.

Each takes a row count and a candidate count, and draws from torch's global generator.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

FeaturePool = tuple[list[Tensor], Tensor]


def _make_classification(
    row_count: int, width: int = 12, classes: int = 5
) -> tuple[Tensor, Tensor]:
    latent = torch.randn(row_count, width)
    logits = latent @ torch.randn(width, classes) * 2.5 / width**0.5
    return latent, torch.multinomial(logits.softmax(1), 1)[:, 0]


def _make_regression(row_count: int, noise: Tensor, width: int = 12) -> tuple[Tensor, Tensor]:
    latent = torch.randn(row_count, width)
    return latent, latent @ torch.randn(width) / width**0.5 + 0.7 * noise


def _make_noisy_copies(latent: Tensor, noise_scales: Tensor) -> list[Tensor]:
    shuffled = noise_scales[torch.randperm(len(noise_scales))]
    return [latent + scale * torch.randn_like(latent) for scale in shuffled]


def make_near_ties(row_count: int, size: int) -> FeaturePool:
    latent, y = _make_classification(row_count)
    return _make_noisy_copies(latent, torch.linspace(0.25, 0.32, size)), y


def make_narrow_lead(row_count: int, size: int) -> FeaturePool:
    """The hardest case: one candidate leads all others by little more than the tolerance."""
    latent, y = _make_classification(row_count)
    return _make_noisy_copies(latent, torch.tensor([0.26] + [0.32] * (size - 1))), y


def make_heavy_tails(row_count: int, size: int) -> FeaturePool:
    latent, y = _make_regression(row_count, torch.distributions.StudentT(2.5).sample((row_count,)))
    return _make_noisy_copies(latent, torch.linspace(0.2, 0.7, size)), y


def make_rare_faults(row_count: int, size: int) -> FeaturePool:
    """Half of the candidates are better on most rows, and have a large error on one row in 200."""
    latent, y = _make_regression(row_count, torch.randn(row_count))
    pool = _make_noisy_copies(latent, torch.linspace(0.3, 0.4, size - size // 2))
    for features in _make_noisy_copies(latent, torch.linspace(0.1, 0.3, size // 2)):
        pool.append(features + 6 * torch.randn_like(latent) * (torch.rand(row_count, 1) < 0.005))
    return pool, y


def make_sorted_rows(row_count: int, size: int) -> FeaturePool:
    latent, y = _make_classification(row_count)
    order = y.argsort()
    return _make_noisy_copies(latent[order], torch.linspace(0.2, 0.7, size)), y[order]


def _vary_widths(latent: Tensor, size: int) -> list[Tensor]:
    """Wide candidates have the lowest training loss and the highest validation loss."""
    pool = []
    for features in _make_noisy_copies(latent, torch.linspace(0.2, 0.6, size)):
        dropped_count, noise_width = int(torch.randint(8, ())), 3 ** int(torch.randint(6, ()))
        pool.append(
            torch.cat([features[:, dropped_count:], torch.randn(len(latent), noise_width)], 1)
        )
    return pool


def make_mixed_widths(row_count: int, size: int) -> FeaturePool:
    latent, y = _make_classification(row_count, 32)
    return _vary_widths(latent, size), y


def make_mixed_widths_regression(row_count: int, size: int) -> FeaturePool:
    latent, y = _make_regression(row_count, torch.randn(row_count), 32)
    return _vary_widths(latent, size), y


def make_diffuse_signal(row_count: int, size: int) -> FeaturePool:
    """The best candidate spreads its signal over 60 features, and needs many rows to fit it."""
    latent, y = _make_classification(row_count, 60)
    coarse = latent @ torch.linalg.lstsq(latent, torch.nn.functional.one_hot(y).float()).solution
    return [
        *_make_noisy_copies(coarse / coarse.std(), torch.linspace(0.35, 0.6, size - 1)),
        latent,
    ], y


FEATURE_POOLS: dict[str, Callable[[int, int], FeaturePool]] = {
    "near ties": make_near_ties,
    "narrow lead": make_narrow_lead,
    "heavy tails": make_heavy_tails,
    "rare faults": make_rare_faults,
    "sorted rows": make_sorted_rows,
    "mixed widths": make_mixed_widths,
    "mixed widths regression": make_mixed_widths_regression,
    "diffuse signal": make_diffuse_signal,
}


NetworkPool = tuple[list[nn.Module], tuple[Tensor, Tensor]]


def _make_identical_networks(row_count: int, size: int) -> tuple[list[nn.Module], Tensor, Tensor]:
    """Return copies of a confident classifier, inputs, and labels sampled from its outputs."""
    dense = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 5)).requires_grad_(False)
    dense[2].weight.mul_(50)
    x = torch.randn(row_count, 12)
    return [copy.deepcopy(dense) for _ in range(size)], x, dense(x).softmax(1).multinomial(1)[:, 0]


def _perturb_weights(layers: list[nn.Module], low: float, high: float) -> None:
    noise_scales = torch.linspace(low, high, len(layers))[torch.randperm(len(layers))]
    for layer, scale in zip(layers, noise_scales, strict=True):
        layer.weight.mul_(1 + scale * torch.randn_like(layer.weight))


def make_intact_heads(row_count: int, size: int) -> NetworkPool:
    pool, x, y = _make_identical_networks(row_count, size)
    _perturb_weights([model[0] for model in pool], 0.02, 0.15)
    return pool, (x, y)


def make_perturbed_heads(row_count: int, size: int) -> NetworkPool:
    """The best features come with the worst heads."""
    pool, x, y = _make_identical_networks(row_count, size)
    _perturb_weights([model[0] for model in pool[: size // 2]], 0.2, 0.3)
    _perturb_weights([model[2] for model in pool[size // 2 :]], 0.2, 0.6)
    return pool, (x, y)


def make_faults_on_easy_rows(row_count: int, size: int) -> NetworkPool:
    """Half of the candidates are exact on most rows, and fail on one easy row in 200."""
    pool, x, y = _make_identical_networks(row_count, size)
    _perturb_weights([model[0] for model in pool[: size // 2]], 0.1, 0.15)
    for model in pool[size // 2 :]:
        model.insert(0, _RareSignFlip(nn.functional.normalize(torch.randn(12), dim=0)))
    return pool, (x, y)


class _RareSignFlip(nn.Module):
    """Negates the rows that lie beyond the 99.5th percentile along `direction`."""

    def __init__(self, direction: Tensor) -> None:
        super().__init__()
        self.register_buffer("direction", direction)

    def forward(self, x: Tensor) -> Tensor:
        return x.where((x @ self.direction < 2.58)[:, None], -x)


NETWORK_POOLS: dict[str, Callable[[int, int], NetworkPool]] = {
    "sound heads": make_intact_heads,
    "mendable heads": make_perturbed_heads,
    "faults on easy rows": make_faults_on_easy_rows,
}
