"""The factory's model, built once and copied for each file."""

import gc
import logging
import re
import types
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from l1sel.io.checkpoints.blocks import drop_blocks
from l1sel.io.checkpoints.factories import Factory, call_factory
from l1sel.io.checkpoints.key_matching import (
    KeyMatcher,
    LoadPlan,
    create_unexpected_keys_error,
    format_names,
)
from l1sel.io.checkpoints.layers import LayerRecord, parse_record, restore_settings
from l1sel.io.checkpoints.pickles import TrustRequiredError
from l1sel.io.checkpoints.reading import EXTRA_STATE, FileContent, KeyPath, Tensors
from l1sel.io.checkpoints.resizing import OriginalShapes, resize_layers
from l1sel.models.adapters.huggingface.configs import restore_size_entries
from l1sel.models.adapters.huggingface.modeling import is_pretrained
from l1sel.models.adapters.huggingface.weights import (
    convert_legacy_state,
    create_optional_tensors,
    find_renamed_keys,
    get_obsolete_keys,
)
from l1sel.models.cloning import bake_in_place, weight_sharing_copy
from l1sel.utils.arrays import is_binary

logger = logging.getLogger(__name__)

# The directions of a weight norm, in torch's two styles of keys.
_DIRECTIONS = re.compile(r"(.*?)(?:parametrizations\.(\w+)\.original1|(\w+)_v(_orig)?)$")


class CheckpointState(dict[str, Tensor]):
    """A file's tensors under the model's names, with the other data needed to build the model."""

    def __init__(self, tensors: dict[str, Tensor], template: "Template") -> None:
        super().__init__(tensors)
        self.template = template
        self.record = LayerRecord()
        self.extra_states: dict[str, Any] = {}
        self.notes: list[str] = []


class Template:
    """Builds models from files. `plain_model` is the factory's model with its masks applied.

    With `prefers_record`, a file's recorded settings apply even if no tensor was resized.
    """

    def __init__(self, factory: Factory, key: str | None, prefers_record: bool = False) -> None:
        self.factory, self.key, self.prefers_record = factory, key, prefers_record
        self.original = call_factory(factory)
        self.plain_model = weight_sharing_copy(self.original)
        self.matcher = _create_matcher(self.plain_model)
        self.copyable = not _references_original(self.plain_model, self.original)
        self.shortened = False  # whether blocks were dropped from the factory's model
        self._assumptions: list[str] = []
        self._extra_states = [n for n in self.plain_model.state_dict() if n.endswith(EXTRA_STATE)]
        self._plans: dict[tuple[tuple[KeyPath, ...], frozenset[KeyPath]], LoadPlan] = {}

    @property
    def takes_only_tensors(self) -> bool:
        """Whether `plain_model` can run, and differs from a candidate only in its tensors."""
        dense = all(t.layout == torch.strided for t in _get_tensors(self.plain_model).values())
        return (
            dense
            and not self._extra_states
            and all(p.numel() for p in self.plain_model.parameters())
        )

    def build_model(
        self, state: CheckpointState
    ) -> tuple[nn.Module, dict[str, torch.dtype], list[str]]:
        """Return a new model, the file's dtypes of converted tensors, and any assumptions."""
        model = self.build_blank()
        dtypes, original_shapes = _assign_tensors(model, state)
        restores = original_shapes or self.prefers_record
        recorded = restore_settings(model, state.record) if restores else set()
        assumptions = resize_layers(
            model, {n: shapes for n, shapes in original_shapes.items() if n not in recorded}
        )
        for name, value in state.extra_states.items():
            model.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
        return model, dtypes, [*self._assumptions, *assumptions]

    def match_state(self, content: FileContent, mask_files: Iterable[Tensors]) -> CheckpointState:
        """Return the tensors of `content` under the model's names, with all masks applied."""
        record = parse_record(content.metadata)
        other = self._shorten(record) if record.layers and not self.shortened else None
        if other is not None:
            return other.match_state(content, mask_files)
        try:
            tensors, plan = self._plan_load(content.tensors)
            extra_states = {
                name: _get_extra_state(name, plan, content) for name in self._extra_states
            }
        except ValueError as error:
            if content.trust_reason is None:
                raise
            raise TrustRequiredError(
                f"{error}, and {content.trust_reason}" if content.tensors else content.trust_reason
            ) from error
        if (
            content.trust_reason is not None and not plan.is_model_key
        ):  # perhaps only the model's average
            raise TrustRequiredError(content.trust_reason)
        state = CheckpointState(self._build_masked_state(tensors, plan, mask_files), self)
        state.record, state.extra_states = record, extra_states
        if skipped := [".".join(path) for path in (*plan.skipped, *content.skipped_objects)]:
            state.notes.append(
                f"skipped {format_names(skipped)}, which are not weights of the model"
            )
        return state

    def build_blank(self) -> nn.Module:
        if self.copyable:
            return weight_sharing_copy(self.plain_model)
        if (model := call_factory(self.factory)) is self.original:
            raise ValueError(
                "the model refers to itself in a way that cannot be copied; pass a "
                "factory that builds a new one at each call"
            )
        return bake_in_place(model)

    def _shorten(self, record: LayerRecord) -> "Template | None":
        """Return the template without the blocks that `record` lacks, or None if it has all."""

        def build() -> nn.Module:
            model = self.build_blank()
            drop_blocks(model, record)
            restore_size_entries(model, record.configs)
            return model

        dropped = drop_blocks(self.build_blank(), record)
        if not dropped.count:
            return None
        logger.debug("the file lacks %d of the factory's blocks", dropped.count)
        template = Template(build, self.key, prefers_record=True)
        template.shortened = True
        template._assumptions = [
            f"the file does not identify which blocks of {name!r} were dropped, so the earliest "
            "that fit were kept. If that is wrong, pass a factory that builds only the kept blocks"
            for name in dropped.ambiguous
        ]
        return template

    def _plan_load(self, tensors: Tensors) -> tuple[Tensors, LoadPlan]:
        """Return `tensors`, converted until their keys match the model, and their plan."""
        if not tensors:
            raise ValueError("the file holds no tensors")
        # A single integer or boolean is a counter or a flag, such as AveragedModel's n_averaged.
        counters = frozenset(
            path for path, t in tensors.items() if t.numel() == 1 and not t.is_floating_point()
        )
        plan_key = tuple(tensors), counters
        if plan_key not in self._plans:
            if (baked := self._bake_parametrisations(tensors)) is not None:
                return self._plan_load(baked)
            try:
                self._plans[plan_key] = self.matcher.plan_load(list(tensors), self.key, counters)
            except ValueError:
                if (normalised := self._normalise_keys(tensors)).keys() != tensors.keys():
                    return self._plan_load(normalised)
                if (converted := self._convert_legacy_state(tensors)) is not None:
                    logger.debug("converted the file's keys through from_pretrained")
                    return converted, self.matcher.plan_load(list(converted), None)
                raise
        plan = self._plans[plan_key]
        if large := [path[-1] for path in plan.counters if tensors[path].numel() > 1]:
            raise create_unexpected_keys_error(large)
        return tensors, plan

    def _normalise_keys(self, tensors: Tensors) -> Tensors:
        """Apply weight norm, add optional tensors, and undo `save_pretrained`'s renamings."""
        tensors = _bake_weight_norm(tensors)
        for name, zeros in create_optional_tensors(self.plain_model).items():
            if not any(".".join(path).endswith(name.rpartition(".")[2]) for path in tensors):
                tensors[name,] = zeros
        return {(*p[:-1], self._get_model_name(p[-1])) if p else p: t for p, t in tensors.items()}

    def _get_model_name(self, name: str) -> str:
        layer, _, leaf_name = name.rpartition(".")
        if name in self._renamed_keys or layer not in self._renamed_keys:
            return self._renamed_keys.get(name, name)
        return f"{self._renamed_keys[layer]}.{leaf_name}"

    @cached_property
    def _renamed_keys(self) -> dict[str, str]:
        model_names = {*self.matcher.names.values(), *dict(self.plain_model.named_modules())}
        return {
            old: new
            for old, new in find_renamed_keys(self.plain_model).items()
            if old not in model_names
        }

    def _convert_legacy_state(self, tensors: Tensors) -> Tensors | None:
        if not is_pretrained(self.plain_model) or any(len(path) != 1 for path in tensors):
            return None
        state = convert_legacy_state(self.plain_model, {name: t for (name,), t in tensors.items()})
        return None if state is None else {(name,): tensor for name, tensor in state.items()}

    def _build_masked_state(
        self, tensors: Tensors, plan: LoadPlan, mask_files: Iterable[Tensors]
    ) -> dict[str, Tensor]:
        state = {name: tensors[path] for name, path in plan.sources.items()}
        masks = [(name, tensors[path]) for name, path in plan.masks]
        for file in mask_files:
            masks += [(name, file[path]) for name, path in self.matcher.match_masks(list(file))]
        if without_mask := set(plan.unmasked).difference(name for name, _ in masks):
            raise ValueError(
                f"the file has the original of {min(without_mask)!r} but no mask for it. "
                "Call prune.remove or squash_mask before saving, or save the masks too"
            )
        for group in self.matcher.tied:
            _fill_tied_names(state, group)
        for name, mask in masks:
            tied = next((group for group in self.matcher.tied if name in group), [name])
            state.update(dict.fromkeys(tied, _apply_mask(name, state[name], mask)))
        return state

    @cached_property
    def _parametrised_matcher(self) -> KeyMatcher | None:
        matcher = _create_matcher(self.original)
        return None if matcher.names.keys() == self.matcher.names.keys() else matcher

    def _bake_parametrisations(self, tensors: Tensors) -> Tensors | None:
        """Return plain weights if the factory has the same weight norm or masks as the file."""
        if self._parametrised_matcher is None:
            return None
        try:
            plan = self._parametrised_matcher.plan_load(list(tensors), self.key)
        except ValueError:
            return None  # the plain layout then loads it, or says what is wrong
        model = weight_sharing_copy(self.original, bake=False)
        state, masks = {name: tensors[path] for name, path in plan.sources.items()}, {}
        for name, path in plan.masks:
            if name in self.matcher.names.values():
                masks["masks", name] = tensors[path]
            else:  # of a part of a weight, such as a weight norm's directions
                state[name] = _apply_mask(name, state[name], tensors[path])
        _, original_shapes = _assign_tensors(model, state)
        resize_layers(model, original_shapes)
        parent = () if self.key is None else (self.key,)
        plain = {(*parent, name): t for name, t in _get_tensors(bake_in_place(model)).items()}
        return plain | masks


def _get_tensors(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if not name.endswith(EXTRA_STATE)}


def _create_matcher(model: nn.Module) -> KeyMatcher:
    state = _get_tensors(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    buffers = dict(model.named_buffers(remove_duplicate=False))
    groups: dict[int, list[str]] = {}
    for name, tensor in state.items():
        if name not in parameters and name not in buffers:
            raise TrustRequiredError(f"the model's {name!r} is neither a parameter nor a buffer")
        groups.setdefault(id(tensor), []).append(name)
    weights = [name for name, parameter in model.named_parameters() if parameter.ndim > 1]
    return KeyMatcher(
        list(groups.values()), weights, buffers.keys() - state.keys(), get_obsolete_keys(model)
    )


def _references_original(copy: nn.Module, original: nn.Module) -> bool:
    """Return whether `copy` reaches a part of `original`, as through a closure or helper object."""
    parts = (*original.modules(), *original.parameters(), *original.buffers())
    forbidden, visited = set(map(id, parts)), set()
    stack: list[Any] = [copy]
    while stack:
        value = stack.pop()
        if id(value) in forbidden:
            return True
        if id(value) not in visited and not isinstance(value, type | types.ModuleType | Tensor):
            visited.add(id(value))
            if isinstance(value, types.FunctionType):
                stack += [value.__closure__, value.__defaults__]
            else:
                stack += gc.get_referents(value)
    return False


def _fill_tied_names(state: dict[str, Tensor], group: list[str]) -> None:
    """Give all names in `group` one tensor. Files often store a tied tensor under one name."""
    first, *others = (name for name in group if name in state)
    for name in others:
        if not torch.equal(state[name], state[first]):
            raise ValueError(f"{first!r} and {name!r} differ in the file, but the model ties them")
    state.update(dict.fromkeys(group, state[first]))


def _apply_mask(name: str, value: Tensor, mask: Tensor) -> Tensor:
    if mask.shape == value.shape[:1]:  # whole units
        if value.shape[-1] == len(mask) and value.ndim > 1:
            raise ValueError(f"the mask of {name!r} could cover its rows or its columns")
        mask = mask.reshape(-1, *[1] * (value.ndim - 1))
    sizes = zip(mask.shape, value.shape, strict=False)
    if mask.ndim != value.ndim or any(mask_size not in (1, size) for mask_size, size in sizes):
        raise ValueError(f"{name!r} is {tuple(value.shape)} and its mask {tuple(mask.shape)}")
    if not is_binary(mask):
        raise ValueError(f"the mask of {name!r} has values other than 0 and 1")
    return value * mask.to(value.dtype)


def _bake_weight_norm(tensors: Tensors) -> Tensors:
    plain = dict(tensors)
    for path, directions in tensors.items():
        if not path or (found := _DIRECTIONS.match(path[-1])) is None:
            continue
        stem, new_style, old_style, masked = found.groups()
        parent = path[:-1]
        key = path[-1][:-1] + "0" if new_style else f"{stem}{old_style}_g"
        if (lengths := tensors.get((*parent, key))) is None or not _is_norm_shape(
            lengths, directions
        ):
            continue
        if masked:
            if (mask := plain.pop((*parent, f"{stem}{old_style}_v_mask"), None)) is None:
                continue
            directions = _apply_mask(path[-1], directions, mask)
        axis = next((axis for axis, size in enumerate(lengths.shape) if size > 1), -1)
        scales = lengths / torch.norm_except_dim(directions, 2, axis)
        del plain[path], plain[*parent, key]
        plain[*parent, stem + (new_style or old_style)] = directions * scales
    return plain


def _is_norm_shape(lengths: Tensor, directions: Tensor) -> bool:
    """Return whether there is one length for the whole tensor, or one per slice of one axis."""
    long_axes = [(a, b) for a, b in zip(lengths.shape, directions.shape, strict=False) if a != 1]
    return (
        lengths.ndim in (0, directions.ndim)
        and len(long_axes) < 2
        and all(a == b for a, b in long_axes)
    )


def _get_extra_state(name: str, plan: LoadPlan, content: FileContent) -> Any:
    """Return the extra state `name`, which has the same key prefix as the model's tensors."""
    tensor_name, path = next(iter(plan.sources.items()))
    expected = (*path[:-1], path[-1].removesuffix(tensor_name) + name)
    if expected not in content.extra_states:
        raise ValueError(f"the file lacks {name!r}, which the model has")
    return content.extra_states[expected]


def _assign_tensors(
    model: nn.Module, state: dict[str, Tensor]
) -> tuple[dict[str, torch.dtype], OriginalShapes]:
    converted: dict[str, torch.dtype] = {}
    original_shapes: OriginalShapes = {}
    for name, value in state.items():
        path, _, leaf_name = name.rpartition(".")
        tensor = getattr(model.get_submodule(path), leaf_name)
        if value.dtype != tensor.dtype:
            if tensor.is_floating_point() and not value.is_floating_point():
                raise ValueError(f"{name!r} holds {value.dtype}: a mask or quantised, not weights")
            converted[name] = value.dtype
        if value.shape != tensor.shape:
            original_shapes.setdefault(path, {})[leaf_name] = tensor.shape
        value = value.data.to(tensor.device, tensor.dtype)
        if tensor.layout == torch.strided:
            tensor.data = value  # copy_ would write into memory that other copies share
        else:
            setattr(model.get_submodule(path), leaf_name, _convert_to_sparse(tensor, value))
    return converted, original_shapes


def _convert_to_sparse(sparse: Tensor, value: Tensor) -> Tensor:
    """Return the dense `value` in the layout of `sparse`, and as a parameter if that is one."""
    blocked = sparse.layout in (torch.sparse_bsr, torch.sparse_bsc)
    value = value.to_sparse(
        layout=sparse.layout,
        blocksize=sparse.values().shape[1:3] if blocked else None,
        dense_dim=sparse.dense_dim(),
    )
    return nn.Parameter(value, sparse.requires_grad) if isinstance(sparse, nn.Parameter) else value
