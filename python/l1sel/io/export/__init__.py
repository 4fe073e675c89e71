"""Writes a model as a file that runs without l1sel or the model's class."""

from l1sel.io.export.exporter import check_export_path, check_exportable, export

__all__ = ["check_export_path", "check_exportable", "export"]
