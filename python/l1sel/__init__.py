"""Pick the best of many pruned networks, and get it back sparser and more accurate."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from l1sel import baselines, theory
    from l1sel.api.compress import compress
    from l1sel.api.prune_unused import prune_unused
    from l1sel.api.repair import repair
    from l1sel.api.select import select, select_features
    from l1sel.api.shrink import shrink
    from l1sel.io.checkpoints.pool import Checkpoints
    from l1sel.pruning.pool import make_pool
    from l1sel.reporting.result import Selection
    from l1sel.solvers.api import Fits, lasso, multinomial

    __version__: str

__all__ = [
    "Checkpoints",
    "Fits",
    "Selection",
    "baselines",
    "compress",
    "lasso",
    "make_pool",
    "multinomial",
    "prune_unused",
    "repair",
    "select",
    "select_features",
    "shrink",
    "theory",
]

# Imported on first use, so that `l1sel --help` does not wait for torch.
_HOMES = {
    "Checkpoints": "io.checkpoints.pool",
    "Fits": "solvers.api",
    "Selection": "reporting.result",
    "compress": "api.compress",
    "lasso": "solvers.api",
    "make_pool": "pruning.pool",
    "multinomial": "solvers.api",
    "prune_unused": "api.prune_unused",
    "repair": "api.repair",
    "select": "api.select",
    "select_features": "api.select",
    "shrink": "api.shrink",
}


def __getattr__(name: str) -> Any:
    if name in ("baselines", "theory"):
        return import_module(f"l1sel.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("l1sel")
    if name not in _HOMES:
        raise AttributeError(f"module 'l1sel' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"l1sel.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
