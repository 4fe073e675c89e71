"""`l1sel check`."""

from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate

from l1sel.data.targets import Kind
from l1sel.io.checkpoints.pool import Checkpoints
from l1sel.models.errors import wrap_candidate_errors
from l1sel.options import Options
from l1sel.pipeline.dataset import create_context, infer_task
from l1sel.pipeline.labelling import prepare_rows
from l1sel.reporting.text import escape_text
from l1sel.sources.base import FailureLog
from l1sel.sources.network import NetworkCandidate


@torch.no_grad()
def run_check(
    pool: Checkpoints, data: Any, head: str | None, kind: Kind | None, echo: Callable[[str], object]
) -> bool:
    """Print each candidate's status, and return whether all load and run on a few rows."""
    options = Options(head=head, task=kind)
    prepared = prepare_rows(pool, data, options)
    rows, context, failures = prepared.parts[0], create_context(prepared, options), FailureLog()
    cells, outputs = {}, {}
    for key in pool:
        with failures.capture_errors(key):
            with wrap_candidate_errors():
                model = pool[key]
            network = NetworkCandidate(model, context)
            nonzero, outputs[key] = network.nonzero_count, network.outputs
            cells[key] = [
                "no refit" if network.head is None else escape_text(network.head.name),
                f"{network.metadata.width:,}",
                f"{outputs[key].size:,}",
                f"{nonzero:,}",
                f"{1 - nonzero / max(1, network.weight_count):.1%}",
            ]
    try:
        task = infer_task(rows, outputs, Options(task=prepared.kind), failures) if outputs else None
    finally:  # the table helps to explain targets that fit no head
        table = [
            [escape_text(key), "failed" if key in failures else "ok", *cells.get(key, [""] * 5)]
            for key in pool
        ]
        headers = ["candidate", "status", "head", "width", "outputs", "nonzero", "sparsity"]
        echo(tabulate(table, headers, colalign=["left"] * 3 + ["right"] * 4, disable_numparse=True))
        echo("")
        for failed, reason in failures.items():
            echo(f"Failed: {escape_text(failed)}: {escape_text(reason)}")
    purpose = f" for {task.kind} on {len(rows):,} rows" if task else ""
    echo(f"{len(pool) - len(failures):,} of {len(pool):,} ready{purpose}.")
    return not failures
