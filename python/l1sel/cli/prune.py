"""`l1sel prune`."""

import os
from ast import literal_eval
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from tabulate import tabulate
from torch import nn

from l1sel.cli.arguments import ReadOptions
from l1sel.cli.inputs import DataReader
from l1sel.cli.networks import ModelLoader
from l1sel.io.checkpoints.companions import find_companions
from l1sel.io.model_writer import Dtypes, require_savable, write_companions, write_model
from l1sel.io.staging import open_staging_directory, require_writable
from l1sel.models.adapters.huggingface.modeling import is_pretrained
from l1sel.models.cloning import count_nonzero, get_weights
from l1sel.models.origin import get_origin
from l1sel.pruning.plan import METHODS, PruningPlan, Settings
from l1sel.pruning.pool import make_pool


def parse_settings(texts: list[str]) -> dict[str, Any]:
    known = [field.name for field in fields(Settings) if field.name.startswith(METHODS)]
    settings = {}
    for text in texts:
        name, _, value = text.partition("=")
        if name not in known:
            raise ValueError(f"--set {text}: the settings are {', '.join(known)}")
        try:
            settings[name] = literal_eval(value.capitalize())
        except (ValueError, SyntaxError):
            raise ValueError(f"--set {text}: the value must be a number, true or false") from None
    return settings


def prune_checkpoint(
    checkpoint: Path,
    sources: ReadOptions,
    data: Path | None,
    out: Path,
    sparsities: list[float] | None,
    methods: list[str],
    options: dict[str, Any],
    echo: Callable[[str], object],
) -> tuple[Mapping[str, nn.Module], Dtypes]:
    """Return the pool and the dense file's dtypes. The fast validations run first."""
    if not sparsities and not options["pattern"]:
        raise ValueError("give --sparsity, or --pattern")
    plan = PruningPlan(sparsities, methods, **options)
    _check_destination(out, [key for method in plan.methods for key in plan.list_keys(method)])
    networks = ModelLoader([checkpoint], sources)
    dense = networks.single_model
    require_savable(dense)
    inputs = DataReader(networks, needs_labels=False, echo=echo)
    rows = None if data is None else inputs.read(data).rows
    inputs.attach_preprocessing(dense)
    return make_pool(dense, rows, sparsities, methods, **options), get_origin(dense).dtypes


def write_pool(pool: Mapping[str, nn.Module], dtypes: Dtypes, out: Path) -> None:
    """Write all models or none, and overwrite nothing. A model with a config gets a directory."""
    with open_staging_directory(out) as staged:
        for key, model in pool.items():
            if is_pretrained(model) or find_companions(model):
                (staged / key).mkdir()
                write_model(model, dtypes, staged / key / "model", {})
                write_companions(model, staged / key)
            else:
                write_model(model, dtypes, staged / key, {})
        names = os.listdir(staged)
        try:
            for name in names:
                _require_absent(out / name)
                os.rename(staged / name, out / name)
        except BaseException:
            for name in set(names).difference(os.listdir(staged)):
                os.rename(out / name, staged / name)
            raise


def format_pool_summary(pool: Mapping[str, nn.Module]) -> str:
    table = []
    for key, model in pool.items():
        weights = get_weights(model)
        nonzero, size = count_nonzero(weights), sum(weight.numel() for weight in weights)
        table.append([key, f"{nonzero:,}", f"{1 - nonzero / size:.1%}"])
    headers = ["candidate", "nonzero", "sparsity"]
    return tabulate(table, headers, colalign=["left", "right", "right"], disable_numparse=True)


def _check_destination(out: Path, keys: Iterable[str]) -> None:
    require_writable(out)
    for key in keys:
        for suffix in (".safetensors", ".pt", ""):
            _require_absent(out / f"{key}{suffix}")


def _require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists; remove it or choose another directory")
