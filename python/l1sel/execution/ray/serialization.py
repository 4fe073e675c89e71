"""Sends candidates and rows to the workers once, through Ray's object store."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from torch import Tensor

from l1sel.data.rows import Bucket
from l1sel.data.sample import Block, BlockPart
from l1sel.utils.arrays import as_tensor
from l1sel.utils.scratch import get_raw_bytes


@dataclass
class ObjectStoreMapping(Mapping[Hashable, Any]):
    """Fetches a value at each look-up, so a worker gets only its own candidates."""

    references: dict[Hashable, Any]

    def __getitem__(self, key: Hashable) -> Any:
        return ray.get(self.references[key])

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.references)

    def __len__(self) -> int:
        return len(self.references)


class SharedTensor(NamedTuple):
    """A tensor as a NumPy array, which the processes of one machine read without a copy."""

    data: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "SharedTensor":
        return cls(np.asarray(get_raw_bytes(tensor)), tensor.dtype, tuple(tensor.shape))

    def to_tensor(self) -> Tensor:
        """Return a CPU tensor, which must not be written to."""
        return as_tensor(self.data, "x").view(self.dtype).view(self.shape)


class SerializedBlock(NamedTuple):
    """A block as row indices into buckets that are in the object store."""

    empty_block: Block  # with no parts
    # For each part: a reference to its bucket, its indices in that bucket, and its targets.
    parts: list[tuple[Any, SharedTensor, SharedTensor]]


class BlockSerializer:
    """Puts each bucket in the object store when a block first uses it."""

    def __init__(self) -> None:
        self._references: dict[int, tuple[Bucket, Any]] = {}  # holding a bucket keeps its id unique

    def serialize(self, block: Block) -> SerializedBlock:
        parts = []
        for part in block.parts:
            bucket, indices = part.bucket, part.indices
            assert bucket is not None and indices is not None  # noqa: PT018
            if id(bucket) not in self._references:
                inputs = {name: SharedTensor.from_tensor(x) for name, x in bucket.inputs.items()}
                fields = inputs, bucket.y, bucket.rows, bucket.batches
                self._references[id(bucket)] = bucket, ray.put(fields)
            _, reference = self._references[id(bucket)]
            parts.append(
                (
                    reference,
                    SharedTensor.from_tensor(indices),
                    SharedTensor.from_tensor(part.targets),
                )
            )
        # Clone, since pickling a view would send its whole base.
        return SerializedBlock(replace(block, rows=block.rows.clone(), parts=[]), parts)


class BlockDeserializer:
    """Rebuilds blocks with their inputs on `device`. It fetches each bucket once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buckets: dict[Any, Bucket] = {}

    def deserialize(self, serialized: SerializedBlock) -> Block:
        block, parts = serialized.empty_block, []
        for reference, shared_indices, targets in serialized.parts:
            if reference not in self._buckets:
                shared, *fields = ray.get(reference)
                inputs = {name: x.to_tensor() for name, x in shared.items()}
                self._buckets[reference] = Bucket(inputs, *fields)
            bucket, indices = self._buckets[reference], shared_indices.to_tensor()
            inputs = {
                name: x.index_select(0, indices).to(self.device)
                for name, x in bucket.inputs.items()
            }
            parts.append(BlockPart(inputs, targets.to_tensor(), bucket.y[indices], bucket, indices))
        return replace(block, parts=parts)
