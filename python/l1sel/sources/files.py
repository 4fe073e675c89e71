"""Checkpoints as a source. Those of a small architecture are loaded as tensors alone.

Building a module costs more than running a few hundred rows through a small one.
"""

import os
from collections.abc import Hashable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from l1sel.io.checkpoints.pool import Checkpoints
from l1sel.models.errors import CandidateError, wrap_candidate_errors
from l1sel.models.fingerprint import copy_with_fixed_values
from l1sel.models.inspection import RunContext
from l1sel.sources.base import Candidate
from l1sel.sources.modules import ModuleSource, SourceFactory
from l1sel.sources.network import NetworkCandidate
from l1sel.utils.cache import compute_digest

TENSOR_BYTES = 1000  # the overhead of the Python objects for each cached tensor

FileStats = list[tuple[int, int, int]]  # the inode, size and modification time of each file


def create_source(
    models: Mapping[Any, Any], context: RunContext, memory_mb: float | None
) -> ModuleSource:
    source_class = CheckpointSource if type(models) is Checkpoints else ModuleSource
    return source_class(models, context, memory_mb)


class CheckpointSource(ModuleSource):
    models: Checkpoints

    def __init__(self, models: Mapping[Any, Any], context: RunContext, memory_mb: float | None):
        super().__init__(models, context, memory_mb)
        context.disposable = not self.models.trust
        self._file_stats: dict[Hashable, FileStats] = {}

    def _load_candidate(self, key: Any) -> tuple[Candidate, int]:
        before = self._file_stats.get(key) or self._stat_files(key)
        load = super()._load_candidate if self.models.template is None else self._load_state
        loaded = load(key)
        self._require_unchanged(key, before)
        return loaded

    def _load_state(self, key: str) -> tuple[Candidate, int]:
        with wrap_candidate_errors():
            state = self.models.read_state(key)

        def build() -> NetworkCandidate:
            with wrap_candidate_errors():
                model = self.models.build_model(key, state)
            return NetworkCandidate(model, self.context)

        # Narrowed models differ in their shapes, and in the settings of the layers that they kept.
        shapes = tuple((name, x.shape, x.dtype) for name, x in state.items())
        signature = shapes, repr(state.record)
        candidate, network = self._create_candidate(signature, state, build)
        if candidate is network:
            return network, network.nbytes
        return candidate, sum(tensor.nbytes + TENSOR_BYTES for tensor in state.values())

    def compute_digest(self, key: Any) -> str:
        if self.models.template is None:
            return super().compute_digest(key)
        before = self._stat_files(key)
        with wrap_candidate_errors():
            contents = compute_digest(self.get_files(key))  # with no need to build the model
        self._require_unchanged(key, before)
        return self._template_digest + contents

    @cached_property
    def _template_digest(self) -> str:
        assert self.models.template is not None
        model = copy_with_fixed_values(self.models.template.plain_model)
        return compute_digest([self.models.key, self._hash_model(model)])

    def get_files(self, key: Any) -> list[Path]:
        return self.models.files(key)

    def get_payload(self, key: Hashable) -> None:
        # Recorded before any worker reads the files, so that opening the winner detects a change.
        self._file_stats.setdefault(key, self._stat_files(key))

    def create_factory(self, payloads: Mapping[Hashable, Any]) -> SourceFactory:
        return super().create_factory(self.models)  # type: ignore[arg-type]

    def _stat_files(self, key: Hashable) -> FileStats:
        try:
            return [(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(os.stat, self.get_files(key))]
        except OSError:
            return []  # loading the file reports the error

    def _require_unchanged(self, key: Hashable, before: FileStats) -> None:
        """Raise CandidateError if the files changed, so that two versions are never mixed."""
        if self._stat_files(key) != self._file_stats.setdefault(key, before):
            raise CandidateError(f"the checkpoint of {key!r} changed during the run")
