"""The options of the race stage."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class RaceConfig:
    """The schedule and the elimination rule. Fields are the options of `select` by name."""

    method: str
    epochs: int | None
    delta: float
    tolerance: float
    radius: float | Sequence[float] | None
    seed: int
    memory_mb: float | None


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    """Where candidates are evaluated. Each field is the option of `select` with that name."""

    backend: str
    workers: int | None
    device: torch.device | str | None
    cache: str | os.PathLike[str] | None
