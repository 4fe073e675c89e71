"""The return type of `select` and `compress`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from l1sel.reporting.records import RunResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Selection(RunResult):
    """The refitted winner, and the history of the race. Print it for a summary."""

    def plot(self) -> "Figure":
        """Return a figure of the race, and of quality against cost."""
        from l1sel.reporting.plots import plot_result

        return plot_result(self)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its reports, over an earlier result only, and check the reload."""
        from l1sel.reporting.files import save_result

        save_result(self, Path(folder).expanduser())

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write an `.onnx` or `.pt2` file that runs without l1sel or the model's class."""
        from l1sel.io.export import export

        if self.model is None:
            raise ValueError("cannot export: model is None after select_features; use save()")
        return export(self.model, self.example, path)

    def _repr_html_(self) -> str:
        from l1sel.reporting.html_report import render_html

        return render_html(self, "result.html")

    def __repr__(self) -> str:
        from l1sel.reporting.text import format_summary

        return format_summary(self)
