"""Builds the content of report.json, whose format is described in docs/results.md."""

import hashlib
import math
import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch

from l1sel.reporting.records import CandidateResult, RunResult

FORMAT_VERSION = 2  # incremented when a field is removed or changes its meaning
_RUN_FIELDS = ("task", "teacher", "rows", "held_out", "candidate_rows", "seconds", "options")
_REFIT_FIELDS = ("penalty", "pull", "scale", "head", "converged", "repaired", "notes")


def build_report(result: RunResult, model_file: Path, front_files: list[Path]) -> dict[str, Any]:
    names = {key: str(key) for key in result.candidates}
    if len(set(names.values())) < len(names):  # 1 and "1"
        names = {key: repr(key) for key in names}
    provenance = result.provenance
    content = {
        "generator": "l1sel",
        "format": FORMAT_VERSION,
        "winner": names[result.winner],
        "ties": [names[key] for key in result.ties],
        "dense": result.dense and asdict(result.dense),
        **_describe_candidate(result),
        "front": [
            {"candidate": names[point.winner], "file": path.name, **_describe_candidate(point)}
            for point, path in zip(result.front, front_files, strict=True)
        ],
        **{name: getattr(result, name) for name in _RUN_FIELDS},
        "command": provenance.command,
        "data": [_describe_file(path) for path in provenance.data],
        "checkpoints": {
            names[key]: [_describe_file(path) for path in paths]
            for key, paths in provenance.checkpoints.items()
        },
        "model_sha256": compute_file_digest(model_file),
        "environment": {
            "l1sel": version("l1sel"),
            "torch": torch.__version__,
            "python": platform.python_version(),
            "platform": platform.platform(),
            "threads": torch.get_num_threads(),
        },
        "candidates": {names[key]: asdict(record) for key, record in result.candidates.items()},
        "history": [
            {**vars(epoch), "keys": [names[key] for key in epoch.keys]} for epoch in result.history
        ],
    }
    return _convert_to_json(content)


def _describe_candidate(point: CandidateResult) -> dict[str, Any]:
    return {
        "before": point.before and asdict(point.before),
        "after": asdict(point.after),
        **{name: getattr(point, name) for name in _REFIT_FIELDS},
    }


def _describe_file(path: Path) -> dict[str, Any]:
    """Return the size and modification time. A digest would read every checkpoint again."""
    try:
        status = path.stat()
    except OSError:  # moved since the run
        return {"path": str(path), "bytes": None, "modified": None}
    return {"path": str(path), "bytes": status.st_size, "modified": status.st_mtime}


def compute_file_digest(path: Path) -> str | None:
    """Return the SHA-256 of the file at `path`, or None if it is not a regular file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _convert_to_json(value: Any) -> Any:
    """Convert `value` to strict JSON types: NaN to None, and NumPy scalars to Python's."""
    if isinstance(value, Mapping):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    return bool(value)
