"""Finds the range of sizes along an axis over which an exported file matches its model.

`torch.export` records a guard for each branch that the forward pass takes on a size. Most guards
are harmless, such as one on whether a slice is contiguous, so enforcing all of them would reject
valid inputs. They are used to choose the sizes at which the file is compared with the model.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from l1sel.io.export.capture import Arguments, Axis, Capture
from l1sel.io.output_comparison import outputs_match

# Covers the position limits of most text models. A comparison at a greater size would take too much
# memory, so an upper bound beyond this one is enforced without a comparison.
MAX_COMPARED_SIZE = 1025

RunFile = Callable[[Arguments], list[Tensor]]


class Limit(NamedTuple):
    axis: Axis
    minimum: int
    maximum: int | None


class Verdict(Enum):
    MATCHES = auto()
    REJECTS = auto()  # the file raises an error
    DIFFERS = auto()  # the file returns outputs that the model does not


def compare_at_size(capture: Capture, run_file: RunFile, axis: Axis, size: int) -> Verdict:
    arguments = capture.resize_arguments(axis, size)
    try:
        actual = run_file(pytree.tree_map(torch.clone, arguments))
    except Exception:  # onnxruntime's errors have no common base class
        return Verdict.REJECTS
    try:
        expected = capture.run_model(arguments)
    except Exception:  # the user's code
        return Verdict.DIFFERS
    return Verdict.MATCHES if outputs_match(actual, expected) else Verdict.DIFFERS


def scan_guards(capture: Capture, axis: Axis) -> dict[str, set[int]]:
    """Map each guard that fails along `axis` to the sizes on both sides of its nearest failures."""
    guards = {code: compile(code, "<guard>", "eval") for code in capture.program._guards_code}
    boundaries: dict[str, set[int]] = {}
    leaves, structure = pytree.tree_flatten(dict(capture.named_arguments))
    for step, stop in ((-1, 0), (1, _get_scan_end(axis) + 1)):
        pending = dict(guards)
        for size in range(axis.size + step, stop, step) if pending else ():
            shapes = [list(x.shape) for x in leaves]
            for index, dimension in axis.dimensions:
                shapes[index][dimension] = size
            inputs = [torch.empty(shape, device="meta") for shape in shapes]
            scope = {**SYMPY_INTERP, "L": pytree.tree_unflatten(inputs, structure)}
            for code, compiled in list(pending.items()):
                try:
                    holds = eval(compiled, scope)  # torch's own expression of the input sizes
                except ArithmeticError:
                    holds = False
                if not holds:
                    boundaries.setdefault(code, set()).update((size - step, size))
                    del pending[code]
    return boundaries


def find_limit(
    capture: Capture, run_file: RunFile, axis: Axis, boundaries: Iterable[int]
) -> Limit | None:
    """Return the range around the example's size without a wrong output, or None for all sizes."""
    sizes = {1, 2, axis.size // 2, axis.size + 1, 2 * axis.size + 1, *boundaries}
    # Just past a boundary, the two branches may differ by less than the tolerance.
    sizes |= {min(2 * max(sizes), _get_scan_end(axis))} if max(sizes) > 2 * axis.size + 1 else set()

    def find_bound(ordered_sizes: list[int]) -> int | None:
        last_match = axis.size
        for size in ordered_sizes:
            verdict = compare_at_size(capture, run_file, axis, size)
            if verdict is Verdict.DIFFERS:
                return last_match
            if verdict is Verdict.MATCHES:
                last_match = size
        return None

    minimum = find_bound(sorted((size for size in sizes if 0 < size < axis.size), reverse=True))
    maximum = find_bound(sorted(size for size in sizes if size > axis.size))
    maximum = maximum or _get_uncompared_maximum(capture, axis)
    return Limit(axis, minimum or 1, maximum) if minimum or maximum else None


def _get_scan_end(axis: Axis) -> int:
    return max(MAX_COMPARED_SIZE, 2 * axis.size + 1)


def _get_uncompared_maximum(capture: Capture, axis: Axis) -> int | None:
    ranges = capture.program.range_constraints
    symbols = (capture.symbols[index].get(dimension) for index, dimension in axis.dimensions)
    bounds = (ranges[symbol].upper for symbol in symbols if symbol in ranges)
    finite = [int(bound) for bound in bounds if bound.is_Integer and bound >= _get_scan_end(axis)]
    return min(finite, default=None)
