"""Accuracy without retraining: `repair` and "layerwise" against other pruners, and their time."""

import argparse
import copy
import os
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

import l1sel
from bench.common.pretrained import (
    load_distilbert,
    load_photos,
    load_resnet18,
    load_sentences,
    measure_accuracy,
)
from bench.common.timing import create_data_parser, measure_seconds, print_table
from bench.paper.experiment3 import load_or_prune_pools
from tests.helpers.networks import load_network, load_rows


@dataclass(frozen=True)
class Case:
    row_count: int
    repaired: tuple[float, ...]  # the sparsities at which magnitude's zeros are repaired
    layerwise: tuple[float | str, ...]
    fisher_settings: dict[str, int] = field(default_factory=dict)  # M-FAC's and CHITA's settings


def make_fisher_settings(mfac_count: int, chita_count: int, batch_size: int) -> dict[str, int]:
    """Limit the gradient counts to about 8 GB. The defaults would need 23 to 86 GB."""
    sizes = {"mfac_gradients": mfac_count, "chita_gradients": chita_count}
    return sizes | {"mfac_batch": batch_size, "chita_batch": batch_size, "mfac_steps": 4}


CASES = {
    "mlpnet": Case(30_000, (0.95, 0.98), (0.95, 0.98)),
    "resnet20": Case(2000, (0.8, 0.9), (0.7, 0.8, 0.9)),
    "resnet18": Case(600, (0.6,), ("2:4",), make_fisher_settings(64, 150, 4)),
    "distilbert": Case(512, (), (0.7, "2:4"), make_fisher_settings(32, 48, 16)),
}
TIMING_ROW_COUNT = 1000


@cache
def load_case(data_directory: Path, name: str) -> tuple[nn.Module, Any, Any]:
    """Return the dense network, the training rows and the test rows."""
    if name == "distilbert":
        train = load_sentences(data_directory, "test")
        return load_distilbert(), train, load_sentences(data_directory, "dev")
    if name == "resnet18":
        return load_resnet18(), load_photos(data_directory), load_photos(data_directory, "test")
    train, test = (load_rows(data_directory, name, split, None) for split in ("train", "test"))
    return load_network(data_directory, name), train, test


def sample_inputs(data_directory: Path, name: str, row_count: int, seed: int) -> Any:
    """Return `row_count` random training inputs, without labels."""
    if name == "distilbert":
        batches = load_sentences(data_directory, "test", row_count, seed)
        return [{key: x for key, x in batch.items() if key != "labels"} for batch in batches]
    _, (x, _), _ = load_case(data_directory, name)
    x = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:row_count]]
    # Mirror images are added if there are fewer than `row_count` photos.
    return x if len(x) == row_count else torch.stack([x, x.flip(-1)], 1).flatten(0, 1)[:row_count]


def score_model(model: nn.Module, test: Any) -> float:
    return measure_accuracy(copy.deepcopy(model).to(memory_format=torch.channels_last), test)


def get_only_model(pool: dict[str, nn.Module]) -> nn.Module:
    (model,) = pool.values()
    return model


def prune_with_nncf(dense: nn.Module, x: Any, sparsity: float) -> nn.Module:
    """Global magnitude pruning, and BatchNorm adaptation on 60 batches of the same rows."""
    os.environ["NNCF_CI"] = "1"  # it would send usage statistics
    import nncf

    mode = nncf.PruneMode.UNSTRUCTURED_MAGNITUDE_GLOBAL
    example = x[:2] if isinstance(x, Tensor) else x[0]
    model = nncf.prune(copy.deepcopy(dense), mode, ratio=sparsity, examples_inputs=example)
    if any(isinstance(module, nn.BatchNorm2d) for module in dense.modules()):
        # The running statistics have a momentum of 0.1, so a small sample must be repeated.
        batches = (x.split(32) * 60)[:60]
        with torch.no_grad():
            nncf.batch_norm_adaptation(model, nncf.Dataset(batches))
    return model.eval()


def score_peers(
    name: str, case: Case, sparsity: float, arguments: argparse.Namespace
) -> dict[str, str]:
    """Score each peer on one sample. M-FAC and CHITA get all training rows, with labels."""
    dense, train, test = load_case(arguments.data, name)
    cache_directory = arguments.work / f"{name}-seed0"
    (models,) = load_or_prune_pools(
        dense, train, [sparsity], cache_directory, seed=0, **case.fisher_settings
    )
    if find_spec("nncf"):
        inputs = sample_inputs(arguments.data, name, case.row_count, 0)
        models["NNCF"] = prune_with_nncf(dense, inputs, sparsity)
    return {key: f"{score_model(model, test):.2f}" for key, model in models.items()}


def report_accuracies(name: str, arguments: argparse.Namespace) -> None:
    case = replace(CASES[name], row_count=arguments.rows or CASES[name].row_count)
    dense, _, test = load_case(arguments.data, name)
    goals = sorted({*case.repaired, *case.layerwise}, key=str)
    scores: dict[Any, dict[str, list[float]]] = {goal: {} for goal in goals}
    for seed in range(arguments.draws):
        rows = sample_inputs(arguments.data, name, case.row_count, seed)
        options = {"max_rows": case.row_count, "seed": seed}
        models = {}
        for sparsity in case.repaired:
            model = get_only_model(l1sel.make_pool(dense, None, sparsity, "magnitude"))
            models[sparsity, "repaired"] = l1sel.repair(model, dense, rows, **options)
        sparsities = [goal for goal in case.layerwise if isinstance(goal, float)]
        if sparsities:
            pool = l1sel.make_pool(dense, rows, sparsities, "layerwise", **options)
            models |= zip([(s, "layerwise") for s in sparsities], pool.values(), strict=True)
        for pattern in set(case.layerwise) - set(sparsities):
            pool = l1sel.make_pool(dense, rows, None, "layerwise", pattern=pattern, **options)
            models[pattern, "layerwise"] = get_only_model(pool)
        for (goal, method), model in models.items():
            scores[goal].setdefault(method, []).append(score_model(model, test))
            print(name, goal, method, f"{scores[goal][method][-1]:.2f}", file=sys.stderr)
    table = []
    for goal, by_method in scores.items():
        row = score_peers(name, case, goal, arguments) if arguments.peers and goal != "2:4" else {}
        for method, values in by_method.items():
            row[method] = f"{mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"
        table.append({"sparsity": goal} | row)
    accuracy = score_model(dense, test)
    print(f"{name}: dense {accuracy:.2f} %, {case.row_count:,} rows, draws: {arguments.draws}")
    print_table(table)


def time_repair(name: str, data_directory: Path) -> dict[str, str]:
    """Time `repair`, and a plain forward pass of the same rows."""
    dense, _, test = load_case(data_directory, name)
    x = sample_inputs(data_directory, name, TIMING_ROW_COUNT, 0)
    model = get_only_model(l1sel.make_pool(dense, None, CASES[name].repaired[0], "magnitude"))
    with torch.inference_mode():
        batches = x.split(2**19 // x[0].numel() + 25)
        forward_seconds, _ = measure_seconds(lambda: [dense(batch) for batch in batches], 3)
    start = time.perf_counter()
    repaired = l1sel.repair(model, dense, x)
    seconds = time.perf_counter() - start
    metrics = {
        "forward pass, s": forward_seconds,
        "repair, s": seconds,
        "passes": seconds / forward_seconds,
    }
    metrics["accuracy"] = score_model(repaired, test)
    return {"network": name} | {key: f"{value:.2f}" for key, value in metrics.items()}


if __name__ == "__main__":
    parser = create_data_parser(__doc__)
    parser.add_argument("--networks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--draws", type=int, default=3, help="number of row samples")
    parser.add_argument("--rows", type=int, help="overrides each network's row count")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--work", type=Path, help="caches M-FAC's and CHITA's networks")
    parser.add_argument("--time", action="store_true", help="only time repair, on the ResNets")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Left dense: 'conv1'")  # 3 input channels do not fit 2:4
    if arguments.time:
        for name in arguments.networks:
            if "resnet" in name:
                print_table([time_repair(name, arguments.data)])
        parser.exit()
    with tempfile.TemporaryDirectory() as temporary:
        arguments.work = arguments.work or Path(temporary)
        for name in arguments.networks:
            report_accuracies(name, arguments)
