"""`Checkpoints`: a pool of candidates that are read from files on demand."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import nn

from l1sel.io.checkpoints.discovery import Paths, find_entries, read_masks
from l1sel.io.checkpoints.factories import Factory, call_factory
from l1sel.io.checkpoints.pickles import TrustRequiredError
from l1sel.io.checkpoints.reading import FileContent, read_shards
from l1sel.io.checkpoints.template import CheckpointState, Template
from l1sel.io.checkpoints.trusted import load_trusted
from l1sel.models.adapters.huggingface.config_files import (
    CONFIG_FILE,
    build_from_config,
    is_config_file,
)
from l1sel.models.adapters.huggingface.configs import set_source
from l1sel.models.adapters.huggingface.modeling import is_pretrained
from l1sel.models.adapters.huggingface.weights import is_headless_checkpoint
from l1sel.models.origin import Origin, set_origin
from l1sel.utils.context import isolate_torch_state
from l1sel.utils.extras import require_installed
from l1sel.utils.regular_files import read_json

logger = logging.getLogger(__name__)

_TRUST_HINT = "Loading it would run code: pass trust=True or --trust if you trust the file"


class Checkpoints(Mapping[str, nn.Module]):
    """A mapping from name to module. Each look-up reads that candidate's files.

    Args:
        paths: a directory, a file, an "owner/name" on Hugging Face, or several of these.
        model: builds the architecture when called with no arguments. A module serves too.
            Hugging Face directories and whole pickled modules need none.
        key: where a file holds several models, the key of the one to load.
        trust: also load pickled modules and exported programs, which can run any code. Without
            it, nothing in a file runs.
    """

    def __init__(
        self,
        paths: Paths,
        model: Factory | None = None,
        *,
        key: str | None = None,
        trust: bool = False,
    ) -> None:
        if model is not None and not callable(model):
            raise TypeError(f"model must be a function that builds the network, not {model!r}")
        if not isinstance(trust, bool):
            raise TypeError(f"trust must be True or False, not {trust!r}")
        self.factory, self.key, self.trust = model, key, trust
        self._entries = find_entries(paths, with_configs=model is None, trust=trust)
        self._last_description: tuple[dict[str, Any], bool] | None = None
        self._last_template: Template | None = None
        configs = {entry.config for entry in self._entries.values() if entry.config}
        if any(map(is_config_file, configs)):
            require_installed("transformers", "a Hugging Face directory")
        elif model is None and not trust and self._entries:
            raise ValueError(
                "pass model= or --model, which builds the network. Only Hugging Face directories "
                "need none, and whole pickled modules, which need trust=True or --trust"
            )

    @cached_property
    def template(self) -> Template | None:
        """The model from which every candidate differs only in its tensors, or None."""
        if self.factory is None or self.trust:
            return None
        return self._factory_template if self._factory_template.takes_only_tensors else None

    def files(self, name: str) -> list[Path]:
        """Return the candidate's weights file, then any shards, config and mask files."""
        return self._entries[name].files

    @isolate_torch_state()
    def __getitem__(self, name: str) -> nn.Module:
        entry = self._entries[name]
        if (
            self.factory is not None
            or (entry.config and is_config_file(entry.config))
            or not self.trust
        ):
            try:
                return self.build_model(name, self.read_state(name))
            except TrustRequiredError:
                if not self.trust:
                    raise
                logger.debug("unpickling checkpoint %r, which holds more than tensors", name)
        try:
            if entry.masks or entry.shards:
                raise ValueError("mask files and shards cannot be combined with a pickled module")
            model = load_trusted(entry.weights, self.key, self._get_blank_factory(entry.config))
        except ValueError as error:
            raise self._prefix_error(name, error) from error
        for module in model.modules():  # an exported module refuses eval()
            module.training = False
        self._set_source(model, name)
        set_origin(model, Origin(self.files(name), {}))
        return model

    def read_state(self, name: str) -> CheckpointState:
        """Return the candidate's tensors, under the model's names and with masks applied."""
        entry = self._entries[name]
        try:
            masks = [read_masks(path) for path in entry.masks]
            content = read_shards(entry.shards or [entry.weights])
            if self.factory is None and entry.config is None and content.trust_reason:
                raise TrustRequiredError(content.trust_reason)
            return self._get_template(entry.config, content).match_state(content, masks)
        except ValueError as error:
            raise self._prefix_error(name, error) from error

    def build_model(self, name: str, state: CheckpointState) -> nn.Module:
        """Return a new module that holds `state`, the result of `read_state(name)`."""
        try:
            model, dtypes, assumptions = state.template.build_model(state)
        except ValueError as error:
            raise self._prefix_error(name, error) from error
        self._set_source(model, name)
        notes = [f"{self._describe_files(name)}: {note}." for note in (*assumptions, *state.notes)]
        for note in notes[: len(assumptions)]:
            warnings.warn(note, stacklevel=4)
        set_origin(model, Origin(self.files(name), dtypes, tuple(notes)))
        return model

    @cached_property
    def _factory_template(self) -> Template:
        assert self.factory is not None
        return Template(self.factory, self.key)

    def _get_template(self, config: Path | None, content: FileContent) -> Template:
        if self.factory is not None:
            return self._factory_template
        if config is None:
            raise ValueError(f"the file has no {CONFIG_FILE} beside it; pass model= or --model")
        headless = is_headless_checkpoint(config, map(".".join, content.tensors))
        description = read_json(config), headless
        # The candidates of a sweep mostly share one config.
        if self._last_template is None or self._last_description != description:
            # A config cannot hold all of a block's settings, such as its index before a drop.
            factory = partial(build_from_config, config, headless)
            self._last_template = Template(factory, self.key, prefers_record=True)
            self._last_description = description
        return self._last_template

    def _get_blank_factory(self, config: Path | None) -> Callable[[], nn.Module] | None:
        if (factory := self.factory) is not None:
            return lambda: copy.deepcopy(call_factory(factory))
        return partial(build_from_config, config) if config and is_config_file(config) else None

    def _set_source(self, model: nn.Module, name: str) -> None:
        directory = self._entries[name].weights.parent
        if is_pretrained(model) and is_config_file(directory / CONFIG_FILE):
            set_source(model, str(directory))

    def _describe_files(self, name: str) -> str:
        entry = self._entries[name]
        weights = entry.weights.name
        if "/" in name or name == entry.weights.parent.name:
            weights = f"{entry.hub_name or entry.weights.parent.name}/{weights}"
        return " with ".join([weights, *(path.name for path in entry.masks)])

    def _prefix_error(self, name: str, error: ValueError) -> ValueError:
        if isinstance(error, TrustRequiredError):
            return TrustRequiredError(f"{self._describe_files(name)}: {error}. {_TRUST_HINT}")
        return ValueError(f"{self._describe_files(name)}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the templates, which a worker builds again."""
        state = vars(self) | {"_last_template": None}
        return {k: v for k, v in state.items() if k not in ("template", "_factory_template")}

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<Checkpoints: {len(self):,} candidates>"
