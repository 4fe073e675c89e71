"""Inspects the first network of each architecture: its head, costs, and skippable tokens."""

import contextlib
import logging
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from traceback import walk_tb
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.models.adapters.huggingface.pooling import Pooling
from l1sel.models.architecture import get_architecture_key
from l1sel.models.cloning import unwrap_model, unwrap_name
from l1sel.models.costs import count_bytes, count_macs
from l1sel.models.errors import CandidateError, HeadError, propagate_library_errors
from l1sel.models.head import AmbiguousHeadError, Head, find_head
from l1sel.models.output import OutputReader, create_embedding_reader, find_output_reader
from l1sel.models.padding import find_ignored_paddings, strip_padding
from l1sel.models.token_skipping import TokenLayers, find_token_layers

logger = logging.getLogger(__name__)

MAX_CACHED_ARCHITECTURES = 8  # cached layouts; each keeps a part of one model alive


class ModelLayout(NamedTuple):
    """What all networks of one architecture have in common."""

    head: Head | None
    output_reader: OutputReader | None  # set if there is no head to refit
    as_is: str | None  # why there is none
    activation_bytes_per_value: float  # bytes of the largest activation for each value of the input
    macs: int
    bytes: int
    ignores_padding: bool
    token_layers: TokenLayers


@dataclass
class RunContext:
    """What the candidates of one pool share."""

    probe: Inputs
    head: str | None
    device: torch.device | None  # None until the first candidate is loaded
    disposable: bool = False  # whether the models were loaded for this run alone, and are plain
    probe_y: Tensor | None = None  # without it, a model must have a head to refit
    as_is: str | None = None  # why no head is refitted, if none is
    has_custom_loss: bool = False
    pooling: Pooling | None = None  # set for task="embedding"
    layouts: dict[Hashable, ModelLayout] = field(
        default_factory=dict
    )  # of the latest architectures


def get_layout(
    model: nn.Module, source: nn.Module, probe: Inputs, context: RunContext
) -> ModelLayout:
    """Return the cached layout of `model`, a copy of `source`. `probe` is on its device."""
    ties = find_ties(source)
    key = get_architecture_key(model), ties
    if (layout := context.layouts.get(key)) is None:
        with propagate_library_errors(), _name_failing_layer(model):
            layout = _inspect_model(model, probe, context, ties)
        context.layouts = dict(
            [*context.layouts.items(), (key, layout)][-MAX_CACHED_ARCHITECTURES:]
        )
    return layout


def _inspect_model(
    model: nn.Module, probe: Inputs, context: RunContext, ties: Sequence[Sequence[str]]
) -> ModelLayout:
    head, reading, as_is = None, None, context.as_is
    with _record_activation_sizes(model, probe) as sizes:
        try:
            if as_is is None or context.head:
                head = find_head(model, probe, context.head)
                _require_untied(head.name, ties)
                if context.has_custom_loss and (
                    head.output_structure is None or head.positions == "tokens"
                ):
                    raise HeadError(
                        "your loss reads more of the model's output than one vector per row"
                    )
        except HeadError as error:
            needs_choice = isinstance(error, AmbiguousHeadError) and (
                context.head or not context.has_custom_loss
            )
            if needs_choice or context.probe_y is None:
                raise
            as_is = as_is or str(error)
        if context.pooling is not None:
            head, reading = None, create_embedding_reader(model, probe, context.pooling)
        elif as_is is not None:
            assert context.probe_y is not None
            preferred = None if head is None else head.output_path
            reading = find_output_reader(model, probe, context.probe_y, preferred)
            head = None
            if not (reading.outputs.size or context.has_custom_loss):
                raise CandidateError("no single output tensor fits the targets; pass loss=")
    growth = max(sizes) / sum(x.numel() for x in probe.values())
    costs = count_macs(model, strip_padding(model, probe)), count_bytes(model)
    paddings, layers = find_ignored_paddings(model, probe), TokenLayers()
    if head is not None and not head.outputs.per_token:
        layers = find_token_layers(model, head.compute_features, probe, paddings)
    logger.debug("head %r, as_is %r, token skipping %s", head and head.name, as_is, layers)
    return ModelLayout(head, reading, as_is, growth, *costs, bool(paddings), layers)


@contextlib.contextmanager
def _name_failing_layer(model: nn.Module) -> Iterator[None]:
    """Add the layer's name to a shape error, for which torch gives only the shapes."""
    try:
        yield
    except CandidateError as error:
        if not isinstance(cause := error.__cause__, RuntimeError):
            raise
        names = {id(module): name for name, module in model.named_modules()}
        callers = [id(frame.f_locals.get("self")) for frame, _ in walk_tb(cause.__traceback__)]
        if not (layer := next((names[c] for c in reversed(callers) if c in names), "")):
            raise
        raise CandidateError(f"layer {layer!r} fails on these rows: {cause}") from cause


@contextlib.contextmanager
def _record_activation_sizes(model: nn.Module, inputs: Inputs) -> Iterator[list[int]]:
    sizes = [max(x.nbytes for x in inputs.values())]

    def record_size(_: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel() * output.element_size())

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if not module._modules:
                hooks.enter_context(module.register_forward_hook(record_size))
        yield sizes


def find_ties(source: nn.Module) -> tuple[tuple[str, ...], ...]:
    """Return the groups of layer names that share a parameter in the caller's model."""
    owners: dict[int, list[str]] = {}
    for name, module in unwrap_model(source).named_modules():
        for parameter in module._parameters.values():
            if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
                layer_name = name.partition(".parametrizations")[0]
                owners.setdefault(parameter.data_ptr(), []).append(layer_name)
    return tuple(tuple(names) for names in owners.values() if len(set(names)) > 1)


def _require_untied(head: str, ties: Sequence[Sequence[str]]) -> None:
    """Raise HeadError if `head` is tied, since new weights would also change the features."""
    for names in ties:
        unwrapped_names = [unwrap_name(name) for name in names]
        if head in unwrapped_names:
            other = next(name for name in unwrapped_names if name != head)
            raise HeadError(f"head {head!r} is tied to {other!r}, so a refit would change both")
