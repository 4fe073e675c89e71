"""Keeps tensors in memory up to a budget, and on disk beyond it."""

from collections.abc import Container, Hashable, Sequence

from torch import Tensor

from l1sel.utils.scratch import ScratchFile, TensorSlot


class SpillingStore:
    """The earliest entries stay in memory: epochs scan the keys in a cycle, which defeats LRU."""

    def __init__(self, budget_bytes: float) -> None:
        self.free_bytes = budget_bytes
        self._entries: dict[Hashable, Sequence[Tensor | TensorSlot]] = {}
        self._scratch: ScratchFile | None = None

    def put(self, key: Hashable, tensors: Sequence[Tensor]) -> None:
        """Store copies of `tensors`, since a view would keep its whole base alive."""
        self._remove_entry(key)
        size = sum(tensor.nbytes for tensor in tensors)
        if size <= self.free_bytes:
            self._entries[key] = [tensor.clone() for tensor in tensors]
            self.free_bytes -= size
        else:
            self._scratch = scratch = self._scratch or ScratchFile()
            self._entries[key] = [scratch.write([tensor]) for tensor in tensors]

    def get(self, key: Hashable) -> list[Tensor]:
        """Return the tensors stored under `key`, or an empty list."""
        parts = self._entries.get(key, ())
        return [part.read() if isinstance(part, TensorSlot) else part for part in parts]

    def retain_keys(self, keys: Container[Hashable]) -> None:
        """Remove all other entries, and start a new file so that the old one can be released."""
        for key in [key for key in self._entries if key not in keys]:
            self._remove_entry(key)
        self._scratch = None

    def _remove_entry(self, key: Hashable) -> None:
        parts = self._entries.pop(key, ())
        self.free_bytes += sum(part.nbytes for part in parts if isinstance(part, Tensor))
