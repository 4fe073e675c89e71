"""Formats the line of Python that loads a saved model."""

from pathlib import Path

from torch import nn

from l1sel.io.checkpoints.factories import normalize_reference
from l1sel.models.adapters.huggingface.loading import format_pretrained_code


def format_load_code(model: nn.Module, weights: Path, factory: str | None = None) -> str:
    """Return one line of Python that assigns `model`, as just saved in the file `weights`.

    `factory` is the "pkg.module:name" that builds the original network. If the line needs one and
    none is given, it refers to `build_model`. Paths and names appear only in string literals.
    """
    if (code := format_pretrained_code(model, weights)) is not None:
        return code
    imports, builder = "l1sel", "build_model"
    if factory is not None:
        imports, builder = (
            "l1sel, pkgutil",
            f"pkgutil.resolve_name({normalize_reference(factory)!r})",
        )
    trust = ", trust=True" if weights.suffix == ".pt" else ""
    pool = f"l1sel.Checkpoints({str(weights)!r}, {builder}{trust})"
    return f"import {imports}; (model,) = {pool}.values()"
