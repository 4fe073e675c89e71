"""Removes padding from sequences, and batches them by length."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from l1sel.data.rows import Inputs, choose_probe_size, clone_inputs
from l1sel.data.sample import Block, BlockPart
from l1sel.models.adapters.huggingface.masks import get_attention_mask, get_sequence_lengths
from l1sel.models.errors import CandidateError, call_candidate
from l1sel.models.head import get_float_outputs, is_close


def find_ignored_paddings(model: nn.Module, inputs: Inputs) -> list[Inputs]:
    """Return `inputs` at two padded widths if `model` gives equal outputs for both, or else []."""
    if (lengths := get_sequence_lengths(inputs)) is None:
        return []
    trimmed = {key: x[:, : int(lengths.max())] for key, x in inputs.items()}
    paddings = [trimmed, {key: nn.functional.pad(x, (0, 2)) for key, x in inputs.items()}]
    try:
        expected, actual = (
            get_float_outputs(call_candidate(model, clone_inputs(x))) for x in paddings
        )
    except CandidateError:  # the model may accept only one length
        return []
    return paddings if all(is_close(actual[key], z) for key, z in expected.items()) else []


def strip_padding(model: nn.Module, inputs: Inputs) -> Inputs:
    """Return a batch that is as wide as the median-length row of `inputs` without its padding.

    Longer rows are left out. Return `inputs` if `model` accepts only the padded width.
    """
    if (mask := get_attention_mask(inputs)) is None:
        return inputs
    columns = mask[mask.count_nonzero(1).median(0).indices] != 0
    if columns.all() or not columns.any():
        return inputs
    stripped = {key: x[:, columns] if x.shape[:2] == mask.shape else x for key, x in inputs.items()}
    fitting = (mask[:, ~columns] == 0).all(1).nonzero()[:, 0]
    index = fitting[torch.arange(choose_probe_size(stripped)) % len(fitting)]
    stripped = {key: x[index] for key, x in stripped.items()}
    try:
        call_candidate(model, clone_inputs(stripped))
    except CandidateError:
        return inputs
    return stripped


def batch_by_length(block: Block, token_count: int) -> Block | None:
    """Return `block` sorted into batches of about `token_count` tokens; None without a mask."""
    part_lengths = [get_sequence_lengths(part.inputs) for part in block.parts]
    lengths = [each for each in part_lengths if each is not None]
    if len(lengths) < len(part_lengths) or len({part.y.shape[1:] for part in block.parts}) > 1:
        return None
    sizes, order = torch.cat(lengths).sort(stable=True)
    tables = {
        key: pad_sequence([row for part in block.parts for row in part.inputs[key]], True)
        for key in block.parts[0].inputs
    }
    targets = torch.cat([part.targets for part in block.parts])
    y = torch.cat([part.y for part in block.parts])
    counts = (sizes.cumsum(0) // token_count).unique_consecutive(return_counts=True)[1].tolist()
    parts = []
    for rows, batch_lengths in zip(order.split(counts), sizes.split(counts), strict=True):
        inputs = {key: x[rows.to(x.device), : int(batch_lengths[-1])] for key, x in tables.items()}
        parts.append(BlockPart(inputs, targets[rows], y[rows]))
    take = (
        order.argsort()
        if block.observation_indices is None
        else order.argsort()[block.observation_indices]
    )
    return Block(block.task, block.rows[order], parts, take, block.prefix_ratio)
