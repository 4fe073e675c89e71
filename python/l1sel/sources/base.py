"""The `Source` and `Candidate` protocols, and the log of failed candidates."""

import json
import logging
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from l1sel.data.sample import Block
from l1sel.data.targets import OutputSpec
from l1sel.execution.executor import Executor
from l1sel.models.errors import CandidateError

logger = logging.getLogger(__name__)

HeadTensors = tuple[Tensor, Tensor | None]  # weight and bias


class CandidateMetadata(NamedTuple):
    """What is kept of an unloaded candidate. Precomputed features set only the required fields."""

    width: int  # the number of input features of the head; 0 if it is scored as is
    dtype: torch.dtype  # of the features
    output_dtype: torch.dtype  # to which the head's outputs are rounded
    has_bias: bool = True
    outputs: OutputSpec | None = None
    head_name: str | None = None
    nonzero: int | None = None  # weights in the whole network
    head_nonzero: int = 0
    weight_count: int = 0  # zeros included
    macs: int | None = None
    bytes: int | None = None
    as_is: str | None = None  # the reason why the head is not refitted

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        return self.dtype, self.output_dtype

    def to_json(self) -> str:
        return json.dumps(self, default=lambda dtype: str(dtype).removeprefix("torch."))

    @classmethod
    def from_json(cls, text: str) -> "CandidateMetadata":
        metadata = cls(*json.loads(text))
        dtype, output_dtype = (getattr(torch, str(name)) for name in metadata.dtypes)
        outputs = metadata.outputs and OutputSpec(*metadata.outputs)
        return metadata._replace(dtype=dtype, output_dtype=output_dtype, outputs=outputs)


class RebuiltModel(NamedTuple):
    """A candidate in the form that is returned to the caller."""

    model: nn.Module | None
    nonzero: int
    notes: list[str]
    dtypes: dict[str, torch.dtype]  # in the checkpoint, where they differ from the model's


class Candidate(Protocol):
    @property
    def executor(self) -> Executor: ...

    @property
    def metadata(self) -> CandidateMetadata: ...

    @property
    def original_head(self) -> tuple[Tensor, Tensor] | None:
        """The weight and bias of the head before any refit, or None if there is no head."""

    @property
    def output_builder(self) -> Callable[[Tensor], Any]:
        """A function from the head's (rows, outputs) values to the model's return value."""

    def compute_features(self, block: Block) -> Tensor: ...

    def get_storage_dtypes(self, name: str) -> tuple[torch.dtype, torch.dtype]:
        """Return the dtypes on disk and in memory of the head's `name`, "weight" or "bias"."""

    def rebuild_model(self, head: HeadTensors | None, prune_unused: bool) -> RebuiltModel:
        """Return a copy with `head` (None keeps the original). Raise HeadError if that fails."""


class Source(Protocol):
    """Opens candidates by key."""

    @property
    def is_remote(self) -> bool:
        """Whether other processes hold the models, which then take no memory in this one."""

    def open(self, key: Hashable) -> Candidate: ...

    def compute_digest(self, key: Hashable) -> str:
        """Hash everything that the candidate's features and head depend on, except the rows."""

    def get_files(self, key: Hashable) -> list[Path]:
        """Return the files from which candidate `key` was read."""

    def retain_keys(self, keys: Container[Hashable]) -> None:
        """Free the memory of every candidate that is not in `keys`."""


def as_keyed_pool(pool: Any, name: str) -> Mapping[Hashable, Any]:
    """Return `pool` as a mapping; a sequence is keyed by index. `name` is used in errors."""
    if isinstance(pool, nn.ModuleDict):
        pool = dict(pool.items())
    if not isinstance(pool, Mapping):
        is_single_model = isinstance(pool, nn.Module) and not isinstance(pool, nn.ModuleList)
        if is_single_model or isinstance(pool, str) or not hasattr(pool, "__iter__"):
            raise TypeError(f"{name} must be a sequence or a mapping, not {type(pool).__name__}")
        pool = dict(enumerate(pool))
    if not pool:
        raise ValueError(f"there are no {name}")
    return pool


class AllCandidatesFailedError(ValueError):
    """Every candidate has raised CandidateError."""


class FailureLog(dict[Hashable, str]):
    """Maps the key of each failed candidate to the reason."""

    last_error: BaseException | None = None

    @contextmanager
    def capture_errors(self, key: Hashable) -> Iterator[None]:
        """Record and suppress a CandidateError of candidate `key`. Other errors propagate."""
        try:
            yield
        except CandidateError as error:
            logger.info("candidate %r failed: %s", key, str(error))
            self[key], self.last_error = str(error), error.__cause__ or error
            self.last_error.with_traceback(None)  # its frames hold activations
            self.last_error.__context__ = self.last_error.__cause__ = None

    def require_survivors(self, keys: Sequence[Hashable]) -> None:
        """Raise AllCandidatesFailedError if `keys` is empty."""
        if not keys:
            reasons = [f"\n  {key!r}: {reason}" for key, reason in self.items()]
            more = f"\n  and {len(reasons) - 5} more" if len(reasons) > 5 else ""
            message = f"all {len(self)} candidates failed:{''.join(reasons[:5])}{more}"
            raise AllCandidatesFailedError(message) from self.last_error
