"""`prune_unused`: zeroes the weights that no output depends on (L1Sel+)."""

import warnings
from typing import Any

from torch import nn

from l1sel.graph.example_inputs import prepare_example_inputs
from l1sel.models.cloning import independent_copy, weight_sharing_copy
from l1sel.models.head import find_head
from l1sel.pruning.unused import preserve_random_state, zero_unused_weights
from l1sel.utils.context import isolate_torch_state


@isolate_torch_state()
def prune_unused(model: nn.Module, example_input: Any, head: str | None = None) -> nn.Module:
    """Return a copy of `model` with the same outputs, in which the unused weights are zero.

    `example_input` is a batch: a tensor or array, a tuple of them for positional arguments, or a
    mapping for keyword ones. `head` names the last layer, and is found if None. A warning says
    which weights had to be left, and why. The copy is in eval mode, with masks multiplied out.
    """
    inputs = prepare_example_inputs(model, example_input)
    pruned = independent_copy(model)
    with preserve_random_state(next(iter(inputs.values()))):
        head = find_head(weight_sharing_copy(pruned, forward_only=True), inputs, head).name
    notes = zero_unused_weights(pruned, inputs, head)
    if notes:
        warnings.warn(" ".join(notes), UserWarning, stacklevel=3)
    return pruned
