"""Plots the race, and quality against cost.

Race losses are plotted relative to each other. They are measured on other rows than the losses
in the report's table, so their absolute values are not comparable with those.
"""

import io
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from l1sel.reporting import text
from l1sel.reporting.records import Epoch, Metrics, RunResult

Coordinates = tuple[float, float]

# In drawing order, from back to front.
STYLES: dict[str, dict[str, Any]] = {
    "eliminated": {"label": "eliminated", "color": "#8a919c", "marker": "x", "s": 16, "lw": 0.8},
    "finalist": {"label": "finalist", "color": "#1f6fb2", "marker": "o", "s": 22},
    "winner": {"label": "winner", "color": "#d1495b", "marker": "*", "s": 150},
}
DENSE_STYLE: dict[str, Any] = {"label": "dense", "color": "#1c2330", "marker": "s", "s": 26}
MAX_LABELS, MAX_LABEL_LENGTH = 10, 30  # what fits beside a plot


class Plot(Figure):
    """A figure that shows in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


def list_panels(result: RunResult) -> list[Callable[[Axes, RunResult], None]]:
    """Return a drawing function per panel. Precomputed features have a cost only on a front."""
    return [draw_race, draw_costs] if result.model is not None or result.front else [draw_race]


def plot_result(result: RunResult) -> Plot:
    draw_functions = list_panels(result)
    figure = Plot(figsize=(6.4 * len(draw_functions), 4.2), layout="constrained")
    for index, draw in enumerate(draw_functions, 1):
        draw(figure.add_subplot(1, len(draw_functions), index), result)
    return figure


def draw_race(axes: Axes, result: RunResult) -> None:
    history = result.history
    lowest = [min(epoch.loss) for epoch in history]
    units = lowest if min(lowest) > 0 else [1.0] * len(history)
    paths: dict[Hashable, list[Coordinates]] = defaultdict(list)
    for index, epoch in enumerate(history):
        for key, loss in zip(epoch.keys, epoch.loss, strict=True):
            paths[key].append((index, (loss - lowest[index]) / units[index]))
    bands = [_get_median_band(epoch) / unit for epoch, unit in zip(history, units, strict=True)]
    axes.bar(range(len(history)), bands, 0.3, color="#cfe3f3", label="confidence band (median)")
    for status, style in STYLES.items():
        lines = [path for key, path in paths.items() if result.candidates[key].status == status]
        width, alpha = (2.0, 1.0) if status == "winner" else (0.8, _get_opacity(len(lines)))
        axes.add_collection(LineCollection(lines, colors=style["color"], lw=width, alpha=alpha))
        _draw_markers(axes, [line[-1] for line in lines], style)
    labels = [f"{epoch.rows:,}\n{len(epoch.keys):,}" for epoch in history]
    step = 1 + len(history) // 12
    axes.set_xticks(range(len(history))[::step], labels[::step])
    axes.set(title="Race", xlabel="rows evaluated, and candidates remaining")
    axes.set(ylabel="loss relative to the lowest", xlim=(-0.5, len(history) - 0.5))
    _style_axes(axes, relative=min(lowest) > 0)


def draw_costs(axes: Axes, result: RunResult) -> None:
    """Plot the Pareto front or, without one, all candidates on the rows common to all."""
    kind = text.get_cost_kind(result)
    points = (_draw_front if result.front else _draw_candidates)(axes, result, kind)
    stage = "refitted" if result.front else "pruned"
    axes.set(title="Quality against cost", xlabel=f"{text.COST_LABELS[kind]}, {stage}")
    if kind != "custom":  # from zero, so that small differences look small
        axes.set_xlim(0, 1.05 * axes.dataLim.xmax)
    if kind in ("nonzero", "macs", "bytes"):
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=" "))
    _label_points(axes, result, points)


def _draw_candidates(axes: Axes, result: RunResult, kind: str) -> dict[Hashable, Coordinates]:
    """Return each candidate's point. The dense model has no loss here, so it is a line."""
    epoch = max(reversed(result.history), key=lambda epoch: len(epoch.keys))
    losses, records = dict(zip(epoch.keys, epoch.loss, strict=True)), result.candidates
    winner_loss = losses[result.winner]
    unit = winner_loss if winner_loss > 0 else 1
    points = {
        key: (text.get_cost(result, key, records[key], kind), (losses[key] - winner_loss) / unit)
        for key in result.ranking
        if key in losses and records[key].status != "failed"
    }
    for status, style in STYLES.items():
        _draw_markers(axes, [points[key] for key in points if records[key].status == status], style)
    if result.dense is not None and (cost := getattr(result.dense, kind)):
        axes.axvline(cost, color=DENSE_STYLE["color"], ls=":", label="dense")
    axes.set_ylabel(f"loss relative to the winner,\non {epoch.rows:,} common rows")
    _style_axes(axes, relative=winner_loss > 0)
    return points


def _draw_front(axes: Axes, result: RunResult, kind: str) -> dict[Hashable, Coordinates]:
    figure_name, label = text.get_main_figure(result)

    def get_point(key: Hashable, metrics: Metrics) -> Coordinates:
        return text.get_cost(result, key, metrics, kind), getattr(metrics, figure_name)

    points = {point.winner: get_point(point.winner, point.after) for point in result.front}
    axes.plot(*zip(*points.values(), strict=True), color=STYLES["finalist"]["color"], lw=0.8)
    points.pop(result.winner, None)
    _draw_markers(axes, list(points.values()), STYLES["finalist"] | {"label": "Pareto front"})
    winner_point = get_point(result.winner, result.after)
    _draw_markers(axes, [winner_point], STYLES["winner"])
    if result.dense is not None and kind != "custom":
        _draw_markers(axes, [get_point(None, result.dense)], DENSE_STYLE)
    axes.set_ylabel(f"{label} on {text.describe_rows(result)}")
    if figure_name == "accuracy":
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    _style_axes(axes, relative=False)
    return {result.winner: winner_point} | points


def _label_points(axes: Axes, result: RunResult, points: dict[Hashable, Coordinates]) -> None:
    """Label the points in a column beside the plot, where the labels cannot overlap.

    If there are too many, the winner has priority, then the best at each cost, then the rest.
    """
    best_at_cost: dict[float, Hashable] = {}
    for key, (cost, _) in points.items():
        best_at_cost.setdefault(cost, key)
    keys = list(dict.fromkeys([*best_at_cost.values(), *points]))[:MAX_LABELS]
    ranks = {key: rank for rank, key in enumerate(result.ranking, 1)}
    for row, key in enumerate(sorted(keys, key=lambda key: points[key][1])):  # by y
        axes.annotate(
            _format_label(text.format_key(key), ranks[key]),
            points[key],
            (1.03, (row + 0.5) / len(keys)),
            textcoords="axes fraction",
            arrowprops={"arrowstyle": "-", "color": "#c9ced6", "lw": 0.5, "relpos": (0, 0.5)},
            color=STYLES["winner"]["color"] if key == result.winner else "#1c2330",
            size="small",
            va="center",
            zorder=2,
            parse_math=False,
            usetex=False,
        )


def _format_label(name: str, rank: int) -> str:
    """Return `name` as a label. If it is truncated or lacks glyphs, append `rank`."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    half = MAX_LABEL_LENGTH // 2
    short = name if len(name) <= MAX_LABEL_LENGTH else f"{name[: half - 4]}...{name[-half:]}"
    label = "".join(char if font.get_char_index(ord(char)) else "?" for char in short)
    return name if label == name else f"{label} (rank {rank})"


def _get_median_band(epoch: Epoch) -> float:
    """Return the median band without the leader's, which eliminates no candidate."""
    ranked = sorted(zip(epoch.loss, epoch.band, strict=True))
    return statistics.median([band for _, band in ranked[1:]] or [0])


def _get_opacity(count: int) -> float:
    return min(0.8, max(0.08, 20 / max(1, count)))


def _draw_markers(axes: Axes, points: Sequence[Coordinates], style: dict[str, Any]) -> None:
    if points:
        axes.scatter(*zip(*points, strict=True), zorder=3, **style)


def _style_axes(axes: Axes, relative: bool) -> None:
    axes.use_sticky_edges = False
    if relative and axes.dataLim.ymax > 3:  # outliers would compress the other points
        axes.set_yscale("symlog", linthresh=0.1)
    if relative:
        axes.yaxis.set_major_formatter(lambda fraction, _: f"{100 * round(fraction, 9):+,g}%")
    axes.autoscale(axis="y")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=4, frameon=False)
