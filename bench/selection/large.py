"""Time and peak memory as a checkpoint directory grows, with and without a cache."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import l1sel
from bench.common.timing import (
    create_data_parser,
    measure_seconds,
    print_table,
    read_peak_bytes,
    run_in_new_process,
)
from l1sel.refit import objective
from tests.helpers.networks import MLPNet, load_network, load_rows, prune_copy


def measure_selection(
    rows_directory: Path, files: list[Path], cache: Path | None = None
) -> dict[str, str]:
    x, y = np.load(rows_directory / "x.npy", mmap_mode="r"), np.load(rows_directory / "y.npy")
    solver_seconds, solve = [], objective.solve_batch

    def solve_with_timing(batch: objective.Batch) -> objective.Solution:
        start, fit = time.perf_counter(), solve(batch)
        solver_seconds.append(time.perf_counter() - start)
        return fit

    objective.solve_batch = solve_with_timing
    result = l1sel.select(l1sel.Checkpoints(files, MLPNet), (x, y), cache=cache)
    peak, model, sample = read_peak_bytes(), MLPNet(), torch.tensor(x[:2000])
    with torch.inference_mode():
        forward_seconds = (
            measure_seconds(lambda: model.features(sample), 0.1)[0] * result.candidate_rows / 2000
        )
    return {
        "checkpoints": f"{len(files):,}",
        "rows": f"{len(y):,}",
        "s": f"{result.seconds:.2f}",
        "ms each": f"{1e3 * result.seconds / len(files):.2f}",
        "arithmetic": f"{(forward_seconds + sum(solver_seconds)) / result.seconds:.0%}",
        "rows run": f"{result.candidate_rows:,}",
        "peak MB": f"{peak / 1e6:.0f}",
        "winner": result.winner,
    }


def write_rows(data_directory: Path, output_directory: Path, row_count: int) -> Path:
    """Save MNIST as .npy files. Rows beyond its 60,000 are repeats, shifted by one pixel."""
    x, y = load_rows(data_directory, "mlpnet", count=row_count)
    x = torch.cat([x, x[: row_count - len(x)].roll(1, 2)])
    y = torch.cat([y, y[: row_count - len(y)]])
    output_directory.mkdir()
    np.save(output_directory / "x.npy", x)
    np.save(output_directory / "y.npy", y)
    return output_directory


def main() -> None:
    parser = create_data_parser(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 5000, 10_000])
    arguments = parser.parse_args()
    dense, base_size = load_network(arguments.data, "mlpnet"), arguments.sizes[0]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        files = [
            directory / f"{n}.safetensors" for n in range(max(base_size + 10, *arguments.sizes))
        ]
        for seed, path in enumerate(files):
            save_file(prune_copy(dense, 0.5 + 0.1 * (seed % 2), seed).state_dict(), path)
        rows_10k, rows_100k = (
            write_rows(arguments.data, directory / str(n), n) for n in (10_000, 100_000)
        )
        table = []
        for size in arguments.sizes:
            repeats = [
                run_in_new_process(measure_selection, rows_10k, files[:size]) for _ in range(3)
            ]
            table.append(sorted(repeats, key=lambda row: float(row["s"]))[1])
        print_table([*table, run_in_new_process(measure_selection, rows_100k, files[:base_size])])
        steps = {"empty": base_size, "full": base_size, "ten more files": base_size + 10}
        print_table(
            [
                {"cache": label}
                | run_in_new_process(measure_selection, rows_10k, files[:size], directory / "cache")
                for label, size in steps.items()
            ]
        )


if __name__ == "__main__":
    main()
