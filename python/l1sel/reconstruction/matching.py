"""Matches the layers of a smaller network to those of the dense network."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from l1sel.reconstruction.layers import Layer, get_stored_tensor

MIN_SIMILARITY = 0.3  # for a match; unrelated units and layers have a correlation near 0


def match_layers(
    model: nn.Module, layers: dict[str, Layer], dense: nn.Module, dense_layers: dict[str, Layer]
) -> dict[str, str]:
    """Return the dense key for each key of `layers`, or nothing if no weight was renamed.

    Dropping a block renumbers those after it, so the weights decide among the dense layers whose
    names differ only in their numbers. A layer that was narrowed and refitted resembles none, and
    follows its BatchNorm, or else the other layers of its block.
    """
    if {layer.name for layer in dense_layers.values()} <= dict(model.named_parameters()).keys():
        return {}
    dense_keys, remaining = {}, list(dense_layers)
    for key, layer in layers.items():
        candidates = [other for other in remaining if _strip_indices(other) == _strip_indices(key)]
        scores = [
            _compute_similarity(layer.get_weight(model), dense_layers[other].get_weight(dense))
            + _compare_norms(model, layer, dense, dense_layers[other])
            for other in candidates
        ]
        if scores and max(scores) >= MIN_SIMILARITY:
            dense_keys[key] = candidates[scores.index(max(scores))]
            remaining = remaining[remaining.index(dense_keys[key]) + 1 :]
    return dense_keys | _match_by_block(layers.keys() - dense_keys.keys(), dense_keys)


def _match_by_block(keys: Iterable[str], dense_keys: dict[str, str]) -> dict[str, str]:
    """Renumber each of `keys` as the other keys of its innermost block are in `dense_keys`."""
    dense_blocks = {
        block: dense_block
        for key, dense_key in dense_keys.items()
        for block, dense_block in zip(_list_blocks(key), _list_blocks(dense_key), strict=True)
    }
    matches = {}
    for key in keys:
        for block in filter(dense_blocks.__contains__, _list_blocks(key)):
            matches[key] = dense_blocks[block] + key.removeprefix(block)
    return {key: match for key, match in matches.items() if match not in dense_keys.values()}


def _list_blocks(key: str) -> list[str]:
    """Return the prefixes of `key` that end in an index, the outermost first."""
    return [key[: match.end()] for match in re.finditer(r"\d+\.", key)]


def _compare_norms(model: nn.Module, layer: Layer, dense: nn.Module, dense_layer: Layer) -> float:
    """Return the fraction of the units whose BatchNorm has a distinct variance of the dense one."""
    if layer.norm is None or dense_layer.norm is None:
        return 0
    variances = get_stored_tensor(model, layer.norm["running_var"])
    dense_variances = get_stored_tensor(dense, dense_layer.norm["running_var"]).to(variances)
    return int(torch.isin(variances.unique(), dense_variances).sum()) / len(variances)


def _strip_indices(key: str) -> str:
    return re.sub(r"\d+(?=\.)", "", key)


def _compute_similarity(weight: Tensor, dense: Tensor) -> float:
    """Return about 1 if `weight` was pruned from `dense`, and about 0 if they are unrelated."""
    dense, nonzero = dense.to(weight), weight != 0
    if weight.shape == dense.shape:
        return float(torch.cosine_similarity(weight[nonzero].float(), dense[nonzero].float(), 0))
    return float(torch.isin(weight[nonzero][:1000], dense).float().mean().nan_to_num())
