"""A directory of cached tensors, each named by a digest of everything that it depends on."""

import hashlib
import logging
import os
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from l1sel.utils.scratch import get_raw_bytes

logger = logging.getLogger(__name__)

BLOCK_BYTES = 2**24  # copied or gathered at a time, which bounds the temporary memory

# Part of every key. Increment it whenever a change to l1sel alters the keys or the entries.
FORMAT = 6


def compute_digest(parts: Iterable[object]) -> str:
    """Return the SHA-256 of `parts`: tensors and paths by content, other objects by repr."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            part = part if part.layout == torch.strided else part.to_dense()
            hasher.update(repr((part.shape, part.dtype)).encode())
            rows = torch.atleast_1d(part)
            for chunk in rows.split(max(1, BLOCK_BYTES * len(rows) // max(1, part.nbytes))):
                hasher.update(get_raw_bytes(chunk))
        elif isinstance(part, Path):
            with part.open("rb") as file:
                while data := file.read(BLOCK_BYTES // 64):
                    hasher.update(data)
        else:
            hasher.update(repr(part).encode())
        hasher.update(b"\0")
    return hasher.hexdigest()


class DiskCache:
    """Writes are atomic and entries carry a checksum, so processes share it without locks."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).expanduser().absolute()
        self._salt = FORMAT, version("l1sel"), torch.__version__
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._create_write_error(error) from error

    def get(self, *key: object) -> list[Tensor] | None:
        """Return the tensors stored under `key`, or None if the entry is missing or corrupt."""
        path = self._get_path(key)
        try:
            with open(path, "rb") as file:
                checksum, content = file.read(32), file.read()
        except OSError:
            return None
        if checksum != _compute_checksum(path, content):
            logger.info("ignoring the corrupt cache entry %s", path)
            return None
        tensors = safetensors.torch.load(content)
        return [tensors[str(index)] for index in range(len(tensors))]

    def put(self, tensors: Sequence[Tensor], *key: object) -> None:
        copies = [t.to("cpu", copy=True, memory_format=torch.contiguous_format) for t in tensors]
        content = safetensors.torch.save({str(index): t for index, t in enumerate(copies)})
        path = self._get_path(key)
        temporary_path = f"{path}.{uuid.uuid4().hex}.partial"
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(temporary_path, "wb") as file:
                file.write(_compute_checksum(path, content))
                file.write(content)
            os.replace(temporary_path, path)
        except OSError as error:
            with suppress(OSError):
                os.unlink(temporary_path)
            raise self._create_write_error(error) from error

    def _get_path(self, key: tuple[object, ...]) -> str:
        name = compute_digest([self._salt, key])
        return os.path.join(self.directory, name[:2], f"{name[2:40]}.l1sel")

    def _create_write_error(self, error: OSError) -> OSError:
        message = f"cannot write to the cache directory {self.directory} ({error.strerror})"
        return OSError(error.errno, f"{message}; existing entries are intact, so a rerun resumes")


def _compute_checksum(path: str, content: bytes) -> bytes:
    """Hash the file name with `content`, so that a renamed entry counts as corrupt."""
    hasher = hashlib.sha256(os.path.basename(path).encode())
    hasher.update(content)
    return hasher.digest()
