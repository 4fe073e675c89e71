"""Makes a network physically smaller without changing its outputs."""

import warnings
from typing import Any

from torch import nn

from l1sel.graph.example_inputs import prepare_example_inputs
from l1sel.pruning.structured.shrinking import shrink_model
from l1sel.pruning.unused import preserve_random_state
from l1sel.utils.context import isolate_torch_state


@isolate_torch_state()
def shrink(model: nn.Module, example_input: Any) -> nn.Module:
    """Return a copy of `model` with the same outputs, without its dead and unread units.

    Channels, neurons and attention heads are removed from the tensors if no output depends on them,
    or if they are constant; a constant goes into the next layer's bias. `example_input` is a batch:
    a tensor or array, a tuple of them for positional arguments, or a mapping for keyword ones. A
    warning says which units had to stay. The copy is in eval mode, with masks multiplied out.
    """
    inputs = prepare_example_inputs(model, example_input)
    with preserve_random_state(next(iter(inputs.values()))):
        smaller, notes = shrink_model(model, inputs)
    if notes:
        warnings.warn(" ".join(notes), UserWarning, stacklevel=3)
    return smaller
