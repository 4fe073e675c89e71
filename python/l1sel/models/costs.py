"""Measures a model's multiply-adds, size in bytes and latency."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from l1sel.data.rows import Inputs, clone_inputs
from l1sel.models.errors import call_candidate, propagate_library_errors, wrap_candidate_errors
from l1sel.models.tensor_unpacking import get_sparse_values, is_sparse, unpack_tensors
from l1sel.utils.stopwatch import measure_seconds

# For each kernel that multiplies matrices, the index of the left one among its arguments.
_MATMUL_OPERANDS = dict.fromkeys(["mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm"], 0)
_MATMUL_OPERANDS |= dict.fromkeys(["_weight_int8pack_mm", "_weight_int4pack_mm"], 0)
_MATMUL_OPERANDS |= dict.fromkeys(["addmm", "baddbmm", "addmv", "_addmm_activation"], 1)
_MATMUL_OPERANDS |= {"_sparse_addmm": 1, "_sparse_mm": 0, "_sparse_sparse_matmul": 0}
# The experts of a mixture. The last is transformers' operator for devices without torch's kernel.
_MATMUL_OPERANDS |= dict.fromkeys(["_grouped_mm", "_scaled_grouped_mm", "grouped_mm_fallback"], 0)


class MacCounter(TorchDispatchMode):
    """Counts the multiply-adds of the products, convolutions and attention that run under it.

    Zeros count like any other weight, since dense kernels do not skip them. Of a sparse tensor,
    only the stored values count.
    """

    def __init__(self) -> None:
        super().__init__()
        self.macs = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would otherwise spend seconds on importing its compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with propagate_library_errors():
            self.macs += _count_operator_macs(
                func.namespace, func.overloadpacket.__name__, args, result
            )
        return result


def _count_operator_macs(namespace: str, name: str, args: Sequence[Any], result: Any) -> int:
    if namespace == "quantized":
        if name.startswith("linear") and "pack" not in name:
            return result.numel() * args[0].shape[-1]
        if name.startswith("conv") and "pack" not in name:
            packed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            activation = args[0] if "transpose" in name else result
            return activation.numel() * packed.unpack()[0][0].numel()  # type: ignore[attr-defined]
    elif name in _MATMUL_OPERANDS:
        left, right = args[_MATMUL_OPERANDS[name] :][:2]
        macs = result.numel() * left.shape[-1]
        for operand in filter(is_sparse, (left, right)):
            macs = macs * get_sparse_values(operand).numel() // max(1, operand.numel())
        return macs
    elif name == "addbmm":
        return args[1].numel() * result.shape[-1]
    elif name == "_trilinear":  # nn.Bilinear
        return len(args[0]) * args[1].numel()
    elif name in ("convolution", "_convolution"):
        transposed = args[6]
        return (args[0] if transposed else result).numel() * math.prod(args[1].shape[1:])
    elif name.startswith("_scaled_dot_product"):
        query, key, value = args[:3]
        return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    elif name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        weights = args[1] if name == "_cudnn_rnn" else args[1:3]
        return math.prod(args[0].shape[:-1]) * sum(w.numel() for w in weights if w.ndim > 1)
    return 0


@torch.inference_mode(False)
@torch.no_grad()
def count_macs(model: nn.Module, inputs: Inputs) -> int:
    """Return the multiply-adds per row of `inputs`. This runs `model` once, so pass a copy."""
    input_copies = clone_inputs(inputs)
    # A function mode turns off the fused kernels of torch's transformer, which hide its products.
    with BaseTorchFunctionMode(), MacCounter() as counter:
        call_candidate(model, input_copies)
    return round(counter.macs / _count_rows(inputs))


def count_bytes(model: nn.Module) -> int:
    """Return the size of the tensors in the state dict of `model`. Tied tensors count once."""
    with wrap_candidate_errors():  # a model may have hooks or extra state
        values = list(model.state_dict().values())
    tensors = list(unpack_tensors(values))  # kept, since an unpacked copy's address could be reused
    sizes = {(x.data_ptr(), x.shape): x.nbytes for x in tensors}
    return sum(sizes.values())


@torch.no_grad()
def measure_ms(models: Sequence[nn.Module], inputs: Inputs) -> list[float]:
    """Return each model's milliseconds per row on an idle machine, with `inputs` as one batch."""
    gpus = {x.device for x in inputs.values() if x.is_cuda}
    calls = [partial(call_candidate, model, clone_inputs(inputs)) for model in models]
    return [1e3 * seconds / _count_rows(inputs) for seconds in measure_seconds(calls, gpus)]


def _count_rows(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))
