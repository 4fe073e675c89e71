"""Six pruned distilgpt2 checkpoints: `select` against a plain evaluation loop."""

import csv
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import l1sel
from bench.common.timing import create_data_parser, print_table, read_peak_bytes, run_in_new_process

MODEL_NAME = "distilbert/distilgpt2"
SPARSITIES = 0.1, 0.2, 0.3, 0.4, 0.5, 0.6
SEQUENCE_LENGTH, BATCH_SIZE = 128, 4  # a larger batch uses more memory and is no faster


def load_tokens(data_directory: Path, token_count: int) -> Tensor:
    """Return SST-2's sentences, concatenated and split into rows of `SEQUENCE_LENGTH` tokens."""
    with (data_directory / "sst2" / "train.csv").open(encoding="utf-8") as file:
        text = " ".join(row["sentence"] for row in csv.DictReader(file))
    tokens = AutoTokenizer.from_pretrained(MODEL_NAME)(text, verbose=False)["input_ids"]
    token_count -= token_count % SEQUENCE_LENGTH
    return torch.tensor(tokens[:token_count]).view(-1, SEQUENCE_LENGTH)


@torch.no_grad()
def write_pool(output_directory: Path) -> None:
    """Save a model for each sparsity, with each matrix of its blocks pruned by magnitude."""
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME)
    for sparsity in SPARSITIES:
        for weight in (p for p in model.transformer.h.parameters() if p.ndim > 1):
            threshold = weight.abs().flatten().kthvalue(int(sparsity * weight.numel())).values
            weight *= weight.abs() > threshold
        model.save_pretrained(output_directory / f"pruned-{100 * sparsity:.0f}")


@torch.inference_mode()
def select_by_loop(paths: list[Path], tokens: Tensor) -> str:
    """Return the name of the checkpoint with the lowest loss, loading one at a time."""

    def compute_loss(path: Path) -> float:
        model = AutoModelForCausalLM.from_pretrained(path)
        batches = tokens.split(BATCH_SIZE)
        return sum(len(x) * model(x, labels=x, use_cache=False).loss.item() for x in batches)

    return min(paths, key=compute_loss).name


def select_by_race(paths: list[Path], tokens: Tensor) -> str:
    rows = {"input_ids": tokens, "labels": tokens}
    return str(l1sel.select(l1sel.Checkpoints(paths), rows).winner)


def measure_method(method: str, paths: list[Path], tokens: Tensor) -> dict[str, str]:
    AutoModelForCausalLM.from_pretrained(paths[0])  # so that imports are not timed
    start = time.process_time()
    winner = {"loop": select_by_loop, "select": select_by_race}[method](paths, tokens)
    return {
        "method": method,
        "candidates": str(len(paths)),
        "CPU s": f"{time.process_time() - start:.1f}",
        "peak MB": f"{read_peak_bytes() / 1e6:,.0f}",
        "winner": winner,
    }


if __name__ == "__main__":
    parser = create_data_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--looped", type=int, default=6, help="checkpoints that the loop scores")
    arguments = parser.parse_args()
    tokens = load_tokens(arguments.data, arguments.tokens)
    with tempfile.TemporaryDirectory() as directory:
        run_in_new_process(write_pool, Path(directory))
        paths = sorted(Path(directory).iterdir())
        cases = ("loop", paths[: arguments.looped]), ("select", paths)
        print_table([run_in_new_process(measure_method, *case, tokens) for case in cases])
