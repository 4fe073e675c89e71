"""Writes and runs an ONNX file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from l1sel.io.export.capture import Arguments, Capture, keep_recurrent_loops
from l1sel.io.export.limits import Limit, RunFile

MODULES = ("onnx", "onnxscript", "onnxruntime")

# The model's `producer_name` as protobuf encodes it: field 2, which follows the IR version.
_MARKER = b"\x12\x05l1sel"
_LOG_ONLY_FATAL = 4  # rejected sizes are expected while the limits are searched


def is_generated(path: Path) -> bool:
    """Return whether l1sel wrote the file at `path`."""
    with path.open("rb") as file:
        return file.read(2 + len(_MARKER))[2:] == _MARKER


class OnnxWriter:
    """Weights that are too large for one file go to `<name>.data`, as external data."""

    def __init__(self, capture: Capture) -> None:
        from onnxscript import ir

        self._capture = capture
        with keep_recurrent_loops():
            converted = torch.onnx.export(capture.program, dynamo=True, verbose=False)
        assert converted is not None
        self._converted, model = converted, converted.model
        for value in model.graph.inputs:  # torch renames an input that is an output too
            if value.name not in capture.input_names:
                value.name = str(value.name).removesuffix("_orig")
        _name_outputs(model, capture.output_names)
        model.producer_name = "l1sel"
        for node in model.graph.all_nodes():  # functions have been inlined
            node.metadata_props.clear()  # stack traces, with the user's paths and source lines
        self._inputs = {value.name: value for value in model.graph.inputs}
        for name, x, symbols in zip(
            capture.input_names, capture.inputs, capture.symbols, strict=True
        ):
            if name in self._inputs:
                # torch declares a fixed dimension as a symbol named "20", which no runtime checks.
                sizes = [str(symbols[d]) if d in symbols else n for d, n in enumerate(x.shape)]
                self._inputs[name].shape = ir.Shape(sizes)

    def write(self, path: Path, limits: Sequence[Limit]) -> RunFile:
        import onnxruntime

        for axis, minimum, maximum in limits:
            for index, dimension in axis.dimensions:
                if (value := self._inputs.get(self._capture.input_names[index])) is not None:
                    _insert_size_check(self._converted.model, value, dimension, minimum, maximum)
        self._converted.save(path, external_data=False)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_ONLY_FATAL
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

        def run_file(arguments: Arguments) -> list[Tensor]:
            inputs = zip(self._capture.input_names, pytree.tree_leaves(arguments), strict=True)
            feed = {name: x.numpy() for name, x in inputs if name in self._inputs}
            return [torch.from_numpy(output) for output in session.run(None, feed)]

        return run_file


def _name_outputs(model: Any, names: Sequence[str]) -> None:
    """Add a named Identity for each output, whose value may be an input or another output too."""
    from onnx_ir.passes.common import NameFixPass
    from onnxscript import ir

    for index, (value, name) in enumerate(zip(list(model.graph.outputs), names, strict=True)):
        output = ir.Value(name=name, shape=value.shape, type=value.type)
        model.graph.append(ir.node("Identity", [value], outputs=[output]))
        model.graph.outputs[index] = output
    NameFixPass()(model)  # renames the weights and intermediate values that have one of `names`


def _insert_size_check(
    model: Any, value: Any, dimension: int, minimum: int, maximum: int | None
) -> None:
    """ONNX has no assertion, so reshape `value` to its clamped shape, which fails out of range.

    The runtime's error quotes the name of the failed node, which therefore states the range.
    """
    from onnxscript import ir

    unbounded, rank = torch.iinfo(torch.int64).max, len(value.shape)
    allowed = f"from {minimum} to {maximum}" if maximum else f"at least {minimum}"
    description = f"dimension {dimension} of {value.name} must be {allowed}"
    nodes: list[Any] = []

    def add_node(operator: str, *inputs: Any, **attributes: Any) -> Any:
        name = f"{description} ({len(nodes)})"
        nodes.append(ir.node(operator, inputs, attributes, name=name))
        nodes[-1].outputs[0].name = f"{value.name}_limit_{dimension}_{len(nodes)}"
        return nodes[-1].outputs[0]

    def add_bounds(bound: int, default: int) -> Any:
        bounds = [bound if d == dimension else default for d in range(rank)]
        return add_node("Constant", value_ints=bounds)

    uses = list(value.uses())
    shape = add_node("Max", add_node("Shape", value), add_bounds(minimum, 0))
    shape = add_node("Min", shape, add_bounds(maximum or unbounded, unbounded))
    checked = add_node("Reshape", value, shape)
    for node, input_index in uses:
        node.replace_input_with(input_index, checked)
    model.graph.insert_before(model.graph[0], nodes)
    value.doc_string = "; ".join(filter(None, [value.doc_string, description]))
