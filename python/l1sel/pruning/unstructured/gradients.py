"""The gradients of many mini-batches, computed separately for each."""

import logging
import warnings

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from l1sel.data.labelled import LabelledRows, get_label_mask
from l1sel.data.losses import compute_task_losses
from l1sel.data.rows import Inputs, Rows
from l1sel.data.targets import Task, infer_task_from_heads
from l1sel.execution.runner import Runner
from l1sel.models.cloning import weight_sharing_copy
from l1sel.models.errors import CandidateError
from l1sel.models.inspection import RunContext
from l1sel.pruning.plan import Settings
from l1sel.pruning.unstructured.blocks import compute_batch_size
from l1sel.pruning.weights import PrunableWeights
from l1sel.utils.arrays import compute_loss_scale, require_finite
from l1sel.utils.progress import Progress

logger = logging.getLogger(__name__)

MIN_VMAP_BATCHES = 4  # below this many mini-batches at once, vmap costs more than it saves


class _Loss(nn.Module):
    """The weighted sum of losses, from the head's own output, whatever follows the head."""

    def __init__(self, runner: Runner, task: Task) -> None:
        super().__init__()
        self.model, self.runner, self.task = runner.model, runner, task

    def forward(self, inputs: Inputs, y: Tensor, loss_weights: Tensor) -> Tensor:
        assert self.runner.head is not None
        features, layer = self.runner.run_model(self.model, inputs), self.runner.head.layer
        if len(features) != loss_weights.numel():
            tokens = len(features) // len(y)
            raise ValueError(f"the model gives {tokens} outputs for a row with {y.shape[1]} labels")
        z = nn.functional.linear(features, layer.weight.flatten(1), layer.bias)
        if self.task.kind == "multilabel":
            losses = compute_task_losses(self.task, z.T, y.flatten(0, 1))
        elif not self.task.softmax:
            losses = (z - y.flatten(0, 1).to(z.dtype)).square().sum(1)
        else:
            z = nn.functional.pad(z, (self.task.fitted_outputs - self.task.outputs, 0))
            log_probabilities = z.log_softmax(1)
            if self.task.soft:
                losses = -(log_probabilities * y.flatten(0, 1).clamp(min=0).to(z.dtype)).sum(1)
            else:
                losses = -log_probabilities.gather(1, y.reshape(-1, 1).clamp(min=0))[:, 0]
        return (losses * loss_weights.flatten()).sum()


class GradientSampler:
    """Differentiates the task's loss on `rows` with respect to the prunable weights."""

    def __init__(
        self, weights: PrunableWeights, rows: Rows, settings: Settings, progress: Progress
    ) -> None:
        self.weights, self.seed, self.progress = weights, int(settings.seed), progress
        self.device = weights.dense.device
        model = weight_sharing_copy(weights.model).to(self.device, weights.dense.dtype)
        for module in model.requires_grad_(False).modules():
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass for eval mode
                module.train().dropout = 0.0
        context = RunContext(
            rows.get_probe(), settings.head, self.device, True, rows.get_labelled_probe()[1]
        )
        try:
            runner = Runner(model, context)
            if runner.head is None:
                raise ValueError(runner.layout.as_is)
        except ValueError as error:
            raise ValueError(f"cannot compute the model's gradients: {error}") from error
        task = infer_task_from_heads(rows, [runner.outputs], settings.task)
        self.source, self.loss = LabelledRows(rows, task, self.device), _Loss(runner, task)
        self.labelled = [get_label_mask(y) for y in self.source.targets]
        y = torch.cat([y[mask] for y, mask in zip(self.source.targets, self.labelled, strict=True)])
        self.scale = compute_loss_scale(
            y, task.classifies
        )  # the dampings assume a loss without a unit
        values = sum(x[0].numel() for x in rows.buckets[0].inputs.values())
        self.row_bytes = (
            max(runner.layout.activation_bytes_per_value, weights.dense.itemsize) * values
        )
        self.use_vmap = len(rows.buckets) == 1
        self.channels_last = any(len(shape) == 4 for shape in weights.shapes.values())

    def draw_row_indices(self, count: int, size: int) -> Tensor:
        """Return (count, size) row indices, from as many shuffled passes as that takes."""
        generator = torch.Generator().manual_seed(self.seed)
        rows = self.source.labelled.nonzero()[:, 0]
        passes = range(-(-count * size // len(rows)))
        order = torch.cat([torch.randperm(len(rows), generator=generator) for _ in passes])
        return rows[order[: count * size]].view(count, size)

    def compute_gradients(self, vector: Tensor, batches: Tensor) -> Tensor:
        """Return the gradient of each batch's mean loss at `vector`, as (batches, weights)."""
        result = vector.new_empty((len(batches), len(vector)))
        parameters = {
            f"model.{name}": part for name, part in self.weights.split_vector(vector).items()
        }
        step = compute_batch_size(self.row_bytes * batches.shape[1] + vector.nbytes, self.device)
        for rows, out in zip(batches.split(step), result.split(step), strict=True):
            can_vmap = self.use_vmap and step >= MIN_VMAP_BATCHES
            if not (can_vmap and self._try_vmap(parameters, rows, out)):
                self._compute_in_loop(parameters, rows, out)
            self.progress.add_rows(rows.numel())
        require_finite(result, "the gradient of the loss on these rows")
        return result

    def _try_vmap(self, parameters: dict[str, Tensor], batches: Tensor, out: Tensor) -> bool:
        """Write the gradients of all `batches` into `out`. Return False if vmap fails."""
        inputs, y, labelled = self._gather_rows(0, batches)
        loss_weights = labelled / (labelled.sum((1, 2), keepdim=True).to(out.dtype) * self.scale)
        # Each batch gets its own view of the weights. torch.func.grad would do the same, but takes
        # a second to import the compiler.
        leaves = {
            name: w.expand(len(out), *w.shape).requires_grad_() for name, w in parameters.items()
        }
        try:
            with warnings.catch_warnings(), torch.enable_grad():
                warnings.filterwarnings("ignore", "There is a performance drop")
                _differentiate(
                    vmap(self._compute_loss)(leaves, inputs, y, loss_weights).sum(), leaves, out
                )
        except (RuntimeError, CandidateError) as error:  # such as data-dependent control flow
            logger.debug("vmap failed, so batches are differentiated in a loop: %s", error)
            self.use_vmap = False
            return False
        return True

    def _compute_in_loop(self, parameters: dict[str, Tensor], batches: Tensor, out: Tensor) -> None:
        for batch, row in zip(batches, out, strict=True):
            if self.channels_last:
                converted = {name: _to_channels_last(w) for name, w in parameters.items()}
                try:
                    self._compute_batch(converted, batch, row)
                except (RuntimeError, CandidateError):  # the model may `view` an activation
                    self.channels_last = False
            if not self.channels_last:
                self._compute_batch(parameters, batch, row)

    def _compute_batch(self, parameters: dict[str, Tensor], batch: Tensor, out: Tensor) -> None:
        """Write one batch's gradient into `out` by plain autograd. Its rows may differ in shape."""
        groups = [self._gather_rows(*group) for group in self.source.locate_rows(batch)[0]]
        count = sum(labelled.sum() for *_, labelled in groups)
        leaves = {name: part.detach().requires_grad_() for name, part in parameters.items()}
        with torch.enable_grad():
            loss = (
                torch.stack([self._compute_loss(leaves, *group) for group in groups]).sum() / count
            )
            _differentiate(loss / self.scale, leaves, out)

    def _compute_loss(
        self, parameters: dict[str, Tensor], inputs: Inputs, y: Tensor, loss_weights: Tensor
    ) -> Tensor:
        return functional_call(self.loss, parameters, (inputs, y, loss_weights))

    def _gather_rows(self, bucket: int, index: Tensor) -> tuple[Inputs, Tensor, Tensor]:
        def gather(x: Tensor) -> Tensor:
            rows = x.index_select(0, index.flatten().to(x.device))
            return rows.unflatten(0, index.shape).to(self.device)

        inputs = {key: gather(x) for key, x in self.source.rows.buckets[bucket].inputs.items()}
        return inputs, gather(self.source.targets[bucket]), gather(self.labelled[bucket])


def _differentiate(loss: Tensor, leaves: dict[str, Tensor], out: Tensor) -> None:
    parts = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    torch.cat([part.flatten(out.ndim - 1) for part in parts], -1, out=out)


def _to_channels_last(weight: Tensor) -> Tensor:
    """Return `weight` in the layout in which convolutions run fastest."""
    return weight.to(memory_format=torch.channels_last) if weight.ndim == 4 else weight
