"""Writes and runs a `torch.export` archive."""

import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from l1sel.graph.graph import collect_tensors
from l1sel.io.export.capture import Capture
from l1sel.io.export.limits import MAX_COMPARED_SIZE, Limit, RunFile

_MARKER = "generated_by_l1sel"  # the name of an empty extra file


def is_generated(path: Path) -> bool:
    """Return whether l1sel wrote the file at `path`."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(f"/{_MARKER}") for name in archive.namelist())


class Pt2Writer:
    """The guards in `replaced_guards` are left out: the limits stand for those that matter."""

    def __init__(self, capture: Capture, replaced_guards: Collection[str]) -> None:
        self._capture, program = capture, capture.program
        self._guards = [code for code in program._guards_code if code not in replaced_guards]
        # A slice such as `positions[:length]` bounds the length one below what the model takes.
        for symbol, bounds in program.range_constraints.items():
            is_input_size = any(symbol in symbols.values() for symbols in capture.symbols)
            if is_input_size and bounds.upper < MAX_COMPARED_SIZE:
                program.range_constraints[symbol] = ValueRanges(bounds.lower, int_oo)
        # The example holds the user's rows. Without any, torch would not check the guards.
        program._example_inputs = pytree.tree_map(torch.zeros_like, capture.arguments)
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # the user's paths and source lines

    def write(self, path: Path, limits: Sequence[Limit]) -> RunFile:
        program = self._capture.program
        leaves, _ = pytree.tree_flatten_with_path(dict(self._capture.named_arguments))
        program._guards_code = list(self._guards)
        for axis, minimum, maximum in limits:
            for index, dimension in axis.dimensions:
                key_path, _ = leaves[index]
                size = f"L{pytree.keystr(key_path)}.size()[{dimension}]"
                program._guards_code.append(f"{size} >= {minimum}")
                program._guards_code += [f"{size} <= {maximum}"] if maximum else []
        torch.export.save(program, path, extra_files={_MARKER: ""})
        module = torch.export.load(path).module()
        return lambda arguments: collect_tensors(module(*arguments[0], **arguments[1]))
