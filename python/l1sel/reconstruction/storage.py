"""Keeps intermediate tensors in memory up to a budget, and in a temporary file beyond it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from l1sel.utils.scratch import ScratchFile


@dataclass
class ActivationBudget:
    """The bytes of activations that may still stay in memory, and the file that takes the rest."""

    free_bytes: float

    @cached_property
    def spill_file(self) -> ScratchFile:
        return ScratchFile()

    def rotate_file(self) -> None:
        """Start a new file, so that the old one is deleted with its last activation."""
        vars(self).pop("spill_file", None)

    def store(self, *views: Tensor) -> "StoredViews":
        """Store `views` of one storage. Their bytes are free again once the result is deleted."""
        return StoredViews(self, views)

    def store_saved_tensors(self) -> saved_tensors_hooks:
        """Return a context in which the tensors that autograd saves count against the budget."""

        def pack_tensor(x: Tensor) -> tuple[StoredViews, Tensor, int]:
            # Autograd does not detect in-place writes under hooks. An alias shares the version.
            alias = x.detach()
            if is_spillable(x):
                alias.data = x.new_empty(0)
            return self.store(x.detach()), alias, x._version

        def unpack_tensor(packed: tuple[StoredViews, Tensor, int]) -> Tensor:
            stored, alias, version = packed
            if alias._version != version:
                raise RuntimeError("a tensor that the backward pass reads was modified in place")
            return stored.read()[0]

        self.rotate_file()
        return saved_tensors_hooks(pack_tensor, unpack_tensor)


class StoredViews:
    """The whole storage is spilled, so that the views still share memory when they are read."""

    def __init__(self, budget: ActivationBudget, views: tuple[Tensor, ...]) -> None:
        self._budget, self._views, self._resident_bytes = budget, views, 0
        if not is_spillable(views[0]):
            return
        storage = views[0].untyped_storage()
        if storage.nbytes() <= budget.free_bytes:
            self._resident_bytes = storage.nbytes()
            budget.free_bytes -= self._resident_bytes
            return
        data = views[0].new_empty(0, dtype=torch.uint8).set_(storage)
        self._slot, self._views = budget.spill_file.write([data]), ()
        self._layouts = [(x.dtype, (x.storage_offset(), x.shape, x.stride())) for x in views]

    def read(self) -> tuple[Tensor, ...]:
        """Return the views. A write into them may or may not reach the stored values."""
        if self._views:
            return self._views
        data = self._slot.read()
        return tuple(
            data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), *layout)
            for dtype, layout in self._layouts
        )

    def __del__(self) -> None:
        self._budget.free_bytes += self._resident_bytes


def is_spillable(x: Tensor) -> bool:
    is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_quantized
    return is_plain and not x.is_conj() and not x.is_neg() and x.numel() > 0


def read_chunks(*columns: list[StoredViews]) -> Iterator[list[Tensor]]:
    """Yield the first tensor of each list in `columns`, then the second of each, and so on."""
    for chunks in zip(*columns, strict=True):
        yield [chunk.read()[0] for chunk in chunks]
