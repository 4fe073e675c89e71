"""Reads the output of a model that is scored without refitting a head."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs, clone_inputs, get_attention_mask
from l1sel.data.targets import OutputSpec, Task
from l1sel.models.adapters.huggingface.pooling import STATES_KEY, Pooling, is_headless_output
from l1sel.models.costs import MacCounter
from l1sel.models.errors import CandidateError, call_candidate, wrap_candidate_errors
from l1sel.models.fingerprint import PROBE_GAINS
from l1sel.models.head import create_non_finite_error, get_float_outputs
from l1sel.utils.arrays import are_probabilities, are_slices_finite


@dataclass(frozen=True)
class OutputReader:
    """The path of the prediction in a model's return value, and its description."""

    output_path: str
    outputs: OutputSpec
    pooling: Pooling | None = None  # if set, the prediction is the pooled embedding

    def get_logits(self, returned: Any, inputs: Inputs, task: Task) -> Tensor:
        """Return the (observations, fitted outputs) logits in `returned`, in at least float32."""
        if self.pooling is not None:
            return compute_embeddings(self.pooling, returned, inputs)
        z = get_float_outputs(returned)[self.output_path]
        z = (z.movedim(1, -1) if self.outputs.channels_first else z).reshape(-1, task.outputs)
        tiny, z = torch.finfo(z.dtype).tiny, z.to(torch.promote_types(z.dtype, torch.float32))
        if task.classifies and self.outputs.probabilities:
            if not _is_in_unit_interval(z):
                raise CandidateError("the model's outputs are probabilities on only some rows")
            is_binary = task.outputs == 1 or self.outputs.independent
            z = z.clamp(min=tiny).log() - ((1 - z).clamp(min=tiny).log() if is_binary else 0)
        return nn.functional.pad(z, (1, 0)) if task.outputs < task.fitted_outputs else z


def compute_embeddings(pooling: Pooling, returned: Any, inputs: Inputs) -> Tensor:
    """Return (rows, width) embeddings, in at least float32, from a model's return value.

    Of a model that does not follow Hugging Face's conventions, the first output is taken: as it is
    if it holds one vector for each row, and otherwise as hidden states.
    """
    if not is_headless_output(returned):
        returned = next(iter(get_float_outputs(returned).values()), None)
        if returned is None or returned.ndim < 2:
            raise CandidateError("task='embedding' needs an output of shape (rows, ..., width)")
        returned = returned if returned.ndim == 2 else {STATES_KEY: returned}
    z = returned if isinstance(returned, Tensor) else pooling(returned, get_attention_mask(inputs))
    return z.to(torch.promote_types(z.dtype, torch.float32))


def create_embedding_reader(model: nn.Module, inputs: Inputs, pooling: Pooling) -> OutputReader:
    """Return the reader of the embeddings of `model`, after checking them on `inputs`."""
    returned = call_candidate(model, clone_inputs(inputs))
    with wrap_candidate_errors():  # its hidden states may not fit the layers of `pooling`
        embeddings = compute_embeddings(pooling, returned, inputs)
    if not embeddings.isfinite().all():
        raise create_non_finite_error(inputs)
    return OutputReader("", OutputSpec(embeddings.shape[1]), pooling)


def find_output_reader(
    model: nn.Module, inputs: Inputs, y: Tensor, preferred: str | None
) -> OutputReader:
    """Choose the output that fits the targets `y`, which have no columns if there is a teacher."""
    outputs = get_float_outputs(call_candidate(model, clone_inputs(inputs)))
    if not all(are_slices_finite(z[None])[0] for z in outputs.values()):
        raise create_non_finite_error(inputs)
    names = [name for name, z in outputs.items() if len(z) == len(y)]
    if preferred in names:
        names = [preferred]
    elif len(names) > 1 and y.numel():
        names = [name for name in names if _matches_targets(outputs[name], y)]
    elif names:
        names = names[:1]  # an encoder's states come before its pooled output
    if len(names) != 1:
        return OutputReader("", OutputSpec(0))
    z = outputs[names[0]]
    if z.ndim == 1 or (z.ndim > 2 and z.shape == y.shape and not y.is_floating_point()):
        z = z[..., None]
    per_token = z.shape[:-1] == y.shape or not all(x.is_floating_point() for x in inputs.values())
    # The classes come first if the targets' shape says so, and in any output that is an image.
    is_image = z.ndim > 3 and not per_token
    channels_first = is_image or (z.ndim > 2 and y.shape[1:] == z.shape[2:] != z.shape[1:-1])
    z = z.movedim(1, -1) if channels_first else z
    size = z.shape[-1]
    axes = z.ndim - 2 if z[0, ..., 0].numel() > 1 else 0
    is_softmax = are_probabilities(z)
    bounded = is_softmax or (_is_in_unit_interval(z) and _ends_in_sigmoid(model, inputs, names[0]))
    independent = size > 1 and bounded and not is_softmax
    return OutputReader(
        names[0], OutputSpec(size, axes, bounded, False, channels_first, independent)
    )


def _matches_targets(z: Tensor, y: Tensor) -> bool:
    return y.numel() in (z.numel(), z.numel() // z.shape[-1], z[:, 0].numel() if z.ndim > 1 else 0)


def _is_in_unit_interval(z: Tensor) -> bool:
    return not (z.min() < 0 or z.max() > 1)


class _LinkRecorder(MacCounter):
    """Records the result of each sigmoid or softmax, with the multiply-add count at that time."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[int, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.overloadpacket.__name__.strip("_") in ("sigmoid", "hardsigmoid", "softmax", "exp"):
            self.records.append((self.macs, result))
        return result


def _ends_in_sigmoid(model: nn.Module, inputs: Inputs, output: str) -> bool:
    """Check the operations too, since a heavily pruned network's logits stay near its bias."""
    for gain in PROBE_GAINS:
        scaled = {k: x * gain if x.is_floating_point() else x.clone() for k, x in inputs.items()}
        with _LinkRecorder() as log:
            z = get_float_outputs(call_candidate(model, scaled))[output]
        # The link must follow the last layer, or produce the output tensor itself.
        last = [t for macs, t in log.records if macs == log.macs or t.data_ptr() == z.data_ptr()]
        if not (_is_in_unit_interval(z) and any(t.numel() >= z.numel() for t in last)):
            return False
    return True
