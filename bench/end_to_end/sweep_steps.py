"""The sweep's second table: each step from files to a deployed model, in Python and as a command.

The networks have random weights, and nothing was tuned to them.
"""

import csv
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

import l1sel
from bench.common.timing import measure_seconds
from l1sel.cli.arguments import ReadOptions
from l1sel.cli.inputs import DataReader
from l1sel.cli.networks import ModelLoader

CLASS_COUNT, VOCABULARY_SIZE, BERT_COUNT = 10, 2000, 4
FACTORY_SOURCE = """import numpy as np
import torch
from torch import nn

def build():
    layers, last = [], 3
    for width in {widths}:
        layers += [nn.Conv2d(last, width, 3, 1 + (width > last > 3), 1), nn.BatchNorm2d(width)]
        layers, last = [*layers, nn.ReLU()], width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(last, {classes}))

def prepare(image):
    return torch.from_numpy(np.array(image.resize(({side}, {side})))).permute(2, 0, 1) / 255
"""


class Size(NamedTuple):
    widths: tuple[int, ...]  # of the convolutions
    image_size: int
    row_count: int
    hidden_size: int  # of the BERTs
    csv_row_count: int  # of a CSV


SIZES = {
    "small": Size((8, 16), 16, 200, 32, 200),
    "large": Size((24, 24, 48, 48, 96, 96), 32, 2000, 128, 10_000),
}


class Step(NamedTuple):
    run_l1sel: Callable[[], Any]
    baseline_name: str
    run_baseline: Callable[[], Any]
    command: str | None  # the equivalent command line, if there is one


@dataclass
class StepFactory:
    """Writes the inputs to `directory`, and builds a `Step` for each of `STEP_BUILDERS`."""

    size: Size
    directory: Path

    def __post_init__(self) -> None:
        torch.manual_seed(2)
        source = FACTORY_SOURCE.format(
            widths=self.size.widths, side=self.size.image_size, classes=CLASS_COUNT
        )
        (self.directory / "nets.py").write_text(source)
        self.factories: dict[str, Any] = {}
        exec(source, self.factories)
        coarse = torch.randn(self.size.row_count, 3, 4, 4)
        self.x = nn.functional.interpolate(coarse, self.size.image_size, mode="bilinear")
        self.dense = self.factories["build"]()
        for part in self.x[:200].split(10):
            self.dense(part)  # calibrates BatchNorm
        self.y = self.run_dense().argmax(1)
        self.sparse = l1sel.make_pool(self.dense, None, 0.7, "magnitude").popitem()[1]
        save_file(self.dense.state_dict(), self.directory / "dense.safetensors")
        save_file(self.sparse.state_dict(), self.directory / "sparse.safetensors")
        np.savez(self.directory / "rows.npz", x=self.x, y=self.y)

    def run_dense(self) -> Tensor:
        return torch.cat([self.dense.eval()(part) for part in self.x.split(50)])

    def _make_fitting_step(self, run_l1sel: Callable[[], Any], command: str) -> Step:
        command += " --model nets:build --data rows.npz"
        return Step(run_l1sel, "one dense pass", self.run_dense, command)

    def make_repair_step(self) -> Step:
        command = "select sparse.safetensors --dense dense.safetensors"
        return self._make_fitting_step(
            lambda: l1sel.repair(self.sparse, self.dense, self.x), command
        )

    def make_pruning_step(self, method: str) -> Step:
        command = f"prune dense.safetensors --method {method} --sparsity 0.5 --out {method}"
        return self._make_fitting_step(
            lambda: l1sel.make_pool(self.dense, self.x, 0.5, method), command
        )

    def make_shrink_step(self) -> Step:
        for layer in self.sparse.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.weight[::2] = layer.bias[::2] = 0
        return Step(
            lambda: l1sel.shrink(self.sparse, self.x[:4]), "one dense pass", self.run_dense, None
        )

    def make_compress_step(self) -> Step:
        return self._make_fitting_step(
            lambda: l1sel.compress(self.dense, (self.x, self.y), macs=0.5),
            "compress dense.safetensors --macs 0.5 --out small",
        )

    def make_export_step(self) -> Step:
        result, path = l1sel.select([self.dense], (self.x, self.y)), self.directory / "model.onnx"

        def run_baseline() -> None:
            shapes = ({0: torch.export.Dim.DYNAMIC},)
            torch.onnx.export(self.dense, (self.x[:4],), path, dynamic_shapes=shapes, verbose=False)

        run_baseline()  # imports the exporter
        command = "select dense.safetensors --export model.onnx --model nets:build --data rows.npz"
        return Step(lambda: result.export(path), "torch.onnx.export", run_baseline, command)

    @cached_property
    def tokenizer(self) -> Any:
        """Write a few BERTs and a CSV of sentences, and return their tokenizer."""
        from transformers import BertConfig, BertForSequenceClassification, BertTokenizerFast

        words = [f"w{index}" for index in range(VOCABULARY_SIZE)]
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        (self.directory / "vocab.txt").write_text("\n".join(special + words))
        tokenizer, hidden = BertTokenizerFast.from_pretrained(self.directory), self.size.hidden_size
        for index in range(BERT_COUNT):
            config = BertConfig(
                vocab_size=len(tokenizer),
                hidden_size=hidden,
                num_hidden_layers=1 + index,
                num_attention_heads=4,
                intermediate_size=4 * hidden,
            )
            for component in (BertForSequenceClassification(config), tokenizer):
                component.save_pretrained(self.directory / "berts" / str(index))
        generator = np.random.default_rng(0)
        lengths = generator.integers(3, 60, self.size.csv_row_count)
        lines = [
            f"{' '.join(f'w{w}' for w in generator.integers(VOCABULARY_SIZE, size=n))},{n % 2}"
            for n in lengths
        ]
        (self.directory / "text.csv").write_text("\n".join(["text,label", *lines]))
        return tokenizer

    def make_checkpoint_step(self) -> Step:
        from transformers import AutoModelForSequenceClassification as Auto

        assert self.tokenizer
        berts = self.directory / "berts"
        return Step(
            lambda: list(l1sel.Checkpoints(berts).values()),
            "from_pretrained",
            lambda: [Auto.from_pretrained(path) for path in berts.iterdir()],
            None,  # the text step's command loads these checkpoints
        )

    def _make_reader(self, checkpoints: str, data: str, **sources: Any) -> Callable[[], Any]:
        networks = ModelLoader([self.directory / checkpoints], ReadOptions(**sources))
        return lambda: list(DataReader(networks, True, id).read(self.directory / data).rows)

    def make_text_step(self) -> Step:
        tokenizer = self.tokenizer

        def run_baseline() -> Any:
            with (self.directory / "text.csv").open() as file:
                texts = [row["text"] for row in csv.DictReader(file)]
            return tokenizer(texts, padding=True, return_tensors="pt")

        run_l1sel = self._make_reader("berts", "text.csv", text=["text"], target=["label"])
        command = "check berts --data text.csv --text text --target label"
        return Step(run_l1sel, "csv and the tokenizer", run_baseline, command)

    def make_image_step(self) -> Step:
        for index, (x, y) in enumerate(zip(self.x, self.y.tolist(), strict=True)):
            directory = self.directory / "photos" / str(y)
            directory.mkdir(parents=True, exist_ok=True)
            image = Image.fromarray((255 * x.sigmoid()).byte().permute(1, 2, 0).numpy())
            image.resize((320, 240)).save(directory / f"{index}.jpg")

        def run_baseline() -> Tensor:
            paths = self.directory.glob("photos/*/*.jpg")
            return torch.stack(
                [self.factories["prepare"](Image.open(p).convert("RGB")) for p in paths]
            )

        sys.path.insert(0, str(self.directory))
        sys.modules.pop("nets", None)
        run_l1sel = self._make_reader(
            "dense.safetensors", "photos", model="nets:build", transform="nets:prepare"
        )
        command = (
            "check dense.safetensors --model nets:build --data photos --transform nets:prepare"
        )
        return Step(run_l1sel, "a loop over Pillow", run_baseline, command)

    def make_csv_step(self) -> Step:
        path, names = self.directory / "table.csv", ",".join([*"abcdefghijklmnopqrs", "y"])
        np.savetxt(
            path, torch.randn(self.size.csv_row_count, 20), "%.6g", ",", header=names, comments=""
        )
        sys.path.insert(0, str(self.directory))
        run_l1sel = self._make_reader(
            "dense.safetensors", "table.csv", model="nets:build", target=["y"]
        )
        return Step(
            run_l1sel, "numpy.loadtxt", lambda: np.loadtxt(path, delimiter=",", skiprows=1), None
        )


STEP_BUILDERS: dict[str, Callable[[StepFactory], Step]] = {
    "repair": StepFactory.make_repair_step,
    "layerwise": lambda factory: factory.make_pruning_step("layerwise"),
    "narrow": lambda factory: factory.make_pruning_step("narrow"),
    "shrink": StepFactory.make_shrink_step,
    "compress": StepFactory.make_compress_step,
    "export": StepFactory.make_export_step,
    "directories": StepFactory.make_checkpoint_step,
    "sentences": StepFactory.make_text_step,
    "images": StepFactory.make_image_step,
    "table": StepFactory.make_csv_step,
}


def time_command(directory: Path, command: str) -> float:
    """Return the seconds of one run of `command`, including its imports."""
    program = [sys.executable, "-c", "from l1sel.cli.app import app; app()"]
    start = time.perf_counter()
    subprocess.run(
        [*program, *command.split()], cwd=directory, check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - start


@torch.no_grad()
def measure_steps(
    size: str, names: list[str], directory: Path, time_commands: bool
) -> list[dict[str, str]]:
    factory, rows = StepFactory(SIZES[size], directory), []
    for name in names:
        step = STEP_BUILDERS[name](factory)
        seconds, baseline_seconds = (
            measure_seconds(step.run_l1sel, 0.3)[0],
            measure_seconds(step.run_baseline, 0.3)[0],
        )
        run_command = time_commands and step.command
        rows.append(
            {
                "step": name,
                "size": size,
                "Python, s": f"{seconds:.3g}",
                "baseline": step.baseline_name,
                "baseline, s": f"{baseline_seconds:.3g}",
                "command, s": f"{time_command(directory, step.command):.1f}" if run_command else "",
            }
        )
    return rows
