"""Features that Experiments 1 and 2 extract once and share between selectors."""

import argparse
import hashlib
import itertools
import time
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from bench.common.timing import create_data_parser, measure_seconds
from l1sel import Selection
from l1sel.execution.batchnorm_folding import generate_rewrites
from tests.helpers.networks import extract_features


def create_experiment_parser(description: str | None, pools: list[str]) -> argparse.ArgumentParser:
    parser = create_data_parser(description)
    parser.add_argument("--pools", nargs="+", default=pools, choices=pools)
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 1000), metavar="COUNT")
    parser.add_argument("--quick", action="store_true", help="fewer candidates and rows")
    parser.add_argument("--work", type=Path, help="a directory that caches features between runs")
    return parser


class FeatureExtractor:
    """Runs networks of one architecture over `x`, with the fastest settings that it finds.

    These include the BatchNorm folding of `select`, so that no other selector is at a disadvantage.
    """

    def __init__(self, x: Tensor, cache_directory: Path | None) -> None:
        self.x, self.cache_directory = x, cache_directory
        self.digest = hashlib.sha256(x.contiguous().numpy())
        self.settings: tuple[bool, int] | None = None  # whether to fold, and the batch size
        self.cache_hit_count = 0  # a hit reports the time of the run that cached it

    def __call__(self, model: nn.Module) -> tuple[Tensor, float]:
        """Return the model's features, and the seconds that their extraction took."""
        if self.cache_directory is None:
            return self._time_extraction(model)
        digest = self.digest.copy()
        digest.update(save(model.state_dict()))
        path = self.cache_directory / f"{digest.hexdigest()[:24]}.pt"
        if path.exists():
            self.cache_hit_count += 1
            return torch.load(path)
        result = self._time_extraction(model)
        self.cache_directory.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".part")
        torch.save(result, temporary_path)
        temporary_path.replace(path)
        return result

    def _time_extraction(self, model: nn.Module) -> tuple[Tensor, float]:
        self.settings = self.settings or self._find_fastest_settings(model)
        fold, batch_size = self.settings
        start = time.perf_counter()
        features = extract_features(self._prepare_model(model, fold), self.x, batch_size)
        return features, time.perf_counter() - start

    def _find_fastest_settings(self, model: nn.Module) -> tuple[bool, int]:
        convolutional = any(isinstance(module, nn.Conv2d) for module in model.modules())
        rows = self.x[: 512 if convolutional else 10_000]
        batch_sizes = [32, 64, 128] if convolutional else [500, 2000, 10_000]

        def time_settings(settings: tuple[bool, int]) -> float:
            fold, batch_size = settings
            prepared = self._prepare_model(model, fold)
            extract_features(
                prepared, rows[:batch_size], batch_size
            )  # a new shape's first pass is slow
            return measure_seconds(lambda: extract_features(prepared, rows, batch_size), 0.1)[0]

        return min(itertools.product({False, convolutional}, batch_sizes), key=time_settings)

    @torch.no_grad()
    def _prepare_model(self, model: nn.Module, fold: bool) -> nn.Module:
        return next(generate_rewrites(model, lambda copy: copy(self.x[:2]))) if fold else model


def get_head(model: nn.Module) -> nn.Linear:
    return [module for module in model.modules() if isinstance(module, nn.Linear)][-1]


def make_lookup_model(model: nn.Module, features: Tensor) -> nn.Module:
    """Return a model that maps row indices to the outputs of `model`, from stored `features`."""
    return nn.Sequential(nn.Embedding.from_pretrained(features), get_head(model))


def compute_mean_loss(result: Selection, features: Tensor, y: Tensor) -> float:
    """Return the mean loss of the selected head, computed without l1sel."""
    outputs = nn.functional.linear(features, result.weight, result.bias)
    loss = nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy
    return float(loss(outputs.double(), y))
