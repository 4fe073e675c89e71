"""Imports the optional dependencies, and names the extra that installs a missing one."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

# Maps a module to its distribution and to the extra of l1sel that installs it.
EXTRAS = {
    "transformers": ("transformers", "transformers"),
    "PIL": ("Pillow", "images"),
    **{name: (name, "onnx") for name in ("onnx", "onnxscript", "onnxruntime")},
}


def require_installed(module: str, purpose: str) -> None:
    if find_spec(module) is None:
        package, extra = EXTRAS[module]
        raise ValueError(
            f"{purpose} needs {package}: pip install {package}, or l1sel with its extra `{extra}`"
        )


def import_optional(module: str, purpose: str) -> Any:
    """Import `module`. If it is not installed, raise a ValueError that names `purpose`."""
    require_installed(module.partition(".")[0], purpose)
    return import_module(module)
