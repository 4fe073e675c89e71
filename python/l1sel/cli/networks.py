"""Loads the models that the arguments name, and reads their class names."""

import contextlib
import itertools
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from l1sel.cli.arguments import ReadOptions
from l1sel.io.checkpoints.discovery import download_named_model
from l1sel.io.checkpoints.factories import call_factory, normalize_reference
from l1sel.io.checkpoints.pool import Checkpoints
from l1sel.models.adapters.huggingface.companions import read_timm_config
from l1sel.models.adapters.huggingface.config_files import CONFIG_FILE, is_config_file
from l1sel.models.adapters.huggingface.labels import get_class_names
from l1sel.utils.regular_files import read_json


class ModelLoader:
    def __init__(self, paths: Sequence[Path], sources: ReadOptions) -> None:
        self.sources = sources
        self.pool = _open_pool(list(paths), sources.model, sources.key, sources.trust)
        self.files = [path for name in self.pool for path in self.pool.files(name)]
        self._others: list[nn.Module] = []

    @cached_property
    def example(self) -> nn.Module | None:
        """One of the models, possibly without its weights. None if no candidate loads."""
        if self.pool.template is not None:
            return self.pool.template.plain_model
        return next(self.load_candidates(), None)

    def load_candidates(self, names: Sequence[str] | None = None) -> Iterator[nn.Module]:
        """Yield those of `names`, by default all, that load. The run reports the others."""
        for name in self.pool if names is None else names:
            with contextlib.suppress(ValueError):
                yield self.pool[name]

    def load_architectures(self) -> Iterator[nn.Module]:
        """Yield one candidate for each distinct config, then the teacher and the dense network."""
        groups: dict[str, list[str]] = {}
        for name in self.pool:
            paths = (path for path in self.pool.files(name) if path.name == CONFIG_FILE)
            configs = filter(is_config_file, paths)
            groups.setdefault(repr([*map(read_json, configs)]), []).append(name)
        if len(groups) > 1:
            for names in groups.values():
                yield from itertools.islice(self.load_candidates(names), 1)
        elif self.example is not None:
            yield self.example
        yield from self._others

    @cached_property
    def single_model(self) -> nn.Module:
        """The model of a command that takes a single checkpoint."""
        if len(self.pool) != 1:
            raise ValueError(f"CHECKPOINT must hold one dense model, not {len(self.pool)}")
        (model,) = self.pool.values()
        self.example = model
        return model

    def load_reference(
        self, option: str, path: Path | None, model: str | None, key: str | None
    ) -> nn.Module | None:
        """Load the teacher or the dense model, by the candidates' factory if `model` is None."""
        if path is None:
            if model or key:
                raise ValueError(f"{option}-model and {option}-key need {option}, its weights")
            return None
        try:
            if model is None and not _has_own_config(path, self.sources.trust):
                model = self.sources.model
            pool = _open_pool([path], model, key, self.sources.trust)
            if len(pool) != 1:
                raise ValueError(f"{path} holds {len(pool)} checkpoints, expected one")
            (name,) = pool
            self.files += pool.files(name)
            self._others.append(pool[name])
            return self._others[-1]
        except ValueError as error:
            raise ValueError(f"{option}: {error}") from error

    @property
    def directories(self) -> list[Path]:
        return list(dict.fromkeys(path.parent for path in self.files))

    @property
    def has_one_architecture(self) -> bool:
        """Whether all are Hugging Face models of one architecture."""
        model_types = {read_json(path)["model_type"] for path in self._find_configs()}
        return self.sources.model is None and len(model_types) == 1

    def _find_configs(self) -> Iterator[Path]:
        return filter(is_config_file, (path / CONFIG_FILE for path in self.directories))

    def read_class_names(self) -> list[str]:
        """Return the class names in the order of the outputs, or [] if they are unknown."""
        if (given := self.sources.classes) is not None:
            is_file = os.path.isfile(given)
            lines = Path(given).read_text("utf-8-sig") if is_file else given.replace(",", "\n")
            return [line.strip() for line in lines.splitlines() if line.strip()]
        labels = {path: read_json(path).get("id2label") for path in self._find_configs()}
        found = {path: _list_class_names(id_to_label) for path, id_to_label in labels.items()}
        for directory in self.directories:
            if label_names := read_timm_config(directory).get("label_names"):
                found[directory / CONFIG_FILE] = _list_class_names(label_names)
        if not found and self.pool.template is not None:
            return _list_class_names(
                get_class_names(self.example)
                or (getattr(self.example, "pretrained_cfg", None) or {}).get("label_names")
            )
        named = {tuple(map(str.casefold, names)): path for path, names in found.items() if names}
        if len(named) > 1:
            first, second, *_ = named.values()
            raise ValueError(f"{first} and {second} name their classes differently; pass --classes")
        return found[next(iter(named.values()))] if named else []


def import_callable(option: str, reference: str) -> Callable[..., Any]:
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise ValueError(f"{option} must be pkg.module:factory, not {reference!r}")
    _add_cwd_to_sys_path()
    try:
        return pkgutil.resolve_name(normalize_reference(reference))
    except Exception as error:  # importing runs the user's code
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{option} {reference} cannot be imported: {cause}") from error


def _has_own_config(path: Path, trust: bool) -> bool:
    """Return whether `path` is a transformers directory, or the name of one on Hugging Face."""
    weights = download_named_model(path, allows_pickles=not trust)
    return is_config_file((path if weights is None else weights.parent) / CONFIG_FILE)


def _open_pool(paths: list[Path], model: str | None, key: str | None, trust: bool) -> Checkpoints:
    """Open the checkpoints. Test the factory first, so that its error is not blamed on files."""
    if trust:
        _add_cwd_to_sys_path()  # the classes of a pickled module
    factory = None if model is None else import_callable("--model", model)
    pool = Checkpoints(paths, factory, key=key, trust=trust)
    try:
        if pool.template is None and factory is not None:
            call_factory(factory)
    except Exception as error:  # the user's code
        raise ValueError(f"--model {model} failed: {type(error).__name__}: {error}") from error
    return pool


def _list_class_names(id_to_label: Any) -> list[str]:
    """Return the names by class index, or [] for transformers' placeholders such as LABEL_0."""
    items = id_to_label.items() if isinstance(id_to_label, dict) else enumerate(id_to_label or ())
    pairs = sorted((int(index), str(name)) for index, name in items)
    names = [name for _, name in pairs]
    return [] if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def _add_cwd_to_sys_path() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
