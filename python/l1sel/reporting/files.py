"""Writes the files of a result atomically."""

import contextlib
import filecmp
import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import nn

from l1sel.data.rows import Inputs
from l1sel.io.model_writer import (
    choose_suffix,
    require_savable,
    write_companions,
    write_model,
    write_tensors,
)
from l1sel.io.reload_check import check_config, check_weights
from l1sel.io.staging import (
    list_files,
    open_staging_directory,
    publish_files,
    remove_file,
    require_writable,
)
from l1sel.models.adapters.huggingface.config_files import CONFIG_FILE, is_config_file
from l1sel.reporting.json_report import build_report, compute_file_digest
from l1sel.reporting.records import CandidateResult, RunResult
from l1sel.utils.context import isolate_torch_state
from l1sel.utils.regular_files import read_json

MODEL_FILE = "model.safetensors"
MARKER = {"generator": "l1sel"}
# Each report starts with a marker, which distinguishes an earlier result from an unrelated file.
REPORT_MARKERS = {"report.json": b'"generator": "l1sel"', "report.html": b'content="l1sel"'}

_FRONT_FILE = re.compile(r"front-\d+(-\d+)?\.safetensors")


def check_destination(directory: Path, inputs: Sequence[Path], model: nn.Module | None) -> None:
    """Raise unless a result with the winner `model` can be saved in `directory`."""
    require_writable(directory)
    with tempfile.TemporaryDirectory(prefix="l1sel-") as temporary:
        staged = Path(temporary)
        if model is not None:
            require_savable(model)
            write_companions(model, staged)
        name = MODEL_FILE if model is None else f"model{choose_suffix(model)}"
        _find_earlier_files(directory, inputs, staged, [name, *REPORT_MARKERS, *list_files(staged)])


@isolate_torch_state()
def save_result(result: RunResult, directory: Path) -> list[str]:
    """Write `result`, check that it reloads, and return the file names, the winner's first."""
    from l1sel.reporting.html_report import render_html

    require_writable(directory)
    html = render_html(result)
    with open_staging_directory(directory) as staged:
        winner = _write_candidate(result, result.example, staged / "model")
        front = [
            winner
            if point.model is result.model and point.weight is result.weight
            else _write_candidate(point, result.example, staged / _get_front_stem(result, point))
            for point in result.front
        ]
        if result.model is not None:
            write_companions(result.model, staged, result.stored_dtypes)
            check_config(result.model, result.stored_dtypes, result.example, winner)
        report = build_report(result, winner, front)
        marked = {path.name for path in (winner, *front) if path.suffix == ".safetensors"}
        report["model_file"] = winner.name
        report["files"] = {
            name: compute_file_digest(staged / name)
            for name in list_files(staged)
            if name not in marked
        }
        text = json.dumps(report, indent=1, allow_nan=False)
        (staged / "report.json").write_text(text + "\n", "utf-8")
        (staged / "report.html").write_text(html, "utf-8")
        names = sorted(list_files(staged), key=lambda name: name != winner.name)
        earlier = _find_earlier_files(directory, result.provenance.files, staged, names)
        publish_files(staged, directory, names[::-1])
        for name in earlier.difference(names):
            remove_file(directory, name)
    return names


def _get_front_stem(result: RunResult, point: CandidateResult) -> str:
    """Return a file stem from the nonzero count, since a key may not be a valid file name."""
    same_size = [other for other in result.front if other.after.nonzero == point.after.nonzero]
    index = f"-{same_size.index(point)}" if len(same_size) > 1 else ""
    return f"front-{point.after.nonzero}{index}"


def _write_candidate(point: CandidateResult, example: Inputs, stem: Path) -> Path:
    if point.model is not None:
        try:
            path = write_model(point.model, point.stored_dtypes, stem, MARKER)
            check_weights(point.model, point.stored_dtypes, example, path)
        except ValueError as error:
            raise ValueError(f"{point.winner!r}: {error}") from error
        return path
    head = {"weight": point.weight, "bias": point.bias}
    path = stem.with_suffix(".safetensors")
    write_tensors({name: t for name, t in head.items() if t is not None}, {}, path, MARKER)
    return path


def _find_earlier_files(
    directory: Path, inputs: Sequence[Path], staged: Path, names: list[str]
) -> set[str]:
    """Return the files of an earlier result. Raise if writing `names` would overwrite others."""
    present = os.listdir(directory) if directory.is_dir() else []
    known = [n for n in present if n in (MODEL_FILE, *REPORT_MARKERS) or _FRONT_FILE.fullmatch(n)]
    earlier = {name for name in known if _has_marker(directory / name)}
    for name, digest in _read_listed_digests(directory).items():
        if digest and compute_file_digest(directory / name) == digest:
            earlier.add(name)
    for name in sorted(earlier.union(names)):
        path = directory / name
        require_writable(path.parent)
        if not os.path.lexists(path):
            continue
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise FileExistsError(f"{path} is an input of this run; choose another directory")
        # A config that the user saved beside an earlier winner describes only that winner.
        is_stale_config = name == CONFIG_FILE and MODEL_FILE in earlier and is_config_file(path)
        if not (name in earlier or is_stale_config or _are_equal(path, staged / name)):
            raise FileExistsError(f"{path} was not written by l1sel; choose another directory")
    return earlier


def _read_listed_digests(directory: Path) -> dict[str, str]:
    """Return the digests that an earlier report lists for files that cannot hold a marker."""
    report = directory / "report.json"
    if _has_marker(report):
        with contextlib.suppress(ValueError, TypeError):
            listed, root = dict(read_json(report).get("files", {})), directory.resolve()
            # These files get deleted, so an edited report must not name any outside the directory.
            return {
                name: digest
                for name, digest in listed.items()
                if ".." not in Path(name).parts
                and (directory / name).parent.resolve().is_relative_to(root)
            }
    return {}


def _has_marker(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.name in REPORT_MARKERS:
        with path.open("rb") as file:
            return REPORT_MARKERS[path.name] in file.read(256)
    try:
        with safe_open(path, "pt", backend="pread") as model:
            return MARKER.items() <= (model.metadata() or {}).items()
    except SafetensorError:
        return False


def _are_equal(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)
