"""Copies models, so that l1sel never modifies the caller's, and lists their weights."""

import copy
import functools
import itertools
import types
import warnings
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from l1sel.models.adapters.huggingface.configs import copy_configs
from l1sel.models.adapters.huggingface.modeling import is_transformers_class
from l1sel.models.errors import CandidateError, propagate_library_errors, wrap_candidate_errors
from l1sel.models.scalars import SCALAR_TYPES
from l1sel.models.tensor_unpacking import get_sparse_values, is_sparse
from l1sel.utils.arrays import get_compute_device

_COLLECTIONS = frozenset([dict, OrderedDict, set, list])

# A forward pass never touches these. A large pool's copies of them keep the garbage collector busy.
_NON_FORWARD_HOOKS = frozenset(
    name for name in vars(nn.Module()) if name.endswith("_hooks") and "forward" not in name
)


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model inside DataParallel, DistributedDataParallel and torch.compile."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def unwrap_name(name: str) -> str:
    """Return a layer's name without the parts that those wrappers add."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


@propagate_library_errors()
def weight_sharing_copy(
    model: nn.Module, bake: bool = True, forward_only: bool = False
) -> nn.Module:
    """Return a copy in eval mode, with masks applied if `bake`.

    Layers of torch and transformers share their tensors with `model`: replace those, and never
    write into them, or use `independent_copy`. `forward_only` also shares the empty tables of
    backward and state-dict hooks.
    """
    cloner = _Cloner(_NON_FORWARD_HOOKS if forward_only else frozenset())
    clone = cloner.visit(model)
    with wrap_candidate_errors():  # a model may override `train`
        try:
            clone.eval()
        except NotImplementedError:  # an exported program has its mode built in
            return clone
    for module in reversed(cloner.modules) if bake else ():  # children first
        _bake(module)
    return clone


def bake_in_place(model: nn.Module) -> nn.Module:
    """Apply and remove the masks and parametrisations of `model`, and return it in eval mode."""
    for module in reversed(list(model.eval().modules())):
        _bake(module)
    return model


def independent_copy(model: nn.Module) -> nn.Module:
    """Return a copy that shares no tensor or config with `model`, and may be modified."""
    clone = weight_sharing_copy(model)
    for tensor in itertools.chain(clone.parameters(), clone.buffers()):
        if type(tensor) in (Tensor, nn.Parameter) and not is_sparse(tensor):  # others were copied
            tensor.data = tensor.data.clone()
    copy_configs(clone)
    return clone


class _Cloner:
    """Copies modules and the containers that hold them, and shares every other object.

    Unlike deepcopy it accepts live pruning masks, and leaves trainers and data sets alone.
    """

    def __init__(self, shared_attributes: frozenset[str]) -> None:
        self.shared_attributes = shared_attributes
        self.copies: dict[int, Any] = {}
        self.modules: list[nn.Module] = []

    def visit(self, value: Any, share: bool = False) -> Any:
        kind = type(value)
        if kind in SCALAR_TYPES:
            return value
        if kind in (dict, OrderedDict):
            return kind({key: self.visit(item, share) for key, item in value.items()})
        if kind in (list, tuple, set):
            return kind([self.visit(item, share) for item in value])
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, Tensor):
            return self.copies.setdefault(id(value), _copy_tensor(value, share))
        if isinstance(value, nn.Module):
            return self._copy_module(value)
        if kind is types.MethodType:
            return types.MethodType(value.__func__, self.visit(value.__self__))
        if kind is functools.partial:
            return kind(self.visit(value.func), *self.visit(value.args), **value.keywords)
        if kind is types.FunctionType and value.__closure__:
            return self._copy_function(value)
        return self._copy_holder(value)

    def _copy_holder(self, value: Any) -> Any:
        """Copy a plain object that holds layers, so that it holds the clone's."""
        state = {} if isinstance(value, type | types.ModuleType) else getattr(value, "__dict__", {})
        layers = [name for name, item in state.items() if isinstance(item, nn.Module)]
        if not layers:
            return value
        clone = self.copies[id(value)] = copy.copy(value)
        vars(clone).update({name: self.visit(state[name]) for name in layers})
        return clone

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        """Copy a closure over a module, so that it calls the clone's."""
        cells = function.__closure__ or ()
        if not any(map(_holds_module, cells)):
            return function
        new_cells = tuple(types.CellType() if _holds_module(cell) else cell for cell in cells)
        clone = self.copies[id(function)] = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, new_cells
        )
        clone.__kwdefaults__ = function.__kwdefaults__
        for cell, new_cell in zip(cells, new_cells, strict=True):
            if new_cell is not cell:
                new_cell.cell_contents = self.visit(cell.cell_contents)
        return clone

    def _copy_module(self, module: nn.Module) -> nn.Module:
        if (inner := unwrap_model(module)) is not module:
            return self.visit(inner)
        if isinstance(module, torch.fx.GraphModule):
            # Its code is bound to the instance. Copying an exported one makes torch warn.
            with wrap_candidate_errors(), warnings.catch_warnings(action="ignore"):
                graph_copy = self.copies[id(module)] = copy.deepcopy(module)
            device, _ = get_placement(graph_copy)
            return graph_copy if get_compute_device(device) == device else graph_copy.cpu()
        clone = self.copies[id(module)] = object.__new__(type(module))
        self.modules.append(clone)
        # A user's layer may write to its tensors as it runs, to apply a mask for one.
        is_torch_class = type(module).__module__.startswith("torch.nn.modules")
        is_stock = is_torch_class or is_transformers_class(module)
        share = is_stock and module.__dict__.get("max_norm") is None
        state = clone.__dict__
        state.update(module.__dict__)
        state.pop("_compiled_call_impl", None)  # bound to the original module
        for name, value in module.__dict__.items():
            kind = type(value)
            if kind in _COLLECTIONS and not value:
                state[name] = value if name in self.shared_attributes else kind()
            elif kind not in SCALAR_TYPES and name in state:
                state[name] = self.visit(value, share)
        return clone


def _holds_module(cell: types.CellType) -> bool:
    try:
        value = cell.cell_contents
    except ValueError:  # its variable was never set
        return False
    return isinstance(value.__self__ if type(value) is types.MethodType else value, nn.Module)


def _copy_tensor(tensor: Tensor, share: bool) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        raise CandidateError("the model has a lazy layer that has never run, and so has no weights")
    if hasattr(tensor, "__tensor_flatten__"):  # quantised by a subclass, which knows its parts
        with wrap_candidate_errors():
            return copy.deepcopy(tensor)
    share = share and not (tensor.is_inference() or is_sparse(tensor))
    data = tensor.data if share else tensor.data.clone()
    if get_compute_device(data.device) != data.device:
        data = data.cpu()
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def _bake(module: nn.Module) -> None:
    # Pruning masks, weight norm and spectral norm are hooks that know how to take themselves out.
    # The later of two stacked hooks works on what the earlier one reads, so it goes first.
    for key, hook in reversed(list(module._forward_pre_hooks.items())):
        if type(hook).__module__.startswith("torch.nn.utils") or hasattr(hook, "apply_mask"):
            if (name := f"{getattr(hook, '_tensor_name', '')}_orig") in module._parameters:
                # Removal writes the masked values into this one, which another layer may share.
                setattr(module, name, _copy_tensor(getattr(module, name), share=True))
            with wrap_candidate_errors():
                hook.remove(module)
            del module._forward_pre_hooks[key]
    # torch's own removal would edit a class that the caller's module shares.
    if "parametrizations" in module._modules:
        with wrap_candidate_errors(), torch.no_grad():
            names = module.parametrizations.keys()  # type: ignore[union-attr, operator]
            values = {name: getattr(module, name) for name in names}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module._modules["parametrizations"]
        for name, value in values.items():
            module.register_parameter(name, nn.Parameter(value))


def get_weights(model: nn.Module) -> list[Tensor]:
    """Return the weights, including quantised ones and sparse buffers.

    Biases, normalisation scales and dense buffers, such as masks, are not weights.
    """
    weights: dict[int, Tensor] = {}
    for module in model.modules():
        tensors: list[Tensor] = [
            value for value in module._parameters.values() if value is not None
        ]
        if type(module).__module__.startswith("torch.ao.nn") and not tensors:
            tensors = _unpack_weights(module)
        tensors += [value for value in module._buffers.values() if is_sparse(value)]
        weights |= {id(weight): weight for weight in tensors if weight.ndim > 1}
    return [weight.detach() for weight in weights.values()]


def _unpack_weights(module: Any) -> list[Tensor]:
    if hasattr(module, "get_weight"):
        return list(module.get_weight().values())
    return [module.weight()] if callable(getattr(module, "weight", None)) else []


def count_nonzero(weights: list[Tensor]) -> int:
    weights = [get_sparse_values(w) if is_sparse(w) else w for w in weights]
    weights = [w if type(w) is Tensor and not w.is_quantized else w.dequantize() for w in weights]
    if weights and weights[0].is_cuda and sum(weight.numel() for weight in weights) < 2**24:
        weights = [torch.cat([weight.flatten() for weight in weights])]  # fewer launches
    return int(sum(weight.bool().count_nonzero() for weight in weights))


def get_placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return the device of `model`, and the dtype of its floating-point inputs."""
    floats = (x for x in itertools.chain(model.parameters(), model.buffers()) if x.ndim > 1)
    weight = next((x for x in floats if x.is_floating_point()), torch.empty(0))
    return weight.device, weight.dtype
