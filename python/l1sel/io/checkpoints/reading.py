"""Reads the tensors of a candidate's files, and runs nothing from them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from l1sel.io.checkpoints.pickles import CheckpointLoadError, PickleReader, RecordedCall
from l1sel.utils.regular_files import require_regular_file

# A tensor's path in a file: the keys of the mappings around it, then its own.
KeyPath = tuple[str, ...]
Tensors = dict[KeyPath, Tensor]

EXTRA_STATE = "_extra_state"  # torch's key for what a module's get_extra_state returned
_MASK_WORD = re.compile(r"(?<![a-z])masks?(?![a-z])", re.IGNORECASE)
# Settings and statistics, which are skipped without a note.
_PLAIN_DATA = re.compile(
    r"(__builtin__|builtins|_codecs|argparse|collections|datetime|numpy|pathlib|types)\.|"
    r"torch\.(torch_version\.|\w+$)"
)
_ARRAY = re.compile(r"numpy\..*\._(reconstruct|frombuffer)$")


@dataclass
class FileContent:
    tensors: Tensors = field(default_factory=dict)
    extra_states: dict[KeyPath, Any] = field(default_factory=dict)
    skipped_objects: list[KeyPath] = field(default_factory=list)  # instances of other classes
    trust_reason: str | None = None  # names one of those that may be the model or a weight
    metadata: dict[str, str] = field(default_factory=dict)


def mentions_mask(text: str) -> bool:
    return _MASK_WORD.search(text) is not None


def read_shards(paths: list[Path]) -> FileContent:
    """Return the merged content of one model's files."""
    if len(paths) == 1:
        return read_file(paths[0])
    merged = FileContent()
    for path in paths:
        try:
            part = read_file(path)
        except ValueError as error:
            raise ValueError(f"shard {path.name}: {error}") from error
        merged.tensors |= part.tensors
        merged.extra_states |= part.extra_states
        merged.skipped_objects += part.skipped_objects
        merged.trust_reason = merged.trust_reason or part.trust_reason
    return merged


def read_file(path: Path) -> FileContent:
    """Return the content of a safetensors or `torch.save` file, or raise ValueError."""
    require_regular_file(path)
    try:
        return (
            _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_pickle(path)
        )
    except (CheckpointLoadError, MemoryError):
        raise
    except PermissionError as error:
        raise ValueError(f"the file cannot be opened: {error.strerror or error}") from error
    except Exception as error:  # damaged bytes fail in many ways
        detail = str(error).split(". ")[0][:200] or type(error).__name__
        raise ValueError(f"the file is cut off, damaged or not a checkpoint ({detail})") from error


def _read_safetensors(path: Path) -> FileContent:
    # Not mapped, or writing to the file would change the model, and truncating it would crash.
    with safe_open(path, "pt", backend="pread") as file:
        tensors: Tensors = {(name,): tensor for name, tensor in file.get_tensors().items()}
        return FileContent(tensors, metadata=file.metadata() or {})


def _read_pickle(path: Path) -> FileContent:
    with path.open("rb") as file:
        reader = PickleReader(file)
        collector = _TensorCollector(reader)
        collector.add(reader.content, (), frozenset())
        return collector.content


class _TensorCollector:
    """Sorts what a pickle holds into tensors, and objects to skip."""

    def __init__(self, reader: PickleReader) -> None:
        self.reader, self.content = reader, FileContent()
        self._visits_left = (
            reader.file_size
        )  # shared containers could multiply the paths without end

    def add(self, value: Any, key_path: KeyPath, ancestors: frozenset[int]) -> None:
        if key_path and key_path[-1].endswith(EXTRA_STATE):
            self._add_extra_state(value, key_path)
        elif not isinstance(value, RecordedCall | dict | list | tuple) or id(value) in ancestors:
            return
        elif (
            isinstance(value, RecordedCall)
            and (tensor := self.reader.build_tensor(value)) is not None
        ):
            self.content.tensors[key_path] = tensor
        elif (items := _get_items(value)) is None:
            assert isinstance(value, RecordedCall)
            self._skip(value, key_path)
        else:
            ancestors |= {id(value)}
            self._visits_left -= len(items)
            if self._visits_left < 0:
                raise CheckpointLoadError(
                    "the file's containers are nested in each other too many times"
                )
            for key, item in items.items():
                self.add(item, (*key_path, str(key)), ancestors)

    def _add_extra_state(self, value: Any, key_path: KeyPath) -> None:
        try:
            self.content.extra_states[key_path] = self._convert_extra_state(value)
        except LookupError as error:
            self.content.trust_reason = f"key {'.'.join(key_path)!r} holds a {error.args[0]}"

    def _convert_extra_state(self, value: Any) -> Any:
        if (
            isinstance(value, RecordedCall)
            and (tensor := self.reader.build_tensor(value)) is not None
        ):
            return tensor
        if isinstance(value, list | tuple):
            return type(value)(map(self._convert_extra_state, value))
        if isinstance(value, dict) or getattr(value, "name", "") == "collections.OrderedDict":
            return {
                key: self._convert_extra_state(item)
                for key, item in (_get_items(value) or {}).items()
            }
        if isinstance(value, RecordedCall | type):
            raise LookupError(getattr(value, "name", "class"))
        return value

    def _skip(self, call: RecordedCall, key_path: KeyPath) -> None:
        text, parts = ".".join(key_path), list(_walk_calls(call))
        holds_tensors = any("._rebuild_" in part.name for part in parts)
        if mentions_mask(text) and (holds_tensors or any(_ARRAY.match(p.name) for p in parts)):
            raise CheckpointLoadError(f"mask {text!r} is not a tensor; save masks as tensors")
        if not _PLAIN_DATA.match(call.name):
            self.content.skipped_objects.append(key_path)
        is_module = isinstance(call.state, dict) and "_modules" in call.state
        if holds_tensors and (is_module or "._rebuild_" in call.name or not key_path):
            kind = "quantised or special tensor" if "._rebuild_" in call.name else call.name
            subject = f"key {text!r}" if key_path else "the file"
            self.content.trust_reason = (
                self.content.trust_reason or f"{subject} is a pickled {kind}"
            )


def _get_items(value: Any) -> dict[Any, Any] | None:
    """Return the entries of a mapping or list of any class, or None for another object."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, RecordedCall):
        return {f"[{index}]": item for index, item in enumerate(value)}
    if value.name == "collections.OrderedDict" and value.args:  # as Python 2 wrote it
        return dict(value.args[0])
    return value.items or None


def _walk_calls(call: RecordedCall) -> Iterable[RecordedCall]:
    stack: list[Any] = [call]
    visited: set[int] = set()
    while stack:
        value = stack.pop()
        if isinstance(value, RecordedCall | dict | list | tuple) and id(value) not in visited:
            visited.add(id(value))
            if isinstance(value, RecordedCall):
                yield value
                stack += [value.args, value.state, value.items]
            else:
                stack += value.values() if isinstance(value, dict) else value
