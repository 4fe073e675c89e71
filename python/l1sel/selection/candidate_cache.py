"""Each candidate's metadata and, with `cache=`, its features and losses from earlier runs."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from l1sel.sources.base import CandidateMetadata, FailureLog, Source
from l1sel.sources.state import StateCandidate
from l1sel.utils.cache import DiskCache


class CandidateCache:
    """Keys a `DiskCache` by each candidate's digest. Without one, `get` and `put` do nothing."""

    def __init__(self, source: Source, disk_cache: DiskCache | None, failures: FailureLog) -> None:
        self.source, self.disk_cache, self.failures = source, disk_cache, failures
        self.metadata: dict[Hashable, CandidateMetadata] = {}
        self._digests: dict[Hashable, str] = {}

    def load_metadata(self, keys: Sequence[Hashable]) -> None:
        """Add the candidates `keys` to `metadata`, or to `failures`."""
        pending: dict[Hashable, StateCandidate] = {}  # of one architecture
        for key in keys:
            with self.failures.capture_errors(key):
                if self.disk_cache:
                    self._digests[key] = self.source.compute_digest(key)
                if cached := self.get(key, "metadata"):
                    text = cached[0].numpy().tobytes().decode()
                    self.metadata[key] = CandidateMetadata.from_json(text)
                elif isinstance(candidate := self.source.open(key), StateCandidate):
                    first = next(iter(pending.values()), candidate).architecture
                    if first is not candidate.architecture or len(pending) >= first.max_batch_size:
                        self._flush_pending(pending)
                    pending[key] = candidate
                else:
                    self._store_metadata(key, candidate.metadata)
        self._flush_pending(pending)

    def _flush_pending(self, pending: dict[Hashable, StateCandidate]) -> None:
        """Compute and store the metadata of `pending` in one batch, and clear it."""
        if candidates := list(pending.values()):
            results = candidates[0].architecture.compute_metadata(candidates)
            for key, metadata in zip(pending, results, strict=True):
                self._store_metadata(key, metadata)
        pending.clear()

    def _store_metadata(self, key: Hashable, metadata: CandidateMetadata) -> None:
        self.metadata[key] = metadata
        if self.disk_cache:
            text = bytearray(metadata.to_json(), "utf-8")
            self.put(key, "metadata", [torch.frombuffer(text, dtype=torch.uint8)])

    def get(self, key: Hashable, name: object) -> list[Tensor] | None:
        return self.disk_cache.get(self._digests[key], name) if self.disk_cache else None

    def put(self, key: Hashable, name: object, tensors: Sequence[Tensor]) -> None:
        if self.disk_cache:
            self.disk_cache.put(tensors, self._digests[key], name)
