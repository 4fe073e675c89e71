"""`compress` against its peers, on held-out rows. docs/compress.md has the results.

The peers need torch-pruning, and nvidia-modelopt with torchprofile. `--speed` needs onnxruntime.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

import l1sel
from bench.common.pretrained import load_distilbert, load_photos, load_resnet18, load_sentences
from bench.common.timing import create_data_parser, print_table
from bench.compression.narrow_peers import (
    Batches,
    compute_logits,
    measure_accuracy,
    run_fastnas,
    run_torch_pruning,
    subsample_batches,
)
from l1sel.io.export import export
from l1sel.models.cloning import weight_sharing_copy
from l1sel.models.costs import count_bytes, count_macs, measure_ms
from l1sel.pruning.structured.pools import StructuredPool
from l1sel.pruning.structured.pruner import StructuredPruner
from l1sel.pruning.structured.structure import PrunableStructure
from l1sel.pruning.structured.widths import WidthConfig
from tests.helpers.networks import load_network, load_rows

DEFAULT_ROW_COUNTS = {"resnet20": 2000, "resnet18": 600, "distilbert": 600}


def load_case(
    data_directory: Path, name: str, row_count: int
) -> tuple[nn.Module, Batches, Batches]:
    """Return the dense network, the batches to compress on, and the test batches."""
    if name == "distilbert":
        train = load_sentences(data_directory, "test", row_count)
        test = load_sentences(data_directory, "dev")
        pairs = ([(batch, batch.pop("labels")) for batch in split] for split in (train, test))
        return load_distilbert(), *pairs
    if name == "resnet18":
        dense = load_resnet18()
        splits = [load_photos(data_directory, split) for split in ("train", "test")]
    else:
        dense = load_network(data_directory, name)
        splits = [load_rows(data_directory, name, split) for split in ("train", "test")]
    splits[0] = tuple(tensor[:row_count] for tensor in splits[0])
    pairs = (zip(x.split(50), y.split(50), strict=True) for x, y in splits)
    return dense, *([({0: x}, y) for x, y in split_rows] for split_rows in pairs)


def to_l1sel_data(batches: Batches) -> list:
    return [(inputs[0], y) if 0 in inputs else {**inputs, "labels": y} for inputs, y in batches]


def prune_uniformly(dense: nn.Module, batches: Batches, mac_fraction: float) -> nn.Module:
    """Run l1sel without its search: each block keeps the same fraction of its inner units."""
    structure = PrunableStructure(
        weight_sharing_copy(dense), {k: x[:3] for k, x in batches[0][0].items()}
    )
    readers = [group for groups in structure.groups_by_consumer.values() for group in groups]
    sizes = [(len(group.units), readers.count(group) == 1) for group in structure.groups]
    for per_mille in range(1000, 0, -1):
        widths = (max(1, round(n * per_mille / 1000)) if inner else n for n, inner in sizes)
        shape = WidthConfig(tuple(widths))
        if structure.cost_model.predict_fraction(shape) <= mac_fraction:
            break
    else:
        raise ValueError(f"no uniform widths keep as little as macs={mac_fraction}")
    narrower = StructuredPruner(
        structure, [inputs for inputs, _ in subsample_batches(batches, 500)]
    )
    return l1sel.select(
        StructuredPool(narrower, [shape]), to_l1sel_data(batches), dense=dense
    ).model


def measure_inference(models: list[nn.Module], inputs: dict) -> list[dict]:
    import onnxruntime

    class OnnxModule(nn.Module):
        def __init__(self, path: Path) -> None:
            super().__init__()
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            options.add_session_config_entry("session.force_spinning_stop", "1")
            self.session = onnxruntime.InferenceSession(path, options)

        def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> list:
            kwargs = kwargs or {self.session.get_inputs()[0].name: args[0]}
            return self.session.run(None, {key: x.numpy() for key, x in kwargs.items()})

    with tempfile.TemporaryDirectory() as directory:
        paths = [
            export(model, inputs, f"{directory}/{index}.onnx") for index, model in enumerate(models)
        ]
        sizes, sessions = [path.stat().st_size for path in paths], list(map(OnnxModule, paths))
    return [
        {
            "torch, ms a row": f"{torch_ms:.3g}",
            "onnxruntime, ms a row": f"{onnx_ms:.3g}",
            "weights, MB": f"{count_bytes(model) / 1e6:.3g}",
            "ONNX file, MB": f"{size / 1e6:.3g}",
        }
        for model, size, torch_ms, onnx_ms in zip(
            models, sizes, measure_ms(models, inputs), measure_ms(sessions, inputs), strict=True
        )
    ]


def measure_max_drop(data_directory: Path, row_count: int, max_drop: float, run_count: int) -> dict:
    """Count how often `max_drop` holds on held-out rows of MNIST's test set."""
    dense = load_network(data_directory, "mlpnet")
    x, y = load_rows(data_directory, "mlpnet", "test")
    accuracy_drops, mac_fractions, warning_count = [], [], 0
    for seed in range(run_count):
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
        train, test = order[:row_count], [({0: x[order[row_count:]]}, y[order[row_count:]])]
        try:
            result = l1sel.compress(dense, (x[train], y[train]), max_drop=max_drop, seed=seed)
        except ValueError as error:
            if "cannot be certified" not in str(error):
                raise
            continue
        model = result.model
        warning_count += any("cannot show" in note for note in result.notes)
        accuracy_drops.append(measure_accuracy(dense, test) - measure_accuracy(model, test))
        mac_fractions.append(count_macs(model, {0: x[:3]}) / count_macs(dense, {0: x[:3]}))
    held_count = sum(points <= 100 * max_drop for points in accuracy_drops)
    return {
        "rows": row_count,
        "max_drop": max_drop,
        "refused": run_count - len(accuracy_drops),
        "max_drop held": f"{held_count} of {len(accuracy_drops)}",
        "warned of too few rows": warning_count,
        "mean points lost": f"{torch.tensor(accuracy_drops).mean():.2f}",
        "mean MACs kept": f"{torch.tensor(mac_fractions).mean():.2f}",
    }


@torch.no_grad()
def main() -> None:
    parser = create_data_parser(__doc__)
    parser.add_argument(
        "network", choices=[*DEFAULT_ROW_COUNTS, "mlpnet"], help="mlpnet tests max_drop"
    )
    parser.add_argument("--macs", type=float, help="the goal, and the peers' budget")
    parser.add_argument("--speedup", type=float, help="a goal instead of --macs")
    parser.add_argument(
        "--methods", nargs="*", default=["l1sel", "even", "torch-pruning", "fastnas"]
    )
    parser.add_argument("--rows", type=int)
    parser.add_argument("--runs", type=int, default=20, help="of each case of max_drop")
    parser.add_argument("--keep", type=Path, help="a file for l1sel's network; read if it exists")
    parser.add_argument("--speed", action="store_true", help="measure only latency and size")
    arguments = parser.parse_args()
    if arguments.network == "mlpnet":
        cases = (100, 0.01), (500, 0.03), (2000, 0.01)
        return print_table(
            [measure_max_drop(arguments.data, *case, arguments.runs) for case in cases]
        )
    row_count = arguments.rows or DEFAULT_ROW_COUNTS[arguments.network]
    dense, batches, test = load_case(arguments.data, arguments.network, row_count)
    example = {key: x[:32] for key, x in test[len(test) // 2][0].items()}

    def run_l1sel(dense: nn.Module, batches: Batches, mac_fraction: float) -> nn.Module:
        if arguments.keep and arguments.keep.exists():
            return torch.load(arguments.keep, weights_only=False)
        data = to_l1sel_data(batches)
        result = l1sel.compress(dense, data, macs=mac_fraction, speedup=arguments.speedup)
        print(result)
        if arguments.keep:
            torch.save(result.model, arguments.keep)
        return result.model

    if arguments.speed:
        return print_table(
            measure_inference([dense, run_l1sel(dense, batches, arguments.macs)], example)
        )
    methods = {
        "l1sel": run_l1sel,
        "even": prune_uniformly,
        "torch-pruning": run_torch_pruning,
        "fastnas": run_fastnas,
        "dense": lambda dense, *_: dense,
    }
    dense_predictions = [(inputs, compute_logits(dense, inputs).argmax(1)) for inputs, _ in test]
    for name in arguments.methods:
        start, macs = time.perf_counter(), partial(count_macs, inputs=example)
        model = methods[name](dense, batches, arguments.macs)
        row = {"method": name, "seconds": f"{time.perf_counter() - start:.0f}"}
        row["MACs kept"] = f"{macs(model) / macs(dense):.3f}"
        row["accuracy"] = f"{measure_accuracy(model, test):.2f}"
        row["agreement with dense"] = f"{measure_accuracy(model, dense_predictions):.2f}"
        print_table([row])


if __name__ == "__main__":
    main()
