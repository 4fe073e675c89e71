"""The Ray actor. It keeps only caches: each call carries all that a restarted worker needs."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import ray
import torch

from l1sel.data.sample import Block
from l1sel.execution.executor import Executor
from l1sel.execution.ray.serialization import BlockDeserializer, SerializedBlock, SharedTensor
from l1sel.models.errors import CandidateError
from l1sel.utils.context import isolate_torch_state

logger = logging.getLogger(__name__)

type Results[Value] = dict[Hashable, Value | Failure]


class Failure(NamedTuple):
    """The message of a CandidateError, in place of that candidate's result."""

    reason: str


class WorkerContext(NamedTuple):
    """Sent with each call, since Ray cannot safely restart an actor from stored arguments."""

    source_factory: Any  # a reference to a function from a device to a `Source`


class Worker:
    def __init__(self) -> None:
        torch.set_num_threads(1)  # an actor reserves one CPU
        on_cuda = ray.get_gpu_ids() and torch.cuda.is_available()
        self.device = torch.device("cuda", 0) if on_cuda else torch.device("cpu")
        self._source: Any = None
        self._deserializer = BlockDeserializer(self.device)
        # The candidate that was opened last. It outlives the call even if the source cannot cache
        # it, so that a large model is not loaded again for each block.
        self._latest: dict[Hashable, Any] = {}

    def get_device_type(self) -> str:
        return self.device.type

    def retain_keys(self, keys: set[Hashable]) -> None:
        if self._source is not None:
            self._source.retain_keys(keys)

    @isolate_torch_state()
    def map_keys(
        self,
        context: WorkerContext,
        keys: Sequence[Hashable],
        function: Callable[[Any, Hashable], Any],
    ) -> Results[Any]:
        """Return `function(source, key)` for each of `keys`."""
        source = self._get_source(context)
        results: Results[Any] = {}
        for key in keys:
            try:
                results[key] = function(source, key)
            except CandidateError as error:
                results[key] = Failure(str(error))
        return results

    @isolate_torch_state()
    def compute_features(
        self, context: WorkerContext, keys: Sequence[Hashable], serialized: SerializedBlock
    ) -> Results[SharedTensor]:
        """Return the (observations, width) features of each of `keys`, from its own executor."""
        block = self._deserializer.deserialize(serialized)
        results: Results[SharedTensor] = {}
        batches: defaultdict[Executor, dict[Hashable, Any]] = defaultdict(dict)
        for key in sorted(keys, key=lambda key: key not in self._latest):
            try:
                executor = self._open_candidate(context, key).executor
            except CandidateError as error:
                results[key] = Failure(str(error))
                continue
            batches[executor] |= self._latest
            if len(batches[executor]) >= executor.get_capacity(block):
                results |= _execute_batch(executor, batches.pop(executor), block)
        for executor, batch in batches.items():
            results |= _execute_batch(executor, batch, block)
        return results

    def _open_candidate(self, context: WorkerContext, key: Hashable) -> Any:
        if key not in self._latest:
            self._latest.clear()  # first, so that two large models are never in memory
            self._latest[key] = self._get_source(context).open(key)
        return self._latest[key]

    def _get_source(self, context: WorkerContext) -> Any:
        if self._source is None:
            self._source = ray.get(context.source_factory)(self.device)
        return self._source


def _execute_batch(
    executor: Executor, batch: dict[Hashable, Any], block: Block
) -> Results[SharedTensor]:
    """Run the candidates of `batch` together or, to find which of them fails, one by one."""
    try:
        features = executor.compute_features(list(batch.values()), block)
        return dict(zip(batch, map(SharedTensor.from_tensor, features), strict=True))
    except CandidateError as error:
        if len(batch) == 1:
            return dict.fromkeys(batch, Failure(str(error)))
    logger.debug("a batch of %d candidates failed; running them one by one", len(batch))
    return {key: _execute_batch(executor, {key: batch[key]}, block)[key] for key in batch}
