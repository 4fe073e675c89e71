"""Runs many candidates of one architecture in one forward pass, over their stacked tensors."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.overrides import TorchFunctionMode

from l1sel.data.sample import Block
from l1sel.execution.runner import Runner
from l1sel.models.errors import CandidateError, call_candidate
from l1sel.models.head import is_close

logger = logging.getLogger(__name__)

# Candidates with distinct features that must match the eager executor before any other is batched.
# One is not enough: its tensors may equal those from which the model cached something.
VERIFICATION_COUNT = 2


class StateHolder(Protocol):
    """A candidate whose parameters and buffers run in another candidate's module."""

    tensors: list[Tensor]  # in the order of `BatchedExecutor.tensor_names`

    @property
    def network(self) -> Runner:
        """The same candidate in a module of its own."""


class _FunctionalWrapper(nn.Module):
    """Lets `functional_call` substitute the tensors of `model` around any function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward[Result](self, function: Callable[[], Result]) -> Result:
        return function()


class _ActivationMeter(TorchFunctionMode):
    """Finds the largest result of any operation, except views of the inputs, which are shared."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.max_bytes = 0
        self._input_ids = set(map(id, inputs))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and self._input_ids.isdisjoint(
            map(id, (result, result._base))
        ):
            self.max_bytes = max(self.max_bytes, result.numel() * result.element_size())
        return result


class BatchedExecutor:
    """Executes the architecture of `example` with the tensors that `tensor_names` lists."""

    def __init__(self, example: Runner, tensor_names: Sequence[str]) -> None:
        self.example, self.tensor_names = example, list(tensor_names)
        self.is_rejected = False
        self._verified_features: list[Tensor] = []
        self._supports_vmap = True

    @staticmethod
    def supports(runner: Runner) -> bool:
        """Return whether batching can be faster than the eager executor and its shortcuts."""
        modules = list(runner.model.modules())
        tensors = [*runner.model.parameters(), *runner.model.buffers()]
        return (
            runner.layout.bytes <= runner.batch_bytes
            and not runner.has_shortcuts
            and all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
            and all(tensor.layout == torch.strided for tensor in tensors)
            # These keep weights outside their parameters: in one block, or packed as integers.
            and not any(isinstance(module, nn.RNNBase) for module in modules)
            and not any(type(module).__module__.startswith("torch.ao") for module in modules)
        )

    @property
    def is_verified(self) -> bool:
        return len(self._verified_features) >= VERIFICATION_COUNT and not self.is_rejected

    @cached_property
    def runner(self) -> Runner:
        """A private copy of the example, since a forward pass may leave tensors in its module."""
        return Runner(self.example.source, replace(self.example.context, disposable=False))

    @cached_property
    def _example_features(self) -> Tensor:
        return self.runner.run_model(self.runner.model, self.runner.probe)

    def verify_candidate(self, candidate: StateHolder) -> None:
        """Compare with the eager features of `candidate`, and set `is_rejected` on a mismatch."""
        eager, runner = candidate.network, self.runner
        earlier = [self._example_features, *self._verified_features]
        expected = eager.run_model(eager.model, eager.probe)
        if not expected.isfinite().all():  # the candidate fails later, and says nothing of batching
            return
        run_probe = partial(runner.run_model, runner.model, runner.probe)
        try:
            _, actual = self._map_candidates([candidate] * 2, run_probe)  # two, so that vmap runs
            self.is_rejected = not is_close(actual, expected)
        except CandidateError:
            self.is_rejected = True
        if self.is_rejected:
            logger.info("%s differs when batched, so it runs eagerly", type(eager.model).__name__)
        elif not any(is_close(features, expected) for features in earlier):
            self._verified_features.append(expected)

    @cached_property
    def _activation_bytes_per_value(self) -> float:
        """The bytes of the largest tensor that each candidate computes, per value of the input."""
        inputs = {name: x.clone() for name, x in self.runner.probe.items()}
        with _ActivationMeter(inputs.values()) as meter:
            call_candidate(self.runner.model, inputs)
        return meter.max_bytes / sum(x.numel() for x in inputs.values())

    def get_capacity(self, block: Block) -> int:
        value_count = sum(x.numel() for part in block.parts for x in part.inputs.values())
        candidate_bytes = self._activation_bytes_per_value * value_count + self.runner.layout.bytes
        return max(1, int(self.runner.batch_bytes // candidate_bytes))

    def compute_features(self, candidates: Sequence[StateHolder], block: Block) -> Tensor:
        try:
            return self._map_candidates(
                candidates, partial(self.runner.compute_plain_features, block)
            )
        except CandidateError as error:
            # The eager executor has fallbacks, and its error is that of the candidate's own module.
            logger.debug("a batch failed, so its candidates run eagerly: %s", error)
            return torch.stack(
                [candidate.network.compute_features(block) for candidate in candidates]
            )

    def call_with_tensors[Result](
        self, tensors: Sequence[Tensor], function: Callable[[], Result]
    ) -> Result:
        """Return `function()`, evaluated while the runner's module holds `tensors`."""
        state = dict(zip(self._wrapped_names, tensors, strict=True))
        return functional_call(self._wrapper, state, (function,))

    @cached_property
    def _wrapper(self) -> _FunctionalWrapper:
        return _FunctionalWrapper(self.runner.model)

    @cached_property
    def _wrapped_names(self) -> list[str]:
        return [f"model.{name}" for name in self.tensor_names]

    def _map_candidates(
        self, candidates: Sequence[StateHolder], function: Callable[[], Tensor]
    ) -> Tensor:
        """Return the stacked results of `function` under each candidate's tensors."""
        # Stacking copies them, so a layer that writes to its tensors cannot reach the caller's.
        columns = zip(*(candidate.tensors for candidate in candidates), strict=True)
        stacks = [torch.stack(column) for column in columns]
        tries_vmap = self._supports_vmap and len(candidates) > 1
        if tries_vmap:
            try:
                return vmap(partial(self.call_with_tensors, function=function))(stacks)
            except Exception as error:  # a candidate's own fault recurs below
                logger.debug("vmap failed, so candidates run in turn: %s", error)
        by_candidate = zip(*stacks, strict=True)
        results = [self.call_with_tensors(tensors, function) for tensors in by_candidate]
        if tries_vmap:
            self._supports_vmap = False
        return torch.stack(results)
