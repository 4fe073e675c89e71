"""Precomputed feature matrices as candidates."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from l1sel.data.sample import Block
from l1sel.execution.executor import EAGER_EXECUTOR
from l1sel.sources.base import CandidateMetadata, HeadTensors, RebuiltModel
from l1sel.utils.arrays import as_tensor, get_working_dtype
from l1sel.utils.cache import compute_digest


class PrecomputedFeatures:
    executor = EAGER_EXECUTOR
    original_head = None
    output_builder = staticmethod(torch.clone)

    def __init__(self, key: Hashable, features: Any, row_count: int) -> None:
        name = f"the features of {key!r}"
        self.table = as_tensor(features, name)
        if self.table.ndim != 2 or self.table.shape[1] == 0:
            raise ValueError(f"{name} have shape {tuple(self.table.shape)}, not (n, d)")
        if len(self.table) != row_count:
            raise ValueError(
                f"lengths differ: {key!r} has {len(self.table)} rows and y has {row_count}"
            )
        dtype = self.table.dtype if self.table.is_floating_point() else torch.float32
        self.metadata = CandidateMetadata(self.table.shape[1], dtype, get_working_dtype(dtype))

    def compute_features(self, block: Block) -> Tensor:
        return self.table.index_select(0, block.rows.to(self.table.device))

    def get_storage_dtypes(self, name: str) -> tuple[torch.dtype, torch.dtype]:
        return self.metadata.output_dtype, self.metadata.output_dtype

    def rebuild_model(self, head: HeadTensors | None, prune_unused: bool) -> RebuiltModel:
        assert head is not None
        weight, _ = head
        return RebuiltModel(None, int(weight.count_nonzero()), [], {})


@dataclass
class FeatureSource:
    precomputed: Mapping[Hashable, PrecomputedFeatures]
    is_remote = False

    def open(self, key: Hashable) -> PrecomputedFeatures:
        return self.precomputed[key]

    def compute_digest(self, key: Hashable) -> str:
        return compute_digest([self.precomputed[key].table])

    def get_files(self, key: Hashable) -> list[Path]:
        return []

    def retain_keys(self, keys: Container[Hashable]) -> None:
        """Do nothing: the caller owns the tensors."""
