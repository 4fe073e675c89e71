"""Loading one candidate through `Checkpoints`, against torch or transformers directly."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, logging

import l1sel
from bench.common.pretrained import load_distilbert, load_resnet18
from bench.common.timing import create_data_parser, measure_seconds, print_table
from tests.helpers.networks import load_network


def load_with_torch(path: Path, model: nn.Module) -> nn.Module:
    """Load into an existing `model`, so that its construction is not timed."""
    model.load_state_dict(torch.load(path, weights_only=True), assign=True)
    return model


def load_with_transformers(directory: Path) -> nn.Module:
    """Load the model and touch each page, since `from_pretrained` only maps the file."""
    model = AutoModelForSequenceClassification.from_pretrained(directory)
    for parameter in model.parameters():
        parameter.data.view(-1)[::1024].sum()
    return model


def measure_loading(name: str, model: nn.Module, directory: Path) -> dict[str, str]:
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(directory)
        pool, peer = l1sel.Checkpoints(directory), partial(load_with_transformers, directory)
    else:
        path = directory / "net.pt"
        torch.save(model.state_dict(), path)
        pool, peer = l1sel.Checkpoints(path, type(model)), partial(load_with_torch, path, model)
    loaders = peer, lambda: pool[next(iter(pool))]
    for load in loaders:
        load()
    peer_seconds, seconds = (measure_seconds(load, 1.5)[0] for load in loaders)
    times = {"peer ms": f"{1e3 * peer_seconds:.3g}", "l1sel ms": f"{1e3 * seconds:.3g}"}
    return {"network": name, **times, "ratio": f"{peer_seconds / seconds:.2f}x"}


if __name__ == "__main__":
    data_directory = create_data_parser(__doc__).parse_args().data
    logging.disable_progress_bar()
    models = {name: load_network(data_directory, name) for name in ("mlpnet", "resnet20")}
    models |= {"resnet18": load_resnet18(), "distilbert": load_distilbert()}
    rows = []
    for name, model in models.items():
        with tempfile.TemporaryDirectory() as directory:
            rows.append(measure_loading(name, model, Path(directory)))
    print_table(rows)
