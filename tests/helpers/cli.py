"""An in-process runner for the command line."""

from typer.testing import CliRunner

from l1sel.cli.app import app


def run_cli(command_line):
    """Run l1sel with the space-separated arguments in `command_line`, and return the result."""
    return CliRunner().invoke(app, command_line.split(), catch_exceptions=False)
