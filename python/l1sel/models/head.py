"""Finds the layer that produces a model's output.

A layer is tried by replacing its output with noise. If the model then returns that noise, perhaps
averaged over positions or through a softmax, no other layer affects the result.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from l1sel.data.rows import Inputs, clone_inputs
from l1sel.data.targets import OutputSpec
from l1sel.models.adapters.huggingface.outputs import LOGITS_KEY
from l1sel.models.cloning import get_weights, unwrap_name
from l1sel.models.errors import CandidateError, call_candidate
from l1sel.models.errors import HeadError as HeadError

MAX_HEAD_ATTEMPTS = 12  # layers, from the last to run; each costs a forward pass

HeadLayer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d

LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda z: z,
    "log_softmax": lambda z: z.log_softmax(-1),
    "softmax": lambda z: z.softmax(-1),
    "sigmoid": torch.sigmoid,
    "log_sigmoid": nn.functional.logsigmoid,
}
ELEMENTWISE_LINKS, SOFTMAX_LINKS = ("sigmoid", "log_sigmoid"), ("log_softmax", "softmax")

# Ways to bring a head's outputs to the size of an image. Each commutes with the head.
RESIZINGS: list[dict[str, Any]] = [{"mode": "nearest"}] + [
    {"mode": mode, "align_corners": corners}
    for mode in ("bilinear", "bicubic")
    for corners in (False, True)
]


class AmbiguousHeadError(HeadError):
    """The caller must choose the head with `head=`."""


class _AbortForward(BaseException):
    """Ends a forward pass early. Not an Exception, which a model might catch."""


@dataclass(frozen=True)
class Head:
    name: str
    layer: HeadLayer
    link: str
    positions: str  # "one"; "averaged" after the head; or "tokens", each with its own output
    output_path: str  # which of the model's outputs it produces
    writes_input: bool  # whether the model changes its input in place
    dtype: torch.dtype  # of the layer's output, which the model's own autocast may narrow
    output_shape: tuple[int, ...]  # of that output of the model, for one row of the probe
    channels_first: bool = False
    resizing: int | None = None  # which of RESIZINGS follows it
    output_structure: Any = (
        None  # what the model returns around that output, if it returns no other tensor
    )

    @property
    def outputs(self) -> OutputSpec:
        size = len(self.layer.weight)
        has_axis = size > 1 or 1 in (self.output_shape[:1] + self.output_shape[-1:])
        axes = max(1, len(self.output_shape) - has_axis) if self.positions == "tokens" else 0
        independent = size > 1 and self.link in ELEMENTWISE_LINKS
        return OutputSpec(
            size, axes, self.link != "identity", False, self.channels_first, independent
        )

    @property
    def weight(self) -> Tensor:
        return self.layer.weight.data.flatten(1)

    @property
    def bias(self) -> Tensor | None:
        return None if self.layer.bias is None else self.layer.bias.data

    def compute_features(
        self, model: nn.Module, inputs: Inputs, size: Sequence[int] = ()
    ) -> Tensor:
        """Run `model` up to this layer, and return its input as (rows * tokens, width).

        `size` is the shape of the labels, to which a segmentation head's input is resized.
        """
        captured: list[Tensor] = []

        def capture_input(_: nn.Module, args: Any, kwargs: Any) -> None:
            captured.append(_get_first_argument(args, kwargs))
            raise _AbortForward

        hook = model.get_submodule(self.name).register_forward_pre_hook(
            capture_input, with_kwargs=True
        )
        with hook, contextlib.suppress(_AbortForward):
            call_candidate(model, clone_inputs(inputs) if self.writes_input else inputs)
        if not captured:
            raise HeadError(f"head {self.name!r} is not called for some rows")
        layer_input, row_count = captured[0], len(next(iter(inputs.values())))
        if self.resizing is not None and size:
            layer_input = _resize_images(layer_input, size[-2:], self.resizing)
        features = _reshape_by_position(self.layer, layer_input, row_count)
        if self.positions == "averaged":
            return features.mean(1, dtype=torch.promote_types(features.dtype, torch.float32))
        return features.flatten(0, 1)


def _resize_images(images: Tensor, size: Sequence[int], resizing: int) -> Tensor:
    return nn.functional.interpolate(images, tuple(size), **RESIZINGS[resizing])


def build_model_output(
    link: str, shape: tuple[int, ...], output_structure: Any, logits: Tensor
) -> Any:
    """Return the model's return value for a head that gives these (rows, outputs) `logits`."""
    output = LINKS[link](logits).reshape(len(logits), *shape)
    return tree_map_only(Tensor, lambda _: output, output_structure)


def find_head(model: nn.Module, inputs: Inputs, name: str | None = None) -> Head:
    """Return the layer `name`, or else the one that gives the output. Raise HeadError if none."""
    layers = {key: module for key, module in model.named_modules() if _could_be_head(module)}
    if name is not None:
        unwrapped = unwrap_name(name)
        if name not in layers and unwrapped not in layers:
            last = ", ".join(map(repr, list(layers)[-3:])) or "none"
            raise AmbiguousHeadError(
                f"head={name!r} is not one of the model's linear layers or 1x1 convolutions, "
                f"of which the last are {last}"
            )
        name = name if name in layers else unwrapped
        return _try_layer(model, inputs, name, layers[name])[0]
    if not layers:
        raise HeadError(
            _explain_unrefittable(model)
            or "the model has no linear layer or 1x1 convolution to refit"
        )
    try:
        head, outputs = _try_layer(model, inputs, *next(reversed(layers.items())))
        if len(outputs) == 1:
            return head
    except HeadError:
        pass  # the last layer registered need not be the last to run
    return _search_layers(model, inputs, layers)


def _explain_unrefittable(model: nn.Module) -> str | None:
    """Return why the last layer with weights cannot take new ones, or None if it can."""
    last = next((m for m in reversed(list(model.modules())) if get_weights(m)), model)
    if any(type(weight) is not Tensor or weight.is_quantized for weight in get_weights(last)):
        return "the last layer is quantised, so it cannot take new weights"
    if isinstance(model, torch.fx.GraphModule) and type(last) is nn.Module:
        return "the model is an exported program, which has operations in place of layers"
    return None


def _search_layers(model: nn.Module, inputs: Inputs, layers: dict[str, HeadLayer]) -> Head:
    call_order: list[str] = []
    handles = [
        layer.register_forward_hook(lambda *_, name=name: call_order.append(name))
        for name, layer in layers.items()
    ]
    try:
        baseline = get_float_outputs(call_candidate(model, clone_inputs(inputs)))
    finally:
        for handle in handles:
            handle.remove()
    heads: list[Head] = []
    errors = []
    for name in list(dict.fromkeys(reversed(call_order)))[:MAX_HEAD_ATTEMPTS]:
        try:
            head, outputs = _try_layer(model, inputs, name, layers[name])
        except HeadError as error:
            errors.append(error)
            continue
        # A layer that also moves a later head's output returns features, not predictions.
        if all(
            is_close(outputs[later.output_path], baseline[later.output_path]) for later in heads
        ):
            heads.append(head)
        if len(heads) == len(baseline):
            break
    if len(heads) > 1:
        names = " and ".join(repr(head.name) for head in reversed(heads))
        raise AmbiguousHeadError(f"the model has several heads, {names}; pass head= to choose one")
    if not heads:
        uncalled = "the model uses the weights of its linear layers without calling the layers"
        raise HeadError(_explain_unrefittable(model) or (str(errors[0]) if errors else uncalled))
    return heads[0]


def _try_layer(
    model: nn.Module, inputs: Inputs, name: str, layer: HeadLayer
) -> tuple[Head, dict[str, Tensor]]:
    row_count = len(next(iter(inputs.values())))
    calls: list[tuple[Tensor, Tensor, Tensor]] = []

    def substitute(_: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        noise = _create_noise(output.shape, output.dtype, output.device)
        calls.append((_get_first_argument(args, kwargs).clone(), output, noise))
        return noise.clone()

    input_copies = clone_inputs(inputs)
    with layer.register_forward_hook(substitute, with_kwargs=True):
        returned = call_candidate(model, input_copies)
    outputs = get_float_outputs(returned)
    if len(calls) != 1:
        frequency = f"called {len(calls)} times" if calls else "never called"
        raise HeadError(f"layer {name!r} is {frequency} in a forward pass, and a head runs once")
    features, logits, noise = (_reshape_by_position(layer, x, row_count) for x in calls[0])
    _, _, layer_noise = calls[0]
    for key, output in outputs.items():
        for transform in _find_output_transforms(noise, layer_noise, output):
            writes_input = any(x._version for x in input_copies.values())
            is_only_tensor = sum(isinstance(leaf, Tensor) for leaf in tree_leaves(returned)) == 1
            head = Head(
                name,
                layer,
                output_path=key,
                writes_input=writes_input,
                dtype=logits.dtype,
                output_shape=tuple(output.shape[1:]),
                output_structure=returned if is_only_tensor else None,
                **transform,
            )
            linear = nn.functional.linear(features.to(head.weight), head.weight, head.bias)
            if is_close(linear, logits):
                return head, outputs
            if logits.isfinite().all():
                raise HeadError(
                    f"layer {name!r} is not linear; it may be a cosine head, or hold an adapter"
                )
            raise create_non_finite_error(inputs)
    raise HeadError(
        f"something changes the output of layer {name!r} before it is returned, such as a "
        "nonlinearity, a temperature, an adapter, another head or a choice of token"
    )


def create_non_finite_error(inputs: Inputs) -> CandidateError:
    cause = "" if all(x.isfinite().all() for x in inputs.values()) else ", as x does"
    return CandidateError(f"the model gives NaN or infinite values{cause}")


def _find_output_transforms(
    noise: Tensor, layer_noise: Tensor, output: Tensor
) -> Iterator[dict[str, Any]]:
    """Yield the `Head` fields of each transform that turns `noise` into `output`.

    `noise` is (rows, positions, outputs). `layer_noise` is the same in the layer's own shape.
    """
    row_count, positions, output_count = noise.shape
    views: list[tuple[dict[str, Any], Tensor, Tensor]] = []
    channels_first = {"positions": "tokens", "channels_first": True}
    if output.numel() == row_count * output_count:
        pooling = "one" if positions == 1 else "averaged"
        views.append(({"positions": pooling}, noise.mean(1), output))
    elif output.numel() == noise.numel():
        if output.ndim > 2 and output.shape[1] == output_count:
            views.append((channels_first, noise, output.movedim(1, -1)))
        views.append(({"positions": "tokens"}, noise, output))
    elif layer_noise.ndim == output.ndim == 4 and layer_noise.shape[:2] == output.shape[:2]:
        for index in range(len(RESIZINGS)):
            resized = _resize_images(layer_noise, output.shape[2:], index).movedim(1, -1)
            views.append((channels_first | {"resizing": index}, resized, output.movedim(1, -1)))
    for transform, logits, actual in views:
        # A softmax of one logit is constant.
        for link in ["identity", *ELEMENTWISE_LINKS, *(SOFTMAX_LINKS if output_count > 1 else ())]:
            if is_close(LINKS[link](logits), actual.reshape(logits.shape), relative=False):
                yield transform | {"link": link}


def _get_first_argument(args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Tensor:
    return args[0] if args else next(iter(kwargs.values()))


def is_close(a: Tensor, b: Tensor, relative: bool = True) -> bool:
    """Compare up to rounding: of the largest value of `b` if `relative`, or else of each value."""
    # GPUs may round float32 products to ten bits.
    tolerance = 1e-2 if a.is_cuda else 2e-4
    if min(a.element_size(), b.element_size()) < 4:
        tolerance = 5e-2
    if a.shape != b.shape:
        return False
    if relative:
        return float(a.dist(b, math.inf)) <= tolerance * float(b.abs().max()) < math.inf
    return float(((a - b) / (b.abs() + 1)).abs().max()) <= tolerance


@functools.lru_cache(maxsize=8)
def _create_noise(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return rows of small, large positive and large negative values, which expose any clamp."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    noise[1::3] = 3 * noise[1::3] + 40
    noise[2::3] = 3 * noise[2::3] - 40
    return noise.to(device, dtype)


def _could_be_head(module: nn.Module) -> bool:
    if not (isinstance(module, HeadLayer) and type(module.weight) in (Tensor, nn.Parameter)):
        return False  # a quantised weight cannot take new values
    return math.prod(module.weight.shape[2:]) == 1


def _reshape_by_position(layer: HeadLayer, tensor: Tensor, row_count: int) -> Tensor:
    """Return a layer's input or output as (rows, positions, channels)."""
    if not isinstance(layer, nn.Linear):
        tensor = tensor.movedim(1, -1)
    if tensor.ndim < 2 or (
        len(tensor) % row_count if tensor.ndim == 2 else len(tensor) != row_count
    ):
        raise HeadError(
            f"the last layer has a tensor of shape {tuple(tensor.shape)}, whose first axis is not "
            f"the batch of {row_count} rows"
        )
    return tensor.reshape(row_count, -1, tensor.shape[-1])


def get_float_outputs(output: Any, path: str = "") -> dict[str, Tensor]:
    """Return the tensors that could be predictions, by their path in a model's return value."""
    if isinstance(output, Tensor):
        return {path: output} if output.is_floating_point() and output.ndim else {}
    if hasattr(output, "__dataclass_fields__") and not isinstance(output, Mapping):
        output = vars(output)
    if isinstance(output, tuple | list):
        output = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    if not isinstance(output, Mapping):
        return {}
    items = [(LOGITS_KEY, output[LOGITS_KEY])] if LOGITS_KEY in output else output.items()
    return {
        k: v for key, item in items for k, v in get_float_outputs(item, f"{path}/{key}").items()
    }
