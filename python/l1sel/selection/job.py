"""The sample and the configs of one race, and the values that derive from them."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from torch import Tensor

from l1sel.data.importance_sampling import ImportanceOrder
from l1sel.data.losses import get_record_width
from l1sel.data.sample import Sample
from l1sel.models.fingerprint import describe_value
from l1sel.refit.config import RefitConfig
from l1sel.refit.strategies import FixedPenaltyStrategy, create_strategy
from l1sel.selection.config import RaceConfig
from l1sel.selection.schedule import compute_epoch_sizes
from l1sel.sources.base import CandidateMetadata
from l1sel.utils.cache import compute_digest
from l1sel.utils.limits import get_memory_budget

# One candidate's fits in an epoch take as long as this many multiply-adds, on a CPU and on a GPU.
EPOCH_MACS = 3e7, 3e9

RowRange = tuple[int, int]  # start and stop


@dataclass(frozen=True)
class Job:
    sample: Sample
    race_config: RaceConfig
    refit_config: RefitConfig
    macs: int = 0  # per row, of the costliest candidate
    has_refits: bool = True
    draw: ImportanceOrder | None = None  # the row order after the pilot

    def with_draw(self, draw: ImportanceOrder) -> "Job":
        return replace(self, draw=draw)

    @cached_property
    def ordered_sample(self) -> Sample:
        """The sample in the order in which its rows are evaluated."""
        return self.sample if self.draw is None else self.sample.reorder_rows(self.draw)

    @cached_property
    def observation_order(self) -> Tensor:
        """The index in `sample` of each observation of `ordered_sample`."""
        assert self.draw is not None
        rows = self.sample.observation_rows
        return self.draw.order.argsort().to(rows.device)[rows].argsort(stable=True)

    @cached_property
    def strategy(self) -> FixedPenaltyStrategy:
        return create_strategy(self.refit_config, self.sample)

    @cached_property
    def epoch_sizes(self) -> list[int]:
        epoch_macs = EPOCH_MACS[self.sample.source.device.type != "cpu"]
        do_fits_dominate = self.has_refits and self.macs < epoch_macs
        return compute_epoch_sizes(self.race_config, self.sample, do_fits_dominate)

    @cached_property
    def memory_bytes(self) -> float:
        return get_memory_budget(self.race_config.memory_mb, self.sample.source.device)

    def get_stored_width(self, metadata: CandidateMetadata) -> int:
        """Return the values stored per observation: features or, without a refit, a record."""
        return metadata.width or get_record_width(self.sample.task)

    @cached_property
    def _row_ranges(self) -> list[RowRange]:
        epochs = pairwise([0, *self.epoch_sizes])
        return [rows for start, stop in epochs for rows in self.sample.split_range(start, stop)]

    def get_row_ranges(self, start: int, stop: int) -> list[RowRange]:
        """Split rows `start` to `stop` at fixed boundaries, so that features are reproducible."""
        first, last = (bisect_left(self._row_ranges, (end,)) for end in (start, stop))
        return self._row_ranges[first:last]

    def get_rows_digest(self, stop: int) -> object:
        """Return a key for all that the features up to row `stop` depend on, but the candidate."""
        is_reordered = self.draw is not None and stop > self.draw.pilot_rows
        return self._data_digest, self._draw_digest if is_reordered else None

    @cached_property
    def _draw_digest(self) -> str:
        return compute_digest(self.draw or ())

    @cached_property
    def _data_digest(self) -> str:
        sample, source = self.sample, self.sample.source
        parts: list[object] = [sample.order, sample.y, sample.observation_rows, source.device.type]
        for bucket in source.rows.buckets:
            parts += bucket.rows, bucket.y, *bucket.inputs, *bucket.inputs.values()
        return compute_digest([*parts, sample.task, *describe_value(sample.task.loss, set())])

    @cached_property
    def fits_digest(self) -> str:
        """A digest of what else a candidate's losses depend on."""
        config = list(describe_value(vars(self.refit_config), set()))
        return compute_digest(
            [*config, self.epoch_sizes, self.sample.fold_ranks, self.sample.weights]
        )
