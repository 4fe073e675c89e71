"""Records a loaded model's files in an attribute, which every copy inherits."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

ORIGIN_ATTRIBUTE = "_l1sel_origin"


class Origin(NamedTuple):
    files: list[Path]
    dtypes: dict[str, torch.dtype]  # of the file's tensors, where the model's differ
    notes: tuple[str, ...] = ()  # what was skipped or assumed in reading the files


def get_origin(model: nn.Module) -> Origin:
    files, *rest = vars(model).get(ORIGIN_ATTRIBUTE, ((), {}))
    return Origin([Path(file) for file in files], *rest)


def set_origin(model: nn.Module, origin: Origin) -> None:
    """Store `origin` as built-in types, so that a pickled model loads without l1sel."""
    vars(model)[ORIGIN_ATTRIBUTE] = tuple(map(str, origin.files)), origin.dtypes, origin.notes
