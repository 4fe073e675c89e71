"""Records the torch calls of one forward pass, with their aliasing and in-place writes."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from l1sel.data.rows import Inputs, call_model, clone_inputs
from l1sel.graph.call_sites import calls_torch_assert, get_caller
from l1sel.graph.graph import (
    Graph,
    Step,
    Value,
    call_op,
    collect_results,
    collect_tensors,
    get_op_name,
    is_dense_float,
    map_arguments,
)
from l1sel.graph.liveness_rules import RULES
from l1sel.graph.predictions import get_cache_tensors, get_predictions
from l1sel.models.cloning import weight_sharing_copy
from l1sel.models.exclusion import get_excluded_names

SIZE_QUERIES = {"shape", "size", "numel", "nelement", "dim", "ndim", "ndimension"}
# These are the same for every input.
STATIC_QUERIES = {"dtype", "device", "layout", "requires_grad", "is_floating_point"}
STATIC_QUERIES |= {"is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_complex"}
FORMAT_OPS = {"format", "repr"}
# These return a view or a copy, depending on the layout of the input.
MAYBE_VIEW_OPS = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"}
NATIVE_CODE_ERROR = "part of the forward pass runs in native code or outside torch"
MUTATION_ERROR = "the forward pass modifies its own tensors"
INFERENCE_MODE_ERROR = "the forward pass runs in inference mode, which hides in-place writes"


class AbortTrace(BaseException):
    """Ends a forward pass early. Not an Exception, which a model might catch."""


@dataclass(eq=False, slots=True)
class _TensorState:
    tensor: "weakref.ref[Tensor]"  # weak, to reveal which tensors the model retains
    value: Value
    aliases: "list[_TensorState]"  # of the tensors that may share its memory, itself included
    persistent: bool = False  # whether the tensor existed before the pass
    constants: list[Value] = field(default_factory=list)  # whose `constant` is this tensor


class Recorder(TorchFunctionMode):
    """Call `run_model` and then `build_graph`. The graph is valid only if `errors` is empty."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.model = weight_sharing_copy(model, forward_only=True)
        self.inputs = clone_inputs(inputs)
        self.states: dict[int, _TensorState] = {}  # by the tensor's id
        self.steps: list[Step] = []
        self.errors: list[str] = []  # why the steps do not cover all that the model does
        self.external: list[_TensorState] = []  # neither inputs, model state nor recorded results
        self.sizes: dict[Value, int] = {}
        self.weights: dict[str, Value] = {}
        self.input_values = [self.bind_value(x, Value(x.shape)).value for x in self.inputs.values()]
        self.buffers = list(self.model.buffers())
        for name, tensor in (*self.model.named_buffers(), *self.model.named_parameters()):
            value = Value(tensor.shape, tensor, name=name)
            self.bind_value(tensor, value).persistent = True
            if isinstance(tensor, nn.Parameter) and tensor.ndim > 1:
                value.layer, self.weights[name] = name.removesuffix(".weight"), value

    def run_model(self) -> Any:
        with self:
            return call_model(self.model, self.inputs)

    def build_graph(self, output: Any) -> Graph:
        outputs = [self.get_state(tensor).value for tensor in collect_tensors(output)]
        # An external constant outlives the pass. Any other external tensor came from native code.
        if any(state.tensor() is None or state.value in outputs for state in self.external):
            self.errors.append(NATIVE_CODE_ERROR)
        if list(map(id, self.model.buffers())) != list(map(id, self.buffers)):
            self.errors.append(MUTATION_ERROR)
        alive = [state.value for state in self.states.values() if state.tensor() is not None]
        external = {state.value: state.tensor() for state in self.external}
        predictions = [self.get_state(tensor).value for tensor in get_predictions(output)]
        cached = [self.get_state(tensor) for tensor in get_cache_tensors(output)]
        return Graph(
            steps=self.steps,
            weights=self.weights,
            outputs=outputs,
            retained=[value for value in alive if value.constant is None],
            inputs=self.input_values,
            captured={value: tensor for value, tensor in external.items() if tensor is not None},
            sizes=self.sizes,
            prediction_indices=[outputs.index(value) for value in predictions],
            kv_cache={alias.value for state in cached for alias in state.aliases} - {*predictions},
            excluded=get_excluded_names(self.model),
        )

    def _find_state(self, tensor: Tensor) -> _TensorState | None:
        state = self.states.get(id(tensor))
        return state if state is not None and state.tensor() is tensor else None  # ids are reused

    def bind_value(self, tensor: Tensor, value: Value) -> _TensorState:
        state = self._find_state(tensor)
        if state is None:
            state = self.states[id(tensor)] = _TensorState(weakref.ref(tensor), value, [])
            state.aliases.append(state)
        state.value = value
        return state

    def get_state(self, tensor: Tensor) -> _TensorState:
        """Return the state of `tensor`, and register it as external if it is unknown."""
        state = self._find_state(tensor)
        if state is None:
            state = self.bind_value(tensor, Value(tensor.shape))
            state.persistent = True
            self.external.append(state)
        return state

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = get_op_name(func), kwargs or {}
        if name in STATIC_QUERIES:
            return func(*args, **kwargs)
        return self.dispatch_call(name, func, args, kwargs)

    def dispatch_call(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name in SIZE_QUERIES or (name in FORMAT_OPS and calls_torch_assert(get_caller())):
            return func(*args, **kwargs)
        operands: list[Tensor] = []

        def add_operand(tensor: Tensor) -> Value:
            operands.append(tensor)
            return self.get_state(tensor).value

        positional, named = map_arguments((args, kwargs), Tensor, add_operand)
        step = Step(func, positional, named, [self.states[id(x)].value for x in operands], [])
        versions = [self._get_version(tensor) for tensor in operands]
        result = self.execute_step(step, args, kwargs)
        step.mutated_indices = tuple(
            index for index, x in enumerate(operands) if self._get_version(x) != versions[index]
        )
        if name == "data" and result is None:  # torch does not count an assignment as a write
            step.mutated_indices = (0,)
        mutated = [operands[index] for index in step.mutated_indices]
        self._add_step(step, name, operands, collect_results(result, mutated))
        for tensor in mutated:
            self._record_write(self.get_state(tensor))
        if not step.results:
            step.python_result = result
        return self.observe_result(name, step, result)

    def execute_step(self, step: Step, args: Any, kwargs: dict[str, Any]) -> Any:
        assert step.function is not None
        return call_op(step.function, args, kwargs)

    def observe_result(self, name: str, step: Step, result: Any) -> Any:
        """Return what the model receives from a recorded step. A hook for subclasses."""
        return result

    def _get_version(self, tensor: Tensor) -> int:
        if not tensor.is_inference():
            return tensor._version
        if torch.is_inference_mode_enabled():  # outside that mode, torch rejects writes to it
            self.errors.append(INFERENCE_MODE_ERROR)
        return 0

    def _add_step(
        self, step: Step, name: str, operands: list[Tensor], results: list[Tensor]
    ) -> None:
        self.steps.append(step)
        # An operation without a rule might draw random numbers, and dropout does when training.
        deterministic = step.function in RULES and "dropout" not in name
        constant = deterministic and all(value.constant is not None for value in step.operands)
        sources = sorted(step.operands, key=lambda value: value.constant is None)  # weights first
        layer = next((value.layer for value in sources if value.layer is not None), None)
        for tensor in results:
            step.results.append(Value(tensor.shape, tensor if constant else None, layer))
            state = self.bind_value(tensor, step.results[-1])
            if constant:
                state.constants.append(state.value)
            for operand in operands:
                aliases = self.states[id(operand)].aliases
                maybe_view = name in MAYBE_VIEW_OPS and operand is operands[0]
                if aliases is not state.aliases and (maybe_view or _share_storage(tensor, operand)):
                    aliases += state.aliases
                    for alias in state.aliases:
                        alias.aliases = aliases

    def _record_write(self, state: _TensorState) -> None:
        """Give each alias of a mutated tensor a new value, which depends on the write."""
        if any(alias.persistent for alias in state.aliases):
            self.errors.append(MUTATION_ERROR)
        for alias in state.aliases:
            for value in alias.constants:
                value.constant = None  # the tensor no longer holds what earlier steps read
            if alias is not state and alias.tensor() is not None:
                old, alias.value = alias.value, Value(alias.value.shape, None, state.value.layer)
                self.steps.append(Step(None, (), {}, [old, state.value], [alias.value]))


class LinearSkippingRecorder(Recorder):
    """Substitutes zeros for the outputs of linear layers, which take most of a transformer's time.

    Raises AbortTrace if those values could decide a shape or a branch. That requires an error, or
    a step from floating point to another type, such as a comparison.
    """

    has_skipped = False

    def execute_step(self, step: Step, args: Any, kwargs: dict[str, Any]) -> Any:
        if step.function is nn.functional.linear and len(args) > 1:
            x, weight = args[:2]
            valid = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]
            valid = (
                valid and x.dtype == weight.dtype and is_dense_float(x) and is_dense_float(weight)
            )
            if valid and step.operands[1].layer is not None:
                self.has_skipped = True
                return x.new_zeros(*x.shape[:-1], len(weight))
        if not self.has_skipped:
            return super().execute_step(step, args, kwargs)
        try:
            result = super().execute_step(step, args, kwargs)
        except Exception:
            raise AbortTrace from None
        if any(value.layer is not None for value in step.operands):
            tensors = collect_tensors(result)
            all_floating = tensors and all(x.is_floating_point() for x in tensors)
            if not all_floating or get_op_name(step.function).startswith("unique"):
                raise AbortTrace
        return result


def _share_storage(a: Tensor, b: Tensor) -> bool:
    if any(x.layout != torch.strided or type(x.data) is not Tensor for x in (a, b)):
        return a is b
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
