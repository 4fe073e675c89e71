"""Reads the arrays of an .npz file."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np
from numpy.lib import format as npy

from l1sel.utils.scratch import ScratchFile

MAX_IN_MEMORY_BYTES = 2**27  # bytes; a larger array is memory-mapped, to bound the memory


class NpzArchive(Mapping[str, np.ndarray]):
    """Each lookup reads an array, after validating its header against its stored size."""

    def __init__(self, file: IO[bytes]) -> None:
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise ValueError(error) from error
        members = (info for info in self._zip.infolist() if info.filename.endswith(".npy"))
        self._members = {info.filename.removesuffix(".npy"): info for info in members}

    def __getitem__(self, name: str) -> np.ndarray:
        info = self._members[name]
        try:
            with self._zip.open(info) as member:
                return _read_array(member, name, info.file_size)
        except ValueError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, SyntaxError) as error:
            raise ValueError(f"array {name!r} is truncated or corrupt ({error})") from error

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def _read_array(member: IO[bytes], name: str, size: int) -> np.ndarray:
    version = npy.read_magic(member)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = read_header(member)
    except Exception as error:  # NumPy parses the header as Python, with many error types
        raise ValueError(f"array {name!r} has a corrupt header ({error})") from error
    if dtype.hasobject:
        raise ValueError(f"array {name!r} has dtype object, which only pickle can read")
    declared, stored = math.prod(shape) * dtype.itemsize, size - member.tell()
    if declared != stored:
        raise ValueError(f"array {name!r} declares {declared:,} bytes, and holds {stored:,}")
    data = (
        bytearray(member.read())
        if stored <= MAX_IN_MEMORY_BYTES
        else _extract_to_disk(member, name, stored)
    )
    if len(data) != stored:
        raise EOFError(f"read {len(data):,} of {stored:,} bytes")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def _extract_to_disk(member: IO[bytes], name: str, size: int) -> memoryview:
    """Extract `member` to a temporary file and map it, which NumPy cannot do in an archive."""
    free = shutil.disk_usage(tempfile.gettempdir()).free
    if size > free:
        raise ValueError(
            f"array {name!r} needs {size / 1e9:,.1f} GB, and the temporary directory has "
            f"{free / 1e9:,.1f} GB; set TMPDIR to a larger one"
        )
    scratch = ScratchFile()
    while chunk := member.read(2**24):
        scratch.append(memoryview(chunk))
    return memoryview(scratch.memory_map if scratch.size else b"")
