"""Reloads a written model, and compares its outputs with those of the model in memory."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from l1sel.data.rows import Inputs, call_model, clone_inputs, move_inputs
from l1sel.graph.graph import collect_tensors
from l1sel.io.checkpoints.pool import Checkpoints
from l1sel.io.model_writer import get_stored_dtype
from l1sel.io.output_comparison import outputs_match
from l1sel.io.weight_norm import restore_weight_norm
from l1sel.models.adapters.huggingface.config_files import CONFIG_FILE, has_loader
from l1sel.models.adapters.huggingface.config_writer import (
    disable_from_pretrained,
    remove_config,
    write_loader,
)
from l1sel.models.adapters.huggingface.configs import copy_attention_implementation
from l1sel.models.adapters.huggingface.loading import load_pretrained
from l1sel.models.adapters.huggingface.modeling import is_pretrained, is_transformers_class
from l1sel.models.cloning import get_placement, weight_sharing_copy
from l1sel.utils.limits import reraise_out_of_memory
from l1sel.utils.regular_files import read_json

Dtypes = Mapping[str, torch.dtype]


def check_weights(model: nn.Module, dtypes: Dtypes, example: Inputs, path: Path) -> None:
    """Raise a ValueError unless the file at `path` gives a copy of `model` the same outputs."""
    # l1sel has just written this pickle, from the model's own state.
    state = torch.load(path, weights_only=False) if path.suffix == ".pt" else load_file(path)
    reloaded = weight_sharing_copy(model)
    if path.suffix != ".pt":
        reloaded = restore_weight_norm(reloaded)
        state = {name: state[name].to(tensor) for name, tensor in reloaded.state_dict().items()}
    try:
        reloaded.load_state_dict(state, assign=True)  # a copy would write into shared tensors
    except (RuntimeError, KeyError) as error:
        raise ValueError(f"{path.name} does not load into the model: {error}") from error
    if _outputs_differ(reloaded, model, dtypes, example):
        raise ValueError(
            f"the model gives other outputs when reloaded from {path.name}, so nothing was saved"
        )


def check_config(model: nn.Module, dtypes: Dtypes, example: Inputs, path: Path) -> None:
    """Rebuild `model` from the config.json beside the weights at `path`, as its users will.

    A config that builds another network gets a loader. If that does not help, it is disabled or
    removed. The weights are right whatever the outcome, so this is a warning.
    """
    directory = path.parent
    if not (is_pretrained(model) and is_transformers_class(model) and path.suffix != ".pt"):
        return

    def find_problem(load_model: Callable[[], nn.Module]) -> str | None:
        try:
            differs = _outputs_differ(_match_runtime(load_model(), model), model, dtypes, example)
        except Exception as error:  # a wrong config fails in many ways in transformers' code
            reraise_out_of_memory(error)
            return f"{type(error).__name__}: {error}"
        return "it gives other outputs" if differs else None

    load_as_user = partial(load_pretrained, model, directory)
    problem = find_problem(load_as_user)
    if problem and not has_loader(read_json(directory / CONFIG_FILE)):
        write_loader(restore_weight_norm(model), get_stored_dtype(model, dtypes), directory)
        problem = find_problem(load_as_user)
    own_problem = find_problem(lambda: next(iter(Checkpoints(path).values())))
    remedy = "load it with l1sel.Checkpoints(directory, model=<the original architecture>)"
    if problem and own_problem:
        remove_config(directory)
        message = f"no {CONFIG_FILE} describes the saved model ({problem}); {remedy}"
    elif problem:
        remedy = "load it with l1sel.Checkpoints(directory)"
        disable_from_pretrained(directory, remedy)
        message = f"from_pretrained does not rebuild the saved model ({problem}); {remedy}"
    elif own_problem:
        message = f"Checkpoints does not rebuild the model from {CONFIG_FILE} ({own_problem})"
    else:
        return
    warnings.warn(message, stacklevel=2)


def _match_runtime(rebuilt: nn.Module, model: nn.Module) -> nn.Module:
    """Give `rebuilt` the attention kernel, devices and dtypes of `model`, which a config lacks."""
    copy_attention_implementation(model, rebuilt)
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    rebuilt.to(get_placement(model)[0])  # also the parts of a weight norm, which `model` lacks
    for name, tensor in chain(rebuilt.named_parameters(), rebuilt.named_buffers()):
        tensor.data = tensor.data.to(tensors.get(name, tensor))
    return rebuilt


def _outputs_differ(reloaded: nn.Module, model: nn.Module, dtypes: Dtypes, example: Inputs) -> bool:
    inputs = move_inputs(example, *get_placement(model))
    # Weights that were rounded to half precision in the file allow for that precision.
    is_rounded = any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes.values())

    def compute_outputs(network: nn.Module) -> list[Tensor]:
        outputs = collect_tensors(
            call_model(weight_sharing_copy(network, forward_only=True), clone_inputs(inputs))
        )
        return [x.bfloat16() if is_rounded and x.is_floating_point() else x for x in outputs]

    expected = compute_outputs(model)
    if outputs_match(compute_outputs(reloaded), expected):
        return False
    return outputs_match(compute_outputs(model), expected)  # a random model differs from itself
