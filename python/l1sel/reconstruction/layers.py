"""The linear and convolution layers of a recorded pass, and what follows each."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from l1sel.graph.graph import (
    Graph,
    Step,
    Value,
    get_model_tensor,
    get_op_name,
    get_transposed_operand,
    is_dense_float,
    map_arguments,
)
from l1sel.models.multihead_attention import attend_heads, project_input
from l1sel.reconstruction.attention import PROJECTION_NAMES, attend_projected
from l1sel.reconstruction.windows import ConvolutionWindow

_CONVOLUTION_PARAMETERS = "input weight bias stride padding dilation groups"
_TRANSPOSED_PARAMETERS = "input weight bias stride padding output_padding groups dilation"
_PARAMETER_NAMES = {
    "linear": "input weight bias",
    "project_input": "input weight bias part packed",
    "addmm": "bias input weight",  # Hugging Face's Conv1D
    "matmul": "input weight",
    "grouped_mm": "input weight offs",  # the experts of a mixture
    "batch_norm": "input running_mean running_var weight bias training momentum eps",
    **{f"conv{rank}d": _CONVOLUTION_PARAMETERS for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _TRANSPOSED_PARAMETERS for rank in (1, 2, 3)},
}
_ACTIVATIONS = {"relu", "relu6", "leaky_relu", "hardtanh", "elu", "gelu", "silu", "mish"}
_ACTIVATIONS |= {"hardswish", "hardsigmoid", "sigmoid", "tanh"}


def bind_step_arguments(step: Step) -> dict[str, Any]:
    """Return the arguments of a layer's or a BatchNorm's step, by parameter name."""
    names = _PARAMETER_NAMES[get_op_name(step.function)].split()
    return dict(zip(names, step.args, strict=False)) | step.kwargs


def format_layer_names(weight_names: list[str]) -> str:
    return ", ".join(repr(name.removesuffix(".weight")) for name in dict.fromkeys(weight_names))


def get_stored_tensor(model: nn.Module, value: Value) -> Tensor:
    """Return the data of the parameter or buffer `value`. Writing into it changes `model`."""
    assert value.name is not None
    return get_model_tensor(model, value.name).data


def match_batch_norm(step: Step) -> dict[str, Any] | None:
    """Return the arguments of `step` if it is a BatchNorm that uses stored statistics."""
    if step.function is not functional.batch_norm or not all(x.name for x in step.operands[1:]):
        return None
    arguments = bind_step_arguments(step)
    return None if arguments["training"] else arguments


@dataclass
class Layer:
    """Computes `activation(norm(weight * input + bias) + shortcut)`. Most parts are optional."""

    step: Step
    arguments: dict[str, Any]
    window: ConvolutionWindow | None  # of a convolution
    is_transposed: bool = False  # whether the step reads a transposed view of the weight
    owns_bias: bool = False  # whether nothing else reads the bias, so that it may change
    tokens_first: bool = False  # whether it is part of torch's attention
    norm: dict[str, Any] | None = None  # the arguments of a BatchNorm
    shortcut: Value | None = None
    activation: Step | None = None

    @property
    def name(self) -> str:
        """The weight's name as a parameter."""
        return self.arguments["weight"].name

    @property
    def key(self) -> str:
        """A unique name, also among the three layers that share attention's stacked weight."""
        if self.arguments.get("packed"):
            return f"{self.name} ({PROJECTION_NAMES[self.arguments['part']]})"
        return self.name

    @property
    def has_experts(self) -> bool:
        """Whether each group of the weight reads its own rows, which `arguments["offs"]` ends."""
        return get_op_name(self.step.function) == "grouped_mm"

    @property
    def output(self) -> Value:
        return self.step.results[0]

    @property
    def position_shape(self) -> tuple[int, ...]:
        """The shape of the output without its units."""
        shape = tuple(self.output.shape)
        return (shape[0], *shape[2:]) if self.window else shape[:-1]

    def view_by_unit(self, weight: Tensor) -> Tensor:
        """View a tensor of the weight's shape as (groups, units, *kernel, input channels)."""
        if self.window is not None:
            grouped = weight.unflatten(0, (self.window.groups, -1))
            return grouped.movedim(1 if self.window.transposed else 2, -1)
        if self.arguments.get("packed"):
            return weight.chunk(3)[self.arguments["part"]][None]
        is_right_operand = get_op_name(self.step.function) in ("addmm", "matmul", "grouped_mm")
        weight = weight.mT if is_right_operand != self.is_transposed else weight
        return weight if weight.ndim == 3 else weight[None]

    def get_weight(self, model: nn.Module) -> Tensor:
        return self.view_by_unit(get_stored_tensor(model, self.arguments["weight"]))

    def get_bias(self, model: nn.Module) -> Tensor | None:
        if self.arguments.get("bias") is None:
            return None
        return self.slice_bias(get_stored_tensor(model, self.arguments["bias"]))

    def slice_bias(self, bias: Tensor) -> Tensor:
        """Return this layer's part of `bias`. Attention stacks the biases of three layers."""
        return bias.chunk(3)[self.arguments["part"]] if "part" in self.arguments else bias

    def compute_norm_affine(self, model: nn.Module, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift that the BatchNorm applies to each unit."""
        weight = self.get_weight(model)
        scale = weight.new_ones(weight.shape[:2].numel(), dtype=dtype)
        if self.norm is None:
            return scale, torch.zeros_like(scale)
        state = {key: value for key, value in self.norm.items() if key != "input"}
        norm = map_arguments(state, Value, lambda value: get_stored_tensor(model, value).to(dtype))
        gamma = scale if norm["weight"] is None else norm["weight"]
        scale = gamma / (norm["running_var"] + norm["eps"]).sqrt()
        return scale, (0 if norm["bias"] is None else norm["bias"]) - scale * norm["running_mean"]

    def gather_inputs(self, x: Tensor, positions: Tensor) -> Tensor:
        """Return what `positions` read from the input `x`, as (groups, positions, inputs)."""
        if self.window is not None:
            return self.window.extract_patches(x, self.position_shape[1:], positions)
        return self.gather_outputs(x, positions)[None]

    def gather_outputs(self, y: Tensor, positions: Tensor) -> Tensor:
        """Return (positions, units) from `y`, which has the layout of the output."""
        y = y.movedim(1, -1) if self.window else y
        return y.reshape(-1, y.shape[-1]).index_select(0, positions)

    def apply_activation(self, z: Tensor) -> Tensor:
        step = self.activation
        assert step is not None
        assert step.function is not None
        args, kwargs = map_arguments(
            (step.args, step.kwargs), Value, lambda _: z.clone() if step.mutated_indices else z
        )
        return step.function(*args, **kwargs)


def find_layers(graph: Graph) -> list[Layer]:
    """Return the refittable layers, in execution order."""
    readers = _index_readers(graph.steps)

    def is_free(value: Value) -> bool:
        functions = [step.function for step in readers[value]]
        has_one_reader = len(functions) == 1 or functions == [project_input] * 3
        return has_one_reader and value.name not in graph.excluded

    layers, computed, previous = [], set(graph.inputs), None
    for step in graph.steps:
        layer = _match_layer(step)
        if layer is not None and not layer.has_experts and is_free(layer.arguments["weight"]):
            bias = layer.arguments.get("bias")
            layer.owns_bias = bias is not None and is_free(bias)
            follows_attention = previous in (attend_projected, attend_heads)
            layer.tokens_first = step.function is project_input or follows_attention
            _attach_following_steps(layer, readers, computed, graph)
            layers.append(layer)
        computed.update(step.results)
        previous = step.function
    return layers


def find_layer_calls(graph: Graph) -> dict[str, list[Layer]]:
    """Return every call, by weight name, of the weights that only layers read.

    Unlike `find_layers`, it includes layers that run more than once, and those of experts.
    """
    calls, other_names, sources = defaultdict(list), set[str | None](), dict[Value, Value]()
    for step in graph.steps:
        if (weight := get_transposed_operand(step)) is not None:
            sources[step.results[0]] = weight
            continue
        args, operands = map_arguments(
            (step.args, step.operands), Value, lambda v: sources.get(v, v)
        )
        layer = _match_layer(replace(step, args=args))
        if layer is not None:
            is_transposed = layer.arguments["weight"] not in step.operands
            calls[layer.name].append(replace(layer, step=step, is_transposed=is_transposed))
            operands.remove(layer.arguments["weight"])
        other_names.update(value.name for value in operands)
    return {name: layers for name, layers in calls.items() if name not in other_names}


def reorder_shortcuts(steps: list[Step]) -> list[Step]:
    """Return `steps` with each block's last layer after the projection on its shortcut.

    That layer's fit can then compensate for the projection's error too.
    """
    readers, steps = _index_readers(steps), list(steps)
    for branch in [[step] for step in steps if _match_layer(step) is not None][::-1]:
        successors = readers[branch[0].results[0]]
        while len(successors) == 1 and match_batch_norm(successors[0]):
            branch.append(successors[0])
            successors = readers[successors[0].results[0]]
        if len(successors) == 1 and get_op_name(successors[0].function) in ("add", "iadd"):
            indices = {id(step): index for index, step in enumerate(steps)}
            start, stop = indices[id(branch[0])], indices[id(successors[0])]
            others = [step for step in steps[start:stop] if id(step) not in map(id, branch)]
            is_projection = sum(_match_layer(step) is not None for step in others) == 1
            if is_projection and not any(step.mutated_indices for step in others):
                steps[start:stop] = others + branch
    return steps


def _index_readers(steps: list[Step]) -> dict[Value, list[Step]]:
    readers = defaultdict(list)
    for step in steps:
        for value in step.operands if step.function is not None else ():
            readers[value].append(step)
    return readers


def _match_layer(step: Step) -> Layer | None:
    operation = get_op_name(step.function)
    if operation not in _PARAMETER_NAMES or operation == "batch_norm":
        return None
    arguments = bind_step_arguments(step)
    x, weight, bias = arguments.get("input"), arguments.get("weight"), arguments.get("bias")
    if x is None or weight is None or weight.layer is None or weight.name is None:
        return None
    if not is_dense_float(weight.constant) or not weight.constant.numel() or x.constant is not None:
        return None
    if bias is not None and (bias.name is None or len(bias.shape) != 1):
        return None
    if not operation.startswith("conv"):
        rank = 3 if operation == "grouped_mm" else 2
        is_matrix_product = len(weight.shape) == rank and not {"alpha", "beta"} & arguments.keys()
        return Layer(step, arguments, None) if is_matrix_product else None
    is_batched = len(x.shape) == len(weight.shape)
    return Layer(step, arguments, _build_window(operation, arguments)) if is_batched else None


def _build_window(operation: str, arguments: dict[str, Any]) -> ConvolutionWindow:
    kernel = tuple(arguments["weight"].shape[2:])

    def expand_to_axes(sizes: Any) -> tuple[int, ...]:
        sizes = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)
        return sizes * (len(kernel) // len(sizes))

    stride, dilation = (expand_to_axes(arguments.get(name, 1)) for name in ("stride", "dilation"))
    padding = arguments.get("padding", 0)
    if padding == "same":
        padding = [step * (size - 1) // 2 for step, size in zip(dilation, kernel, strict=True)]
    padding = expand_to_axes(0 if padding == "valid" else padding)
    groups = arguments.get("groups", 1)
    return ConvolutionWindow(kernel, stride, padding, dilation, groups, "transpose" in operation)


def _attach_following_steps(
    layer: Layer, readers: dict[Value, list[Step]], computed: set[Value], graph: Graph
) -> None:
    """Set the BatchNorm, shortcut and activation that are the only readers of `layer`'s output."""
    value = layer.output
    while len(readers[value]) == 1 and value not in graph.outputs:
        step = readers[value][0]
        operation, others = get_op_name(step.function), [v for v in step.operands if v is not value]
        norm = match_batch_norm(step)
        if norm is not None:
            is_per_unit = layer.window is not None or len(value.shape) == 2
            is_shared = any(len(readers[other]) > 1 for other in others)
            is_excluded = norm["running_mean"].name in graph.excluded
            if not is_per_unit or is_shared or is_excluded or layer.norm or layer.shortcut:
                return
            layer.norm = norm
        elif operation in ("add", "iadd") and len(others) == 1 and not step.kwargs:
            if layer.shortcut or others[0] not in computed or others[0].shape != value.shape:
                return
            layer.shortcut = others[0]
        elif operation in _ACTIVATIONS and not others:
            layer.activation = step
            return
        elif operation in ("view", "reshape") and layer.window is None:
            if step.results[0].shape[-1:] != value.shape[-1:]:
                return
        elif not operation.startswith("dropout"):
            return
        value = step.results[0]
