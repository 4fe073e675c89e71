"""`select` on pools of accurate, nearly tied networks, against a plain evaluation loop."""

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import l1sel
from bench.common import pretrained
from bench.common.timing import create_data_parser, measure_seconds, print_table
from l1sel.selection.feature_extraction import FeatureExtractor
from tests.helpers.networks import load_network, load_rows, make_random_pool, prune_copy

Batches = list[tuple[dict[str, Tensor] | Tensor, Tensor]]
Pool = tuple[list[nn.Module], Any, Any]  # candidates, rows to select on, and test rows
SCORE_NOISE = 0.3  # the standard deviation of the noise on each weight's log score


def make_pool_loader(name: str, sparsity: float, size: int) -> Callable[[Path], Pool]:
    """Return a loader of `size` copies of the network `name`, pruned by noisy magnitude."""

    def load_pool(data_directory: Path) -> Pool:
        dense = load_network(data_directory, name)
        pool = [prune_copy(dense, sparsity, seed, SCORE_NOISE) for seed in range(size)]
        return pool, load_rows(data_directory, name), load_rows(data_directory, name, "test")

    return load_pool


def _load_random_pool(data_directory: Path) -> Pool:
    pool = make_random_pool(load_network(data_directory, "resnet20"))
    return pool, load_rows(data_directory, "resnet20"), None


def _make_resnet18_loader(size: int) -> Callable[[Path], Pool]:
    def load_pool(data_directory: Path) -> Pool:
        dense, sparsities = pretrained.load_resnet18(), np.linspace(0.25, 0.5, size)
        splits = [pretrained.load_photos(data_directory, split) for split in ("train", "test")]
        photos = tuple(torch.cat(parts) for parts in zip(*splits, strict=True))
        pool = [prune_copy(dense, s, seed, SCORE_NOISE) for seed, s in enumerate(sparsities)]
        return pool, photos, None

    return load_pool


def _load_distilbert_pool(data_directory: Path) -> Pool:
    """Return eight copies pruned by 20 to 55 %, and four without one or two of the six layers."""
    dense, pool = pretrained.load_distilbert(), []
    for seed, sparsity in enumerate(np.linspace(0.2, 0.55, 8)):
        pool.append(prune_copy(dense, sparsity, seed, SCORE_NOISE))
    for dropped in ([1], [3], [1, 3], [2, 4]):
        model = copy.deepcopy(dense)
        layers = model.distilbert.transformer.layer
        for index in reversed(dropped):
            del layers[index]
        model.config.n_layers = len(layers)
        pool.append(model)
    train, test = (pretrained.load_sentences(data_directory, split) for split in ("test", "dev"))
    return pool, train, test


POOLS = {
    "mlpnet-70": make_pool_loader("mlpnet", 0.7, 40),
    "mlpnet-80": make_pool_loader("mlpnet", 0.8, 40),
    "mlpnet-90": make_pool_loader("mlpnet", 0.9, 40),
    **{
        f"mlpnet-{sparsity}-{size}": make_pool_loader("mlpnet", sparsity / 100, size)
        for sparsity in (70, 80)
        for size in (200, 600, 1000)
    },
    "resnet20-200": make_pool_loader("resnet20", 0.5, 200),
    "resnet20-random": _load_random_pool,
    "resnet20": make_pool_loader("resnet20", 0.5, 30),
    "resnet18": _make_resnet18_loader(12),
    "resnet18-two": _make_resnet18_loader(2),
    "distilbert": _load_distilbert_pool,
}


@torch.inference_mode()
def compute_total_loss(model: nn.Module, batches: Batches) -> float:
    total = 0.0
    for x, y in batches:
        logits = model(x) if isinstance(x, Tensor) else model(**x).logits
        total += cross_entropy(logits, y, reduction="sum")
    return float(total)


def make_fastest_loop(
    data_directory: Path, pool: list[nn.Module], data: Any
) -> Callable[[nn.Module], float]:
    """Return a loss function with the fastest batch size and image layout, and sorted sentences."""
    variants: list[tuple[Batches, Callable[[nn.Module], nn.Module]]] = []
    if isinstance(data, list):
        for size in (16, 32, 64):
            batches = pretrained.load_sentences(data_directory, "test", batch_size=size)
            pairs = [(batch, batch.pop("labels")) for batch in batches]
            variants.append((pairs, lambda model: model))
    else:
        x, y = data
        sizes = [250, 1000, 2500, len(y)] if x.ndim < 4 else [8, 16, 32, 64, 128]
        for layout in [torch.contiguous_format, torch.channels_last][: 1 + (x.ndim == 4)]:
            rows = x.contiguous(memory_format=layout)

            def convert_layout(model: nn.Module, layout: Any = layout) -> nn.Module:
                contiguous = layout == torch.contiguous_format
                return model if contiguous else copy.deepcopy(model).to(memory_format=layout)

            variants += [
                (list(zip(rows.split(n), y.split(n), strict=True)), convert_layout) for n in sizes
            ]

    def time_per_row(variant: tuple[Batches, Callable]) -> float:
        batches, prepare = variant
        model = prepare(pool[0])
        size, middle = len(batches[0][1]), len(batches) // 2
        radius = len(batches) if size > 128 else max(1, 64 // size)
        sample = batches[max(0, middle - radius) : middle + radius]
        seconds, _ = measure_seconds(lambda: compute_total_loss(model, sample), 0.3)
        return seconds / sum(len(y) for _, y in sample)

    batches, prepare = min(variants, key=time_per_row)
    return lambda model: compute_total_loss(prepare(model), batches)


def _run_select(pool: list[nn.Module], data: Any, **options: Any) -> tuple[l1sel.Selection, float]:
    """Return the selection, and the fraction of its time spent in forward passes."""
    durations, original = [], FeatureExtractor.get_features

    def run_with_timing(*arguments: Any) -> Tensor:
        start, features = time.perf_counter(), original(*arguments)
        durations.append(time.perf_counter() - start)
        return features

    with patch.object(FeatureExtractor, original.__name__, run_with_timing):
        result = l1sel.select(pool, data, **options)
    return result, sum(durations) / result.seconds


def measure_pool(
    data_directory: Path, name: str, seed_count: int, stride: int, refit: bool
) -> dict[str, str]:
    pool, data, test = POOLS[name](data_directory)
    evaluate = make_fastest_loop(data_directory, pool, data)
    timed_models = pool[stride // 2 :: stride]
    loop_seconds, losses = measure_seconds(lambda: [evaluate(model) for model in timed_models], 1.5)
    loop_seconds *= len(pool) / len(timed_models)
    runs = [
        measure_seconds(lambda s=seed: _run_select(pool, data, seed=s, refit=refit))
        for seed in range(seed_count)
    ]
    seconds = np.mean([elapsed for elapsed, _ in runs])
    results, forward_fractions = zip(*(outcome for _, outcome in runs), strict=True)
    fractions = [result.candidate_rows / (len(pool) * result.rows) for result in results]
    row = {
        "pool": name,
        "loop s": f"{loop_seconds:.3g}",
        "l1sel s": f"{seconds:.3g}",
        "ratio": f"{loop_seconds / seconds:.1f}x",
        "rows": f"{np.mean(fractions):.0%} ({min(fractions):.0%} to {max(fractions):.0%})",
        "in forward passes": f"{np.mean(forward_fractions):.0%}",
        "winners": " ".join(str(result.winner) for result in results),
    }
    if test is not None and stride == 1:
        loop_accuracy = pretrained.measure_accuracy(pool[np.argmin(losses)], test)
        accuracies = [pretrained.measure_accuracy(result.model, test) for result in results]
        row["test accuracy, loop"] = f"{loop_accuracy:.2f}"
        row["l1sel"] = f"{np.mean(accuracies):.2f}"
    return row


if __name__ == "__main__":
    parser = create_data_parser(__doc__)
    parser.add_argument("--pools", nargs="+", default=list(POOLS), choices=list(POOLS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--every", type=int, default=1, help="time the loop on every Nth model")
    parser.add_argument("--as-is", action="store_true", help="do not refit the heads")
    arguments = parser.parse_args()
    options = arguments.seeds, arguments.every, not arguments.as_is
    for name in arguments.pools:
        print_table([measure_pool(arguments.data, name, *options)])
