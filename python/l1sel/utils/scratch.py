"""Tensors in an anonymous temporary file, which the system removes when the process ends."""

import math
import mmap
import tempfile
import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


def get_raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class TensorSlot(NamedTuple):
    """The location of one tensor in a scratch file. It keeps that file open."""

    scratch: "ScratchFile"
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        self.scratch.file.seek(self.offset)
        remaining = get_raw_bytes(tensor)
        while remaining:  # one call reads at most 2 GiB
            count = self.scratch.file.readinto(remaining)
            if not count:
                raise OSError(f"a temporary file ends early: {len(remaining):,} bytes are missing")
            remaining = remaining[count:]
        return tensor.to(self.device)

    def map_tensor(self) -> Tensor:
        """Return a memory-mapped view. Nothing may be written to the file afterwards."""
        count = math.prod(self.shape)
        if not count:
            return torch.empty(self.shape, dtype=self.dtype)
        flat = torch.frombuffer(
            self.scratch.memory_map, dtype=self.dtype, count=count, offset=self.offset
        )
        return flat.view(self.shape)


class ScratchFile:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(prefix="l1sel-", buffering=0)  # noqa: SIM115
        self.size = 0
        weakref.finalize(self, self.file.close)

    @cached_property
    def memory_map(self) -> mmap.mmap:
        return mmap.mmap(self.file.fileno(), 0)

    def write(self, parts: Iterable[Tensor]) -> TensorSlot:
        """Write the concatenation of `parts` along the first axis, aligned to 64 bytes."""
        start = self.size = -(-self.size // 64) * 64
        row_count = 0
        for part in parts:
            self.append(get_raw_bytes(part))
            row_count += len(part)
        return TensorSlot(self, start, (row_count, *part.shape[1:]), part.dtype, part.device)

    def append(self, data: memoryview) -> None:
        try:
            self.file.seek(self.size)
            while data:
                written = self.file.write(data)
                data, self.size = data[written:], self.size + written
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write to the temporary directory {tempfile.gettempdir()} "
                f"({error.strerror}); free some space, point TMPDIR elsewhere, or raise memory_mb",
            ) from error
