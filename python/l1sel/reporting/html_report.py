"""Renders a result as HTML: a standalone page, or a fragment for a notebook."""

import base64
import io
from collections.abc import Callable

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes

from l1sel.reporting import plots, text
from l1sel.reporting.records import RunResult

MAX_CLASSES = 1000  # bounds the page: a language model has one per token

_TEMPLATES = Environment(
    loader=PackageLoader("l1sel.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(name=text.format_key, printable=text.escape_text, thousands="{:,}".format)


def render_html(result: RunResult, template: str = "page.html") -> str:
    panels = plots.list_panels(result)
    return _TEMPLATES.get_template(template).render(
        result=result,
        comparison=text.build_comparison_table(result),
        sentences=[*text.describe_verdict(result), *text.describe_refit(result)],
        effort=text.describe_run(result),
        classes=text.build_class_table(result),
        front=text.build_front_table(result) if result.front else None,
        costs_image=_render_png(plots.draw_costs, result) if plots.draw_costs in panels else None,
        race_image=_render_png(plots.draw_race, result) if len(result.history) > 1 else None,
        standings=text.build_ranking_table(result),
        as_is=text.build_reason_table(result, failed=False),
        failed=text.build_reason_table(result, failed=True),
        visible_rows=text.VISIBLE_ROWS,
        max_classes=MAX_CLASSES,
    )


def _render_png(draw: Callable[[Axes, RunResult], None], result: RunResult) -> str:
    figure, image = plots.Plot(figsize=(7.6, 4.2), layout="constrained"), io.BytesIO()
    draw(figure.add_subplot(), result)
    figure.savefig(image, format="png", dpi=150)  # notebooks strip SVG from untrusted output
    return base64.b64encode(image.getvalue()).decode()
