"""`l1sel select` and `l1sel compress`. The fast validations run before the selection."""

import itertools
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from l1sel.api.select import select
from l1sel.cli.inputs import DataReader
from l1sel.cli.networks import ModelLoader, import_callable
from l1sel.data.rows import Arity, call_model, clone_inputs, move_inputs, read_rows
from l1sel.io.checkpoints.pool import Checkpoints
from l1sel.models.adapters.huggingface.decoders import is_language_model
from l1sel.models.cloning import get_placement, weight_sharing_copy
from l1sel.options import Kind
from l1sel.reporting.files import check_destination
from l1sel.reporting.result import Selection
from l1sel.utils.context import isolate_torch_state


def choose_task(networks: ModelLoader, options: dict[str, Any]) -> Kind | None:
    """Return `--task`, or else "causal_lm" for language models on sentences without labels."""
    is_plain_text = networks.sources.text and not networks.sources.target
    is_inferred = is_plain_text and options["task"] is None and options.get("loss") is None
    return "causal_lm" if is_inferred and is_language_model(networks.example) else options["task"]


def read_data(inputs: DataReader, data: Path, options: dict[str, Any]) -> Any:
    """Return the rows, and parse the string values of `options` in place."""
    rows, options["groups"] = inputs.read(data, options["groups"])
    holdout = options["holdout"]
    try:
        options["holdout"] = holdout if holdout == "auto" else float(holdout)
    except ValueError:
        if not os.path.exists(holdout):
            raise ValueError(f"--holdout must be a fraction or a file, not {holdout!r}") from None
        options["holdout"] = inputs.read(Path(holdout)).rows
    if (weights := options["class_weight"]) not in (None, "balanced"):
        try:
            options["class_weight"] = [float(weight) for weight in weights.split(",")]
        except ValueError:
            expected = "'balanced' or comma-separated numbers"
            raise ValueError(f"--class-weight must be {expected}, not {weights!r}") from None
    if options["loss"] is not None:
        options["loss"] = import_callable("--loss", options["loss"])
    return rows


def require_separate_output(out: Path | None, pool: Checkpoints, given: Sequence[Path]) -> None:
    """Raise if `out` is among the candidates, where the next run would load it as one."""
    if out is None:
        return
    parents = set(map(Path.resolve, {path.parent for name in pool for path in pool.files(name)}))
    searched = {path.resolve() for path in given if path.is_dir()} - parents  # recursively
    if out.resolve() in parents or any(map(out.resolve().is_relative_to, searched)):
        raise ValueError(f"--out {out} holds the candidates, so the result would become one")


def check_outputs(inputs: DataReader, out: Path | None, export: Path | None) -> None:
    files = [*inputs.files, *inputs.networks.files]
    if out is not None:
        check_destination(out, files, inputs.networks.example)
    if export is not None:
        from l1sel.io.export import check_export_path

        if export.exists() and any(path.exists() and export.samefile(path) for path in files):
            raise FileExistsError(f"{export} is an input of this run; choose another name")
        check_export_path(export)
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of a missing torchvision


@isolate_torch_state()
def try_export(networks: ModelLoader, rows: Any, export: Path | None) -> Any:
    """Export a candidate, so that a model that cannot be exported is rejected before the run.

    Return `rows`, or an equivalent iterator if its first batch was consumed. Nothing is tried if
    the candidates differ in architecture, since the winner's is then unknown.
    """
    is_uniform = networks.pool.template is not None or networks.has_one_architecture
    if export is None or not (is_uniform or len(networks.pool) == 1):
        return rows
    from l1sel.io.export import check_exportable

    sample = rows
    if isinstance(rows, Iterator):
        sample = [next(rows)]
        rows = itertools.chain(sample, rows)
    example = read_rows(sample, arity=Arity(1, 1)).get_probe()
    for model in networks.load_candidates():
        try:
            call_model(
                weight_sharing_copy(model),
                clone_inputs(move_inputs(example, *get_placement(model))),
            )
        except Exception:  # the user's code; the run reports this candidate
            continue
        try:
            check_exportable(model, example, export)
        except ValueError as error:
            raise ValueError(f"--export would fail after the run: {error}") from error
        break
    return rows


def run_select(
    inputs: DataReader, rows: Any, cluster: str | None, options: dict[str, Any]
) -> Selection:
    with _connect_to_ray(cluster):
        return record_provenance(select(inputs.networks.pool, rows, **options), inputs)


def record_provenance(result: Selection, inputs: DataReader) -> Selection:
    provenance = result.provenance
    candidates = {path for paths in provenance.checkpoints.values() for path in paths}
    others = [path for path in inputs.networks.files if path not in candidates]
    provenance.data = [path.absolute() for path in (*inputs.files, *others)]
    arguments = sys.argv[1:]
    provenance.command = {"arguments": arguments, "folder": os.getcwd(), "columns": inputs.columns}
    inputs.attach_preprocessing(result.model)
    return result


def _connect_to_ray(address: str | None) -> AbstractContextManager[object]:
    if address is None:
        return nullcontext()
    import ray

    return ray.init(address, logging_level=logging.WARNING)
