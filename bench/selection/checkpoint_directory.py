"""`select` on a checkpoint directory, against modules in memory plus one read of each file."""

import statistics
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import l1sel
from bench.common.timing import create_data_parser, measure_seconds, print_table
from tests.helpers.networks import load_network, load_rows, make_random_pool

FORMATS = {
    ".pt": (torch.save, lambda path: torch.load(path, weights_only=True)),
    ".safetensors": (save_file, load_file),
}


def measure_format(
    data_directory: Path, name: str, suffix: str, size: int, round_count: int
) -> dict[str, str]:
    dense, rows = load_network(data_directory, name), load_rows(data_directory, name)
    pool, (write, read) = make_random_pool(dense, size), FORMATS[suffix]
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index:04}{suffix}") for index in range(size)]
        for model, path in zip(pool, paths, strict=True):
            write(model.state_dict(), path)
        memory_seconds, read_seconds, directory_seconds = [], [], []
        # Interleaved, so that drift in the machine's speed affects all three equally.
        for _ in range(round_count):
            seconds, from_memory = measure_seconds(lambda: l1sel.select(pool, rows))
            memory_seconds.append(seconds)
            read_seconds.append(measure_seconds(lambda: [read(path) for path in paths])[0])
            seconds, from_files = measure_seconds(
                lambda: l1sel.select(l1sel.Checkpoints(directory, model=type(dense)), rows)
            )
            directory_seconds.append(seconds)
    memory, reading, total = map(
        statistics.median, (memory_seconds, read_seconds, directory_seconds)
    )
    return {
        "pool": name,
        "files": f"{size} {suffix}",
        "in memory s": f"{memory:.3g}",
        "reading s": f"{reading:.3g}",
        "from files s": f"{total:.3g}",
        "ratio": f"{total / (memory + reading):.2f}x",
        "winners": f"{from_memory.winner} {int(from_files.winner)}",
    }


if __name__ == "__main__":
    parser = create_data_parser(__doc__)
    parser.add_argument("--pools", nargs="+", default=["mlpnet", "resnet20"])
    parser.add_argument("--size", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cases = [(name, suffix) for name in arguments.pools for suffix in FORMATS]
    print_table(
        [measure_format(arguments.data, *case, arguments.size, arguments.rounds) for case in cases]
    )
