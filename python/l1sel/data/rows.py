"""Reads the caller's data once, so that every candidate sees the same rows."""

import contextlib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader, Dataset

from l1sel.data.batch_accumulator import BatchAccumulator
from l1sel.data.batch_accumulator import Inputs as Inputs
from l1sel.data.batch_accumulator import clone_inputs as clone_inputs
from l1sel.utils.arrays import as_tensor
from l1sel.utils.context import use_caller_device
from l1sel.utils.signatures import get_parameters

TOKEN_VALUES = 64  # values per token id in a batch's size, since embedding expands it

MASK_KEY = "attention_mask"  # of the input that marks padding
LABEL_KEYS = ("labels", "label", "y", "target", "targets")
_LENGTHS = "lengths of "  # of the input key that holds a PackedSequence's lengths


class Arity(NamedTuple):
    """The number of positional arguments that a model takes."""

    required: int
    maximum: float


@dataclass
class Bucket:
    """Rows of one shape, which can run as one batch."""

    inputs: Inputs
    y: Tensor  # (rows, 0) if there are no labels
    rows: Tensor  # their indices in the caller's order
    batches: Tensor | None = None  # for each row, the index of the caller's batch
    token_values: int = TOKEN_VALUES  # more if each token has logits over a vocabulary

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.inputs.values())

    @property
    def row_values(self) -> int:
        """An estimate of the activation size of one row, counting token ids as embedded."""
        return sum(
            x[0].numel() * (1 if x.is_floating_point() else self.token_values)
            for x in self.inputs.values()
        )


@dataclass
class Rows:
    buckets: list[Bucket]

    def __len__(self) -> int:
        return sum(len(bucket.rows) for bucket in self.buckets)

    def subset(self, rows: Tensor) -> "Rows":
        """Return these rows, renumbered in their original order. Nothing is copied until used."""
        return _RowSubset(self, rows.cpu().unique())

    def get_probe(self) -> Inputs:
        return self.get_labelled_probe()[0]

    def get_labelled_probe(self) -> tuple[Inputs, Tensor]:
        """Return a few rows to try a model on, with their labels.

        They include a row with NaN or infinity if there is one. Otherwise, for inputs with an
        attention mask, their median length is that of all rows.
        """
        bucket, first = self.buckets[0], None
        for other in self.buckets:
            for x in other.inputs.values():
                if x.is_floating_point() and not x.sum().isfinite():
                    non_finite = ~x.isfinite().reshape(len(x), -1).all(1)
                    bucket, first = other, int(non_finite.byte().argmax())
        if first is None and all(get_attention_mask(b.inputs) is not None for b in self.buckets):
            bucket, index = self._sample_by_length()
        else:
            count = choose_probe_size(bucket.inputs)
            index = ((first or 0) + torch.arange(count)) % len(bucket.rows)
        index = index.sort().values  # a model may require the caller's order
        return {name: x[index] for name, x in bucket.inputs.items()}, bucket.y[index]

    def _sample_by_length(self) -> tuple[Bucket, Tensor]:
        """Return a bucket, and indices of a median-length row with shorter and longer ones."""
        by_bucket = [b.inputs[MASK_KEY].count_nonzero(1).cpu() for b in self.buckets]
        median = torch.cat(by_bucket).median()
        pairs = zip(self.buckets, by_bucket, strict=True)
        bucket, lengths = next((bucket, lengths) for bucket, lengths in pairs if median in lengths)
        count, middle = choose_probe_size(bucket.inputs), int((lengths < median).sum())
        below = (count - 1) // 2
        shorter = torch.arange(below) * middle // below
        longer = torch.linspace(middle, len(lengths) - 1, count - below, dtype=torch.float64)
        return bucket, lengths.argsort(stable=True)[torch.cat([shorter, longer.long()])]


class _RowSubset(Rows):
    """Copies its rows on the first access to `buckets`, since `source` may exceed the memory."""

    def __init__(self, source: Rows, indices: Tensor) -> None:
        self._source, self._indices = source, indices

    def __len__(self) -> int:
        return len(self._indices)

    def subset(self, rows: Tensor) -> Rows:
        return self._source.subset(self._indices[rows.cpu()])

    def get_labelled_probe(self) -> tuple[Inputs, Tensor]:
        """Return the probe of all rows, so that every subset gives the same shapes and MACs."""
        return self._source.get_labelled_probe()

    @cached_property
    def buckets(self) -> list[Bucket]:  # type: ignore[override]
        selected = torch.zeros(len(self._source), dtype=torch.bool)
        selected[self._indices] = True
        new_indices, buckets = selected.cumsum(0) - 1, []
        for bucket in self._source.buckets:
            if (mask := selected[bucket.rows]).any():
                inputs = {key: x[mask.to(x.device)] for key, x in bucket.inputs.items()}
                subset = Bucket(inputs, bucket.y[mask], new_indices[bucket.rows[mask]])
                buckets.append(replace(subset, token_values=bucket.token_values))
        return buckets


def choose_probe_size(inputs: Inputs) -> int:
    """Return a row count unlike any other size, which identifies an activation's row axis."""
    sizes = {size for x in inputs.values() for size in x.shape[1:]}
    return next(count for count in range(3, 100) if count not in sizes)


def get_attention_mask(inputs: Mapping[Any, Tensor]) -> Tensor | None:
    """Return the (rows, tokens) attention mask, or None if `inputs` has none."""
    mask = inputs.get(MASK_KEY)
    return mask if mask is not None and mask.ndim == 2 else None


def read_rows(
    data: Any, name: str = "data", memory: float = math.inf, arity: Arity | None = None
) -> Rows:
    """Read `(x, y)`, a mapping with a label key, a Dataset, or any iterable of batches.

    Batches beyond `memory` bytes go to a temporary file. With `arity`, labels are optional, and a
    tuple of no more arrays than the model requires has none. `name` is used in error messages.
    """
    if isinstance(data, Rows):
        return data
    argument_count = None if arity is None else arity.required
    is_single_batch = _is_single_batch(data, name, arity)
    is_loader = not is_single_batch and type(data) is not torch.utils.data.TensorDataset
    accumulator = BatchAccumulator(memory)
    for batch in [data] if is_single_batch else _get_batches(data, name, argument_count):
        inputs, y = _parse_batch(batch, name, argument_count)
        accumulator.add(inputs, y, copy=is_loader)
    if not accumulator.row_count:
        raise ValueError(f"{name} has no rows")
    return Rows([Bucket(*group) for group in accumulator.iterate_groups()])


def move_inputs(inputs: Inputs, device: torch.device, dtype: torch.dtype) -> Inputs:
    """Return `inputs` on `device`, with the floating-point ones cast to `dtype`."""
    return {
        key: x.to(device, dtype if x.is_floating_point() else None) for key, x in inputs.items()
    }


def split_inputs(inputs: Inputs, count: int) -> list[Inputs]:
    """Return `inputs` as `count` batches of nearly equal size."""
    if count == 1:
        return [inputs]
    splits = zip(*(x.tensor_split(count) for x in inputs.values()), strict=True)
    return [dict(zip(inputs, split, strict=True)) for split in splits]


def call_model(model: nn.Module, inputs: Inputs) -> Any:
    """Run `model` on those of `inputs` that its `forward` accepts, and return its output."""
    with use_caller_device():
        return _call_with_arguments(model, _pack_sequences(inputs))


def _pack_sequences(inputs: Inputs) -> dict[int | str, Any]:
    """Rebuild each PackedSequence, which is stored padded so that it has a row axis."""
    packed: dict[int | str, Any] = {k: x for k, x in inputs.items() if _LENGTHS not in str(k)}
    for key in packed if len(packed) < len(inputs) else ():
        if (lengths := inputs.get(f"{_LENGTHS}{key}")) is not None:
            packed[key] = rnn.pack_padded_sequence(packed[key], lengths.cpu(), True, False)
    return packed


def _call_with_arguments(model: nn.Module, inputs: dict[int | str, Any]) -> Any:
    positional = [x for key, x in inputs.items() if isinstance(key, int)]
    named = {key: x for key, x in inputs.items() if isinstance(key, str)}
    if not named:
        return model(*positional)
    parameters = get_parameters(model.forward)
    accepted = {key: x for key, x in named.items() if key in parameters}
    fixed = [p for p in parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if accepted or positional or not fixed:
        has_var_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        return model(*positional, **(named if has_var_keyword else accepted))
    # No name matches: the model takes the one tensor that is not a row index, or the mapping.
    main = [x for x in named.values() if x.ndim > 1 or len(named) == 1]
    if len(main) == 1:
        try:
            return model(main[0])
        except (IndexError, TypeError, AttributeError):  # perhaps it was used as a mapping
            with contextlib.suppress(TypeError, AttributeError):
                return model(named)
            raise
    return model(named)


def is_array(value: Any) -> bool:
    if isinstance(value, list | tuple) and value:
        return isinstance(value[0], int | float | np.number) or (
            isinstance(value[0], list) and is_array(value[0])
        )
    return hasattr(value, "__array__") and not isinstance(value, Mapping)


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple) and not is_array(value)


def _is_text(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str | os.PathLike)


def _is_single_batch(data: Any, name: str, arity: Arity | None) -> bool:
    """Return whether `data` is one batch, and not a collection of batches."""
    if arity is not None and is_array(data):
        return True
    if arity is not None and arity.required == 1 and _is_uniform_array_list(data):
        if len(set(map(len, data))) == 1 and len(data) <= arity.maximum + 1:
            raise ValueError(
                f"{name} is a list of {len(data)} arrays of one shape, which may be batches or "
                "one batch's parts: pass [(x,), (x,), ...] for batches, and a tuple for parts"
            )
        return False
    if isinstance(data, list | tuple):
        return any(is_array(part) or part == [] for part in (*data[:1], *data[-1:]))
    return isinstance(data, Mapping)


def _is_uniform_array_list(data: Any) -> bool:
    if not isinstance(data, list) or len(data) < 2:
        return False
    arrays = all(isinstance(part, Tensor | np.ndarray) and part.ndim for part in data)
    return arrays and len({(part.dtype, part.shape[1:]) for part in data}) == 1


def _get_batches(data: Any, name: str, argument_count: int | None) -> Iterable[Any]:
    if type(data) is torch.utils.data.TensorDataset:
        return [data.tensors]
    if isinstance(data, list | tuple):
        is_packed = data and _is_container(data[0]) and isinstance(data[0][0], rnn.PackedSequence)
        by_row = data and not is_packed and _is_one_row(data[0], name, argument_count)
        return _iterate_rows(data) if by_row else data
    if is_array(data):
        raise TypeError(f"{name} has no targets: pass (x, y), or a teacher")
    if isinstance(data, Dataset) or (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        return _iterate_rows(data)
    if isinstance(data, Iterable):
        return data
    raise TypeError(f"{name} must be (x, y), a Dataset or a DataLoader, not {type(data).__name__}")


def _is_one_row(item: Any, name: str, argument_count: int | None) -> bool:
    """Return whether `item` is a row: a batch has a row axis on `y`, and more on some input."""
    inputs, y = _parse_batch(_as_batch(item), name, argument_count)
    return y.ndim == 1 or all(x.ndim <= 2 for x in inputs.values())


def _iterate_rows(dataset: Any) -> Iterable[Any]:
    """Return batches of one row, since rows may differ in length."""
    return DataLoader(dataset, batch_size=None, collate_fn=_as_batch, generator=torch.Generator())


def _as_batch(row: Any) -> Any:
    if isinstance(row, Mapping):
        return {key: _as_batch(value) for key, value in row.items()}
    if isinstance(row, tuple) or (isinstance(row, list) and not is_array(row)):
        return tuple(_as_batch(value) for value in row)
    return as_tensor(row, "a row")[None] if is_array([row]) or is_array(row) else row


def _separate_labels(batch: Any, name: str, argument_count: int | None) -> tuple[list[Any], Any]:
    """Return the inputs of `batch`, and its labels or None."""
    if isinstance(batch, Mapping):
        keys = [key for key in LABEL_KEYS if key in batch]
        if not keys and argument_count is None:
            raise ValueError(f"{name} has none of the label keys {LABEL_KEYS}, only {list(batch)}")
        inputs = {key: value for key, value in batch.items() if key not in keys}
        return [inputs], batch[keys[0]] if keys else None
    if argument_count is not None and is_array(batch):
        return [batch], None
    if not isinstance(batch, list | tuple) or len(batch) < (2 if argument_count is None else 1):
        raise TypeError(f"{name} has no targets: its batches must be (x, y) or mappings")
    without_text = [part for part in batch if not _is_text(part)]
    if argument_count is not None and 0 < len(without_text) <= argument_count:
        return without_text, None
    *parts, y = without_text if len(without_text) > 1 else batch
    return parts, y


def _parse_batch(batch: Any, name: str, argument_count: int | None) -> tuple[Inputs, Tensor]:
    parts, y = _separate_labels(batch, name, argument_count)
    if len(parts) == 1 and type(parts[0]) is not rnn.PackedSequence and _is_container(parts[0]):
        parts = list(parts[0])
    inputs: Inputs = {}
    for index, part in enumerate(parts):
        if isinstance(part, rnn.PackedSequence):
            inputs[index], inputs[f"{_LENGTHS}{index}"] = rnn.pad_packed_sequence(part, True)
        elif isinstance(part, Mapping):
            # Batches often hold strings and paths too, which are no model inputs.
            inputs |= {key: as_tensor(x, key) for key, x in part.items() if is_array(x)}
        else:
            inputs[index] = as_tensor(part, "x")
    if y is None and argument_count is not None:
        y = torch.empty(*next(iter(inputs.values()), torch.empty(0)).shape[:1], 0)
    y = as_tensor(y, "y").cpu()
    if y.ndim == 0:
        raise ValueError(f"the batches of {name} have no row axis; set the loader's batch_size")
    for key, x in inputs.items():
        if x.ndim == 0 or len(x) != len(y):
            label = "x" if isinstance(key, int) else key
            raise ValueError(f"lengths differ: {label} is {tuple(x.shape)} and y has {len(y)} rows")
    return inputs, y
