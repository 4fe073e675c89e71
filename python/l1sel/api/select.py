"""`select` and `select_features`."""

from collections.abc import Callable
from typing import Any, Protocol, cast

from l1sel.options import Options, document_options
from l1sel.pipeline.selection import run_feature_selection, run_selection
from l1sel.reporting.result import Selection
from l1sel.sources.base import as_keyed_pool
from l1sel.utils.context import isolate_torch_state

NETWORK_OPTIONS = (
    "head",
    "teacher",
    "dense",
    "repair",
    "max_drop",
    "max_macs",
    "max_ms",
    "max_bytes",
)


# These protocols show editors and type checkers the fields of `Options` as keyword arguments.
class _Select[**P](Protocol):
    def __call__(
        self, candidates: Any, data: Any, *_: P.args, **options: P.kwargs
    ) -> Selection: ...


class _SelectFeatures[**P](Protocol):
    def __call__(self, features: Any, y: Any, *_: P.args, **options: P.kwargs) -> Selection: ...


def _create_decorators[**P](
    options: Callable[P, Options],
) -> tuple[Callable[[Any], _Select[P]], Callable[[Any], _SelectFeatures[P]]]:
    def add_options(function: Any, without: tuple[str, ...] = ()) -> Any:
        document_options(function, cast(type, options), without)
        return function

    return add_options, lambda function: add_options(function, (*NETWORK_OPTIONS, "refit"))


_declare_select, _declare_select_features = _create_decorators(Options)


@_declare_select
@isolate_torch_state()
def select(candidates: Any, data: Any, **options: Any) -> Selection:
    """Find the best of many pruned networks, and return it refitted.

    Args:
        candidates: a sequence or mapping of modules, such as `Checkpoints`. None is changed.
        data: `(x, y)` as tensors or arrays, a Dataset, or a DataLoader. With `teacher` or
            `dense` it needs no labels.

    Returns:
        The winner, its figures and the history of the race.
    """
    settings = Options(**options)
    return run_selection(as_keyed_pool(candidates, "candidates"), data, settings)


@_declare_select_features
@isolate_torch_state()
def select_features(features: Any, y: Any, **options: Any) -> Selection:
    """Return the best of ready embeddings, as `select` does. Its `model` and `before` are None.

    Args:
        features: a sequence or mapping of (n, d) arrays, whose widths may differ.
        y: their shared targets. A separate `holdout` is `(features, y)` with the same keys.
    """
    settings = Options(**options)
    if settings.teacher is not None:
        raise ValueError("a teacher needs inputs; with ready features, pass its outputs as y")
    for name in NETWORK_OPTIONS:
        if getattr(settings, name):
            raise ValueError(f"{name} is for networks, and ready features have no layers")
    if not settings.refit:
        raise ValueError("refit=False is for networks: ready features have no head to keep")
    return run_feature_selection(features, y, settings)
