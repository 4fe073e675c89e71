"""Reads what `torch.save` wrote, without `torch.load`.

Every name in the pickle is bound to an inert class, so unpickling imports and calls nothing: it
only records which calls the file asks for. Tensors are then built here from those records, with
their bounds checked. Unlike `weights_only=True` this has no list of allowed classes for the whole
process, takes every pickle protocol, and can skip the objects that it does not know.
"""

import os
import pickle
import struct
import zipfile
from typing import Any, BinaryIO, ClassVar, Self

import torch
from torch import Tensor

from l1sel.utils.limits import require_memory

# Sparse, expanded and compressed tensors are larger in memory than in their file.
MAX_EXPANSION = 1000
UNCHECKED_BYTES = 2**26  # allocations up to this size skip the MAX_EXPANSION check

TORCHSCRIPT_ERROR = (
    "the file is a TorchScript archive, and torch has removed TorchScript. With a torch that still "
    "has it, run torch.save(torch.jit.load(old_path).state_dict(), new_path), then load new_path "
    "with model= or --model"
)

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.QInt32Storage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.BoolStorage": torch.bool,
}  # the others hold bytes
_COMPRESSED_SPARSE_LAYOUTS = {
    str(layout): layout
    for layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}


class CheckpointLoadError(ValueError):
    """The file is intact, but unsupported or unsafe to load."""


class TrustRequiredError(CheckpointLoadError):
    """Loading the file would run code from it."""


class RecordedCall:
    """A call that the pickle requests, with the state and items to set on its result."""

    name: ClassVar[str] = "a computed class"
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> Self:
        call = super().__new__(cls)
        call.args, call.state, call.items = args, None, {}
        return call

    def __call__(self, *args: Any) -> "RecordedCall":
        return RecordedCall(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: list[Any]) -> None:
        for value in values:
            self.items[f"[{len(self.items)}]"] = value


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, tuple[torch.dtype, int]] = {}

    def find_class(self, module: str, name: str) -> type:
        return type("RecordedCall", (RecordedCall,), {"name": f"{module}.{name}"})

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] == "module":  # the old format keeps a class's source beside it
            return persistent_id[1]
        _, storage_class, key, _, count, *view = persistent_id
        if any(view):
            raise CheckpointLoadError("the file was saved by a torch older than 0.4")
        self.storages.setdefault(
            key, (_STORAGE_DTYPES.get(storage_class.name.replace(".cuda", ""), torch.uint8), count)
        )
        return key


class PickleReader:
    """Reads one open file. `content` is the saved value, with a `RecordedCall` for each object."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.file_size = file, os.fstat(file.fileno()).st_size
        self._reserved_bytes = 0
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._offsets: dict[str, int] = {}
        self._storages: dict[str, Tensor] = {}
        is_archive = file.read(4) == b"PK\3\4"
        file.seek(0)
        unpickler = self._open_archive() if is_archive else self._open_stream()
        self._storage_specs = unpickler.storages

    def build_tensor(self, call: RecordedCall) -> Tensor | None:
        """Return the plain tensor that `call` would build, or None if it builds another object."""
        return self._rebuild_tensor(call.name, call.args)

    def _open_archive(self) -> _Unpickler:
        self._archive = archive = zipfile.ZipFile(self.file)
        self._members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if "constants.pkl" in self._members:
            raise CheckpointLoadError(TORCHSCRIPT_ERROR)
        if "archive_format" in self._members:
            raise TrustRequiredError("the file is an exported program, which is code")
        if "byteorder" in self._members and archive.read(self._members["byteorder"]) != b"little":
            raise CheckpointLoadError("the file was saved on a big-endian machine")
        with archive.open(self._members["data.pkl"]) as member:
            unpickler = _Unpickler(member)
            self.content = unpickler.load()
        return unpickler

    def _open_stream(self) -> _Unpickler:
        """Read the format before torch 1.6: five pickles, then each storage after its length."""
        if _Unpickler(self.file).load() != _LEGACY_MAGIC:
            raise CheckpointLoadError("the file is a pickle that torch.save did not write")
        for _ in ("version", "system"):
            _Unpickler(self.file).load()
        unpickler = _Unpickler(self.file)
        self.content = unpickler.load()
        keys, offset = _Unpickler(self.file).load(), self.file.tell()
        for key in keys:
            dtype, count = unpickler.storages[key]
            self._offsets[key] = offset + 8
            offset += 8 + count * dtype.itemsize
        return unpickler

    def _rebuild_tensor(self, name: str, args: tuple[Any, ...]) -> Tensor | None:
        match name.removeprefix("torch._utils._rebuild_"):
            case "tensor" | "tensor_v2":
                return self._build_strided(None, *args)
            case "tensor_v3":
                dtype = vars(torch)[args[6].name[len("torch.") :]]
                return self._build_strided(dtype, *args[:6], *args[7:])
            case "parameter" | "parameter_with_state" | "device_tensor_from_cpu_tensor":
                return self.build_tensor(args[0])
            case "torch._tensor._rebuild_from_type_v2" if args[1].name == "torch.Tensor":
                return self._rebuild_tensor(args[0].name, args[2])
            case "sparse_tensor":
                return self._build_dense_from_sparse(args[0].args[0], args[1])
        return None

    def _build_strided(
        self, dtype: torch.dtype | None, key: str, offset: int, *rest: Any
    ) -> Tensor | None:
        shape, stride, *flags = rest
        conjugate_flags = flags[2:]  # after requires_grad and the backward hooks
        if any(conjugate_flags):  # a view that negates or conjugates
            return None
        storage_dtype, _ = self._storage_specs[key]
        values = self._read_storage(key).view(dtype or storage_dtype)
        tensor = values.as_strided(shape, stride, offset)
        self._reserve_bytes(max(0, tensor.nbytes - values.nbytes))
        return tensor

    def _build_dense_from_sparse(self, layout: str, parts: tuple[Any, ...]) -> Tensor:
        part_count = 3 if layout in _COMPRESSED_SPARSE_LAYOUTS else 2
        tensors: list[Any] = [self.build_tensor(part) for part in parts[:part_count]]
        size = torch.Size(
            parts[part_count].args[0]
            if isinstance(parts[part_count], RecordedCall)
            else parts[part_count]
        )
        self._reserve_bytes(size.numel() * tensors[-1].itemsize)
        # torch checks the indices only when asked, and writes wherever they point.
        if layout in _COMPRESSED_SPARSE_LAYOUTS:
            compressed, plain, values = tensors
            return torch.sparse_compressed_tensor(
                compressed,
                plain,
                values,
                size,
                layout=_COMPRESSED_SPARSE_LAYOUTS[layout],
                check_invariants=True,
            ).to_dense()
        indices, values = tensors
        return torch.sparse_coo_tensor(indices, values, size, check_invariants=True).to_dense()

    def _read_storage(self, key: str) -> Tensor:
        if key not in self._storages:
            dtype, count = self._storage_specs[key]
            size = count * dtype.itemsize
            self._reserve_bytes(size)
            values = torch.empty(size, dtype=torch.uint8, device="cpu")
            if self._seek_storage(key, size).readinto(values.numpy()) != size:
                raise EOFError(f"storage {key!r} ends before its {size:,} bytes")
            self._storages[key] = values
        return self._storages[key]

    def _seek_storage(self, key: str, size: int) -> Any:
        if not self._members:
            self.file.seek(self._offsets[key])
            return self.file
        member = self._members[f"data/{key}"]
        if member.file_size != size:
            raise EOFError(f"storage {key!r} has {member.file_size:,} bytes, expected {size:,}")
        if member.compress_type != zipfile.ZIP_STORED:
            return self._archive.open(member)
        # zipfile would copy the bytes twice, and refuse a file saved without checksums.
        self.file.seek(member.header_offset + 26)  # to the lengths of the name and extra field
        self.file.seek(sum(struct.unpack("<HH", self.file.read(4))), os.SEEK_CUR)
        return self.file

    def _reserve_bytes(self, size: int) -> None:
        self._reserved_bytes += size
        if self._reserved_bytes > max(UNCHECKED_BYTES, MAX_EXPANSION * self.file_size):
            raise CheckpointLoadError(
                f"the file's {self.file_size:,} bytes declare {self._reserved_bytes / 1e9:,.1f} GB "
                f"of tensors, which is over {MAX_EXPANSION:,} times as much"
            )
        if size > UNCHECKED_BYTES:
            try:
                require_memory(
                    self._reserved_bytes, torch.device("cpu"), "the file", "use a larger machine"
                )
            except ValueError as error:
                raise CheckpointLoadError(error) from None
