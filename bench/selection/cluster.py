"""Two one-thread Ray workers against one on the ResNet20 pool, and the bytes transferred."""

import tempfile
from pathlib import Path
from unittest import mock

from safetensors.torch import save_file
from torch import Tensor

import l1sel
from bench.common.timing import create_data_parser, print_table
from l1sel.data.sample import Block
from tests.helpers.local_ray import start_local_ray
from tests.helpers.networks import ResNet20, load_network, load_rows, make_random_pool


def run_selection(
    pool: l1sel.Checkpoints, data: tuple, worker_count: int, seed: int
) -> tuple[l1sel.Selection, list[int]]:
    """Return the selection, and the bytes of the features that each call returned."""
    from l1sel.execution.ray.executor import RayExecutor

    sizes, compute_features = [], RayExecutor.compute_features

    def measure_features(executor: RayExecutor, candidates: list, block: Block) -> Tensor:
        features = compute_features(executor, candidates, block)
        sizes.append(features.nbytes)
        return features

    with mock.patch.object(RayExecutor, compute_features.__name__, measure_features):
        return l1sel.select(pool, data, backend="ray", workers=worker_count, seed=seed), sizes


def main() -> None:
    parser = create_data_parser(__doc__)
    parser.add_argument("--size", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    data = load_rows(arguments.data, "resnet20")
    with tempfile.TemporaryDirectory() as directory, start_local_ray(2):
        dense = load_network(arguments.data, "resnet20")
        for index, model in enumerate(make_random_pool(dense, arguments.size)):
            save_file(model.state_dict(), Path(directory, f"{index:03}.safetensors"))
        pool = l1sel.Checkpoints(directory, ResNet20)
        parallel, sizes = run_selection(pool, data, 2, arguments.seed)
        serial, _ = run_selection(pool, data, 1, arguments.seed)
    print_table(
        [
            {
                "workers": worker_count,
                "s": f"{result.seconds:.1f}",
                "speed-up": f"{serial.seconds / result.seconds:.2f}x",
                "rows run": f"{result.candidate_rows:,}",
                "winner": result.winner,
                "head difference": f"{(result.weight - serial.weight).abs().max():.1e}",
            }
            for worker_count, result in ((1, serial), (2, parallel))
        ]
    )
    print_table([{"calls": len(sizes), "features, MB": f"{sum(sizes) / 1e6:,.1f}"}])


if __name__ == "__main__":
    main()
