"""Formats a result as sentences and tables."""

from collections.abc import Callable, Hashable
from typing import Any

from tabulate import tabulate

from l1sel.models.adapters.huggingface.labels import get_class_names
from l1sel.reporting.fidelity import NEIGHBOR_COUNT
from l1sel.reporting.records import CandidateRecord, Metrics, RunResult

Table = list[list[str]]  # whose first row is the header

MAX_LISTED = 3  # ties or failures in the summary, which should fit on a screen
SMALL_HOLDOUT_ROWS = 100  # with fewer, an accuracy's interval is over five points either way
VISIBLE_ROWS = 12  # the HTML report collapses the rest of a table
MAIN_FIGURES = "cosine", "rank_correlation", "perplexity", "accuracy"  # the first that applies
COST_LABELS = {
    "nonzero": "nonzero weights",
    "macs": "MACs per row",
    "bytes": "bytes",
    "ms": "latency per row (ms)",
    "custom": "custom cost",
}


def escape_text(value: object) -> str:
    """Return `value` with control characters escaped, so that it is safe in a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def format_key(key: Hashable) -> str:
    return f"#{key}" if isinstance(key, int) else escape_text(key)


def format_summary(result: RunResult) -> str:
    lines = [f"Winner: {format_key(result.winner)}", *describe_verdict(result), ""]
    for table in (
        build_comparison_table(result),
        build_front_table(result) if result.front else None,
    ):
        lines += [_format_table(table), ""] if table else []
    lines.append("In parentheses: 95% confidence intervals.")
    lines += [*describe_refit(result), *_list_hints(result), describe_run(result)]
    failed = [(key, r.reason) for key, r in result.candidates.items() if r.status == "failed"]
    lines += [
        f"Failed: {format_key(key)}: {escape_text(reason)}" for key, reason in failed[:MAX_LISTED]
    ]
    if len(failed) > MAX_LISTED:
        lines.append(f"Failed: {len(failed) - MAX_LISTED:,} more; the report lists them all.")
    return "\n".join(lines + [escape_text(note) for note in result.notes])


def describe_verdict(result: RunResult) -> list[str]:
    """Compare the winner with the rest. A margin is given only if both ran on all rows."""
    winner, *others = result.ranking
    if not others:
        return []
    best, runner_up = result.candidates[winner], result.candidates[others[0]]
    name = format_key(others[0])
    if runner_up.loss is None:
        return ["No other candidate was evaluated."]
    if (drop := result.options["max_drop"]) is not None:
        return [f"The goal was the cheapest candidate within max_drop={drop:g} of the dense one."]
    assert best.loss is not None
    stage, last_epoch = " before repair" if result.repaired else "", result.history[-1]
    if result.repaired and winner not in last_epoch.survivors:
        return [f"{name} led the race, but the winner was better after repair."]
    if ties := result.ties:
        names = ", ".join(map(format_key, ties[:MAX_LISTED]))
        more = f" and {len(ties) - MAX_LISTED:,} more" if len(ties) > MAX_LISTED else ""
        return [f"Not distinguishable on {last_epoch.rows:,} rows{stage}: {names}{more}."]
    if runner_up.status == "finalist":
        margin = f"{runner_up.loss / best.loss - 1:.1%} " if best.loss > 0 else ""
        return [f"Runner-up: {name}, whose loss in the race was {margin}higher{stage}."]
    text = f"The others were dropped early, the last ({name}) after {runner_up.rows:,} rows."
    if result.options["method"] == "race":
        tolerance = f"{100 * result.options['tolerance']:g}%"
        text += f" Some may be as good, but a loss over {tolerance} lower{stage} is unlikely."
    return [text]


def build_comparison_table(result: RunResult) -> Table:
    """Return the metrics of the dense network, and of the winner before and after its refit."""
    stages = _get_stage_metrics(result)
    table = [[f"On {describe_rows(result)}", *stages]]
    for label, format_cell in _get_formatters(result).values():
        if format_cell(result.after):
            table.append([label, *map(format_cell, stages.values())])
    return table


def describe_rows(result: RunResult) -> str:
    """Describe the rows on which the reported metrics were measured."""
    return f"{result.held_out:,} held-out rows" if result.held_out else "the training rows"


def get_main_figure(result: RunResult) -> tuple[str, str]:
    """Return the `Metrics` field by which the task is judged, and its label."""
    name = next((name for name in MAIN_FIGURES if getattr(result.after, name) is not None), "loss")
    return name, _get_formatters(result)[name][0]


def build_front_table(result: RunResult) -> Table:
    """Return the metrics of each refitted candidate on the Pareto front."""
    kind, formatters = get_cost_kind(result), _get_formatters(result)
    columns = {"Pareto front": [format_key(point.winner) for point in result.front]}
    for name in (*MAIN_FIGURES, "loss", "nonzero", kind):
        if name == "custom":
            costs = (get_cost(result, point.winner, point.after, kind) for point in result.front)
            columns[COST_LABELS[name]] = [f"{cost:g}" for cost in costs]
        else:
            label, format_cell = formatters[name]
            if format_cell(result.after):
                columns[label] = [format_cell(point.after) for point in result.front]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def get_cost_kind(result: RunResult) -> str:
    """Return the `COST_LABELS` key of the front's cost, or else of one that varies in the pool."""
    requested = result.options["front"]
    if requested and isinstance(requested, dict):
        return "custom"
    if requested:
        return requested if requested in COST_LABELS else "nonzero"
    records = [record for record in result.candidates.values() if record.loss is not None]
    kinds = ("ms", "macs", "nonzero", "bytes")
    return next((k for k in kinds if len({getattr(r, k) for r in records}) > 1), "nonzero")


def get_cost(
    result: RunResult, key: Hashable, costs: Metrics | CandidateRecord, kind: str
) -> float:
    return result.options["front"][str(key)] if kind == "custom" else getattr(costs, kind) or 0


def build_class_table(result: RunResult) -> Table:
    """Return per-class recall and precision. A long table is sorted by the change in recall."""
    if (recall := result.after.recall) is None:
        return []
    columns = {
        f"{kind.title()}, {name}": getattr(metrics, kind)
        for kind in ("recall", "precision")
        for name, metrics in _get_stage_metrics(result).items()
    }
    baseline = next(iter(columns.values()))
    gains = {k: value - baseline[k] for k, value in enumerate(recall) if value is not None}
    classes = sorted(gains, key=gains.__getitem__) if len(gains) > VISIBLE_ROWS else list(gains)
    names = get_class_names(result.model)
    names = names if len(names) == len(recall) else {}  # every Hugging Face config has some
    return [["Class", *columns]] + [
        [escape_text(names.get(k, k)), *(_format_percent(values[k]) for values in columns.values())]
        for k in classes
    ]


def build_ranking_table(result: RunResult) -> Table:
    """Return the ranking without failed candidates, with losses for those run on all rows."""
    ranked = ((key, result.candidates[key]) for key in result.ranking)
    records = {key: record for key, record in ranked if record.status != "failed"}
    losses = {key: r.loss for key, r in records.items() if r.rows == result.rows}
    lowest = min((loss for loss in losses.values() if loss is not None), default=0.0)
    ties, formatters = set(result.ties), _get_formatters(result)

    def format_status(key: Hashable, record: CandidateRecord) -> str:
        if record.status == "eliminated":
            return f"eliminated after {record.rows:,} rows"
        if record.status == "over_budget":
            return f"not run: {record.reason}"
        return "not distinguishable" if key in ties else record.status

    def format_loss_gap(loss: float | None) -> str:
        if loss is None or loss == lowest:
            return "" if loss is None else "lowest"
        return f"+{loss / lowest - 1:.1%}" if lowest > 0 else f"+{loss - lowest:.3g}"

    columns = {
        "Candidate": [format_key(key) for key in records],
        "Status": [format_status(*item) for item in records.items()],
        f"Loss on all {result.rows:,} rows": [format_loss_gap(losses.get(key)) for key in records],
    }
    for label, format_cell in map(formatters.__getitem__, ("nonzero", "macs", "bytes", "ms")):
        if any(cells := [format_cell(record) for record in records.values()]):
            columns[label[0].upper() + label[1:]] = cells
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def build_reason_table(result: RunResult, failed: bool) -> Table:
    """Return why candidates failed or, if not `failed`, why they were scored without a refit."""
    table = [["Candidate", "Reason"]]
    for key in result.ranking:
        record = result.candidates[key]
        reason = record.reason if failed else record.rows and record.as_is
        if reason and failed == (record.status == "failed"):
            table.append([format_key(key), escape_text(reason)])
    return table


def describe_refit(result: RunResult) -> list[str]:
    """Describe how the winner was repaired and refitted, and what its metrics refer to."""
    as_is, lines = result.candidates[result.winner].as_is, []
    if result.repaired and result.dense is None:
        lines.append("The winner's normalization statistics were refreshed.")
    elif result.repaired:
        lines.append("The winner's layers were refitted to the dense network, in order.")
    if as_is is not None:
        lines.append(f"The winner was scored without a head refit: {escape_text(as_is)}.")
    elif result.penalty is None:
        stage = "repaired" if result.repaired else "pruned"
        line = f"The winner keeps the head of the {stage} model: no refit was significantly better."
        scaling = " Its logits were rescaled, which changes no prediction."
        lines.append(line if result.scale == 1 else line + scaling)
    elif max_nonzero := result.options["max_nonzero"]:
        lines.append(f"The head minimizes the loss with at most {max_nonzero:,} nonzero weights.")
    else:
        pull = f", pull {result.pull:.3g}" if result.pull else ""
        lines.append(f"The head was refitted (penalty {result.penalty:.3g}{pull}).")
    if over_budget := sum(r.status == "over_budget" for r in result.candidates.values()):
        lines.append(f"Over budget, and not evaluated: {over_budget:,} of the candidates.")
    if result.after.agreement is not None and result.task == "regression":
        lines.append("Agreement compares the largest output, and is meaningful only for logits.")
    if result.teacher:
        lines.append("All metrics measure agreement with the teacher, not with true labels.")
    if 0 < result.held_out < SMALL_HOLDOUT_ROWS:
        lines.append(
            f"Too few rows are held out to show a drop of a few points: {result.held_out:,}, "
            f"where it takes {SMALL_HOLDOUT_ROWS}. Pass more data, or a larger holdout."
        )
    return lines


def describe_run(result: RunResult) -> str:
    count = len(result.candidates)
    fraction = result.candidate_rows / (count * result.rows)
    seconds = f"{result.seconds:,.{0 if result.seconds >= 10 else 2}f} s"
    totals = f"{count:,} candidate{'s' * (count != 1)}, {result.rows:,} rows, {seconds}"
    if fraction >= 1:
        return f"{totals}."
    return f"{totals}: {fraction:.0%} of the forward passes of an exhaustive evaluation."


def _get_stage_metrics(result: RunResult) -> dict[str, Metrics]:
    stages = {"dense": result.dense, "pruned": result.before, "refitted": result.after}
    return {name: metrics for name, metrics in stages.items() if metrics is not None}


def _list_hints(result: RunResult) -> list[str]:
    """Return hints for the printed summary, which the saved report omits."""
    lines = []
    if result.head is not None and result.dense is None and not result.repaired:
        lines.append("With dense=, earlier layers are refitted too, which often gains much more.")
    is_multi_output = result.weight is not None and len(result.weight) > 1
    is_inferred_regression = result.task == "regression" and not result.options["task"]
    if result.teacher and is_inferred_regression and is_multi_output:
        lines.append("If the teacher returns logits, task='classification' fits probabilities.")
    return lines


def _get_formatters(result: RunResult) -> dict[str, tuple[str, Callable[[Any], str]]]:
    """Return each metric's label and cell formatter, which returns "" for a missing value."""

    def format_accuracy(metrics: Metrics) -> str:
        if metrics.accuracy_interval is None:
            return _format_percent(metrics.agreement)  # of outputs that may be logits
        low, high = metrics.accuracy_interval
        return f"{metrics.accuracy:.1%} ({low:.1%} to {high:.1%})"

    def format_cosine(metrics: Metrics) -> str:
        if metrics.cosine is None:
            return ""
        high, low = (max(-1, 1 - loss) for loss in metrics.loss_interval)
        return f"{metrics.cosine:.4f} ({low:.3f} to {min(1, high):.3f})"

    def format_loss(metrics: Metrics) -> str:
        if metrics.cosine is not None:  # the loss is 1 - cosine
            return ""
        low, high = metrics.loss_interval
        return f"{metrics.loss:.4g} ({low:.3g} to {high:.3g})"

    def format_count(value: int | None) -> str:
        return "" if value is None else f"{value:,}"

    def format_field(name: str, specification: str) -> Callable[[Metrics], str]:
        return lambda m: "" if (x := getattr(m, name)) is None else format(x, specification)

    accuracy_label = "agreement" if result.teacher else "accuracy"
    if result.task == "causal_lm":
        accuracy_label = "next-token accuracy"
    return {
        "cosine": ("cosine", format_cosine),
        "overlap": (
            f"top-{NEIGHBOR_COUNT} neighbor overlap",
            format_field("neighbor_overlap", ".1%"),
        ),
        "rank_correlation": ("rank correlation", format_field("rank_correlation", ".4f")),
        "perplexity": ("perplexity", format_field("perplexity", ",.2f")),
        "accuracy": (accuracy_label, format_accuracy),
        "balanced": (f"balanced {accuracy_label}", lambda m: _format_percent(m.balanced_accuracy)),
        "loss": ("loss against the teacher" if result.teacher else "loss", format_loss),
        "nonzero": (COST_LABELS["nonzero"], lambda m: format_count(m.nonzero)),
        "head": ("nonzero head weights", lambda m: format_count(m.head_nonzero or None)),
        "macs": (COST_LABELS["macs"], lambda m: format_count(m.macs)),
        "bytes": (COST_LABELS["bytes"], lambda m: format_count(m.bytes)),
        "ms": (COST_LABELS["ms"], format_field("ms", ".3g")),
    }


def _format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"


def _format_table(rows: Table) -> str:
    alignment = ("left", *["right"] * (len(rows[0]) - 1))
    return tabulate(rows, headers="firstrow", colalign=alignment, disable_numparse=True)
