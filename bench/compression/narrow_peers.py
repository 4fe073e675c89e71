"""Torch-Pruning and ModelOpt's FastNAS, with BatchNorm refreshed and no fine-tuning.

Each takes the dense network, labelled batches of (inputs, y), and the fraction of MACs to keep.
"""

import copy
import itertools

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs, call_model
from l1sel.graph.graph import collect_tensors
from l1sel.models.costs import count_macs

Batches = list[tuple[Inputs, Tensor]]
# The layers that write into a residual stream.
STREAM_WRITERS = ("conv2", "downsample.0", "out_lin", "lin2", "embeddings")


def compute_logits(model: nn.Module, inputs: Inputs) -> Tensor:
    return collect_tensors(call_model(model, inputs))[0]


@torch.no_grad()
def measure_accuracy(model: nn.Module, batches: Batches) -> float:
    correct = [compute_logits(model, inputs).argmax(1) == y for inputs, y in batches]
    return 100 * float(torch.cat(correct).double().mean())


def subsample_batches(batches: Batches, row_count: int) -> Batches:
    """Return evenly spaced batches that hold about `row_count` rows in total."""
    return batches[:: max(1, sum(len(y) for _, y in batches) // row_count)]


@torch.no_grad()
def recalibrate_batchnorm(model: nn.Module, batches: Batches) -> nn.Module:
    norms = [layer for layer in model.eval().modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in norms:
        layer.train().reset_running_stats()
        layer.momentum = None
    for inputs, _ in batches if norms else ():
        call_model(model, inputs)
    return model.eval()


@torch.enable_grad()
def run_torch_pruning(dense: nn.Module, batches: Batches, mac_fraction: float) -> nn.Module:
    """Return the best of magnitude and Taylor importance, each applied per layer and globally."""
    import run_torch_pruning as tp

    calibration = subsample_batches(batches, 128)
    example = {key: x[:2] for key, x in batches[0][0].items()}
    with_gradients = copy.deepcopy(dense)
    for inputs, y in calibration:
        nn.functional.cross_entropy(compute_logits(with_gradients, inputs), y).backward()
    importance_types = tp.importance.GroupMagnitudeImportance, tp.importance.GroupTaylorImportance

    def prune_at_ratio(importance_type: type, global_pruning: bool, ratio: float) -> nn.Module:
        model = copy.deepcopy(dense)
        for parameter, source in zip(model.parameters(), with_gradients.parameters(), strict=True):
            parameter.grad = source.grad.clone()
        layers = dict(model.named_modules())
        # Torch-Pruning is far more accurate when the residual streams are not pruned.
        ignored = [layer for name, layer in layers.items() if name.endswith(STREAM_WRITERS)]
        heads = {m: 12 for name, m in layers.items() if name.endswith(("q_lin", "k_lin", "v_lin"))}
        tp.pruner.BasePruner(
            model,
            example,
            importance_type(),
            global_pruning=global_pruning,
            isomorphic=global_pruning,
            pruning_ratio=ratio,
            max_pruning_ratio=0.95,
            ignored_layers=[*ignored, layers.get("fc") or layers["classifier"]],
            num_heads=heads,
            prune_num_heads=True,
            prune_head_dims=False,
            head_pruning_ratio=ratio,
            forward_fn=compute_logits,
        ).step()
        return model

    def prune_to_budget(importance_type: type, global_pruning: bool) -> nn.Module:
        low, high = max(0, 0.8 - mac_fraction), min(0.95, 1.25 - mac_fraction)
        limit = (mac_fraction + 0.01) * count_macs(dense, example)  # channel steps are coarse
        for _ in range(7):
            middle = (low + high) / 2
            macs = count_macs(prune_at_ratio(importance_type, global_pruning, middle), example)
            low, high = (low, middle) if macs <= limit else (middle, high)
        model = prune_at_ratio(importance_type, global_pruning, high)
        return recalibrate_batchnorm(model, calibration)

    models = itertools.starmap(prune_to_budget, itertools.product(importance_types, (False, True)))
    validation = subsample_batches(batches[1:], 256)
    best = max(models, key=lambda model: measure_accuracy(model, validation))
    return recalibrate_batchnorm(best, batches)


def run_fastnas(dense: nn.Module, batches: Batches, mac_fraction: float) -> nn.Module:
    """Run FastNAS with channel steps as fine as l1sel's, instead of its default of 32.

    In a transformer it can trace, and so narrow, only the feed-forward layers.
    """
    import modelopt.torch.prune as prune

    model = copy.deepcopy(dense)
    validation = subsample_batches(batches[1:], 256 if len(batches) > 30 else 96)
    if hasattr(model, "config"):
        model.config.return_dict = False  # ModelOpt's FLOP counter needs a tuple
    loader = [(inputs.get("input_ids", inputs.get(0)), y) for inputs, y in batches]
    search_space = prune.fastnas.FastNASConfig()
    search_space["nn.Conv2d"]["*"]["channel_divisor"] = 4
    search_space["nn.BatchNorm2d"]["*"]["feature_divisor"] = 4
    model, _ = prune.prune(
        model,
        [("fastnas", search_space)],
        {"flops": f"{100 * mac_fraction}%"},
        loader[len(loader) // 2][0][:1],
        {
            "data_loader": loader[:2],
            "score_func": lambda model: measure_accuracy(model, validation),
            "verbose": False,
        },
    )
    return recalibrate_batchnorm(model, batches)
