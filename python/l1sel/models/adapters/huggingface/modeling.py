"""Recognises the model and layer classes of transformers."""

import sys
from typing import Any

from torch import nn


def is_pretrained(model: nn.Module) -> bool:
    """Return whether `model` is a PreTrainedModel, of transformers' own class or a user's."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def get_architecture(module: nn.Module) -> Any:
    """Return the class of `module`, or its base if `modeling_pruned.py` derived the class."""
    module_class = type(module)
    return module_class.__base__ if "applies_module_edits" in vars(module_class) else module_class


def is_transformers_class(module: nn.Module) -> bool:
    """Return whether transformers itself defines the architecture of `module`."""
    return get_architecture(module).__module__.startswith("transformers.")


def is_transposed_linear(layer: nn.Module) -> bool:
    """Return whether `layer` is GPT-2's Conv1D: a linear layer with an (inputs, outputs) weight."""
    return type(layer).__name__ == "Conv1D"
