"""Detects control flow that depends on the input's values or sizes.

The model receives its sizes as tensors, so Python can learn about the input only through a torch
call that the recorder sees.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.call_sites import get_caller, is_explicit_raise, is_trusted, is_unpacking
from l1sel.graph.graph import Step, Value, get_op_name
from l1sel.graph.recorder import FORMAT_OPS, SIZE_QUERIES, AbortTrace, Recorder
from l1sel.utils.limits import reraise_out_of_memory


class ControlFlowRecorder(Recorder):
    """Negates the condition of the branch whose index is `inverted_branch`, if that is given."""

    def __init__(
        self, model: nn.Module, inputs: Inputs, inverted_branch: int | None = None
    ) -> None:
        super().__init__(model, inputs)
        self.inverted_branch = inverted_branch
        self.has_inverted = False
        self.branches: list[str] = []  # a message for each condition on the input
        self.dependencies: list[str] = []  # a message for each other dependence on the input

    def dispatch_call(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.has_inverted:  # an input check does no more than format an error message
            if name not in SIZE_QUERIES | FORMAT_OPS or is_trusted(get_caller()):
                raise AbortTrace
            if name in FORMAT_OPS:
                return func(*args, **kwargs)
        if name in SIZE_QUERIES:
            return self._wrap_sizes(args[0], func(*args, **kwargs))
        return super().dispatch_call(name, func, args, kwargs)

    def _wrap_sizes(self, tensor: Tensor, result: Any) -> Any:
        """Convert the result of a size query to tensors, unless `tensor` is a constant."""
        if is_trusted(get_caller()) or self.get_state(tensor).value.constant is not None:
            return result
        sizes = [torch.tensor(size) for size in (result if isinstance(result, tuple) else [result])]
        for size in sizes:
            self.sizes[self.bind_value(size, Value(())).value] = int(size)
        return tuple(sizes) if isinstance(result, tuple) else sizes[0]

    def execute_step(self, step: Step, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return super().execute_step(step, args, kwargs)
        except Exception:
            name = get_op_name(step.function)
            self.dependencies.append(f"the forward pass continues after an error in {name}")
            raise

    def observe_result(self, name: str, step: Step, result: Any) -> Any:
        if step.results and not _reveals_size(name, step):
            return result
        if all(value.constant is not None for value in step.operands):
            return result
        caller = get_caller()
        if is_trusted(caller) or caller.f_code is torch._assert.__code__:
            return result
        site = caller.f_code.co_qualname
        if name != "bool":
            self.dependencies.append(f"{site} uses a value or size of its input in Python ({name})")
            return result
        self.has_inverted = len(self.branches) == self.inverted_branch
        self.branches.append(f"{site} branches on a value or size of its input")
        return not result if self.has_inverted else result


def is_input_check(model: nn.Module, inputs: Inputs, branch_index: int) -> bool:
    """Return whether the other side of a branch only raises. This costs a forward pass."""
    recorder = ControlFlowRecorder(model, inputs, inverted_branch=branch_index)
    try:
        recorder.run_model()
    except AbortTrace:
        return False
    except Exception as error:
        reraise_out_of_memory(error)
        return recorder.has_inverted and is_explicit_raise(error)
    return False


def _reveals_size(name: str, step: Step) -> bool:
    """Return whether Python can learn a size by counting the tensors that `step` returns."""
    if name not in ("unbind", "split", "tensor_split"):
        return False
    has_sections = any(isinstance(arg, list | tuple) for arg in (*step.args, *step.kwargs.values()))
    return not has_sections and not is_unpacking(get_caller())
