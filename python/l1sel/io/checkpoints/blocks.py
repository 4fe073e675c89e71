"""Removes from the factory's model the blocks that were pruned from a saved model."""

import itertools
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from l1sel.io.checkpoints.layers import LayerRecord, record_layers


@dataclass
class DroppedBlocks:
    count: int = 0
    # The containers in which the record fits several choices of blocks that differ.
    ambiguous: list[str] = field(default_factory=list)


def drop_blocks(model: nn.Module, record: LayerRecord) -> DroppedBlocks:
    """Change `model` in place, so that it has the blocks in `record`."""
    dropped = DroppedBlocks()

    def visit(module: nn.Module, prefix: str) -> None:
        if isinstance(module, nn.ModuleList | nn.Sequential) and _is_numbered(module):
            count = next(n for n in itertools.count() if f"{prefix}{n}" not in record.layers)
            if len(module) > count > 0:
                saved = [_extract_block(record, f"{prefix}{index}") for index in range(count)]
                kept, is_ambiguous = _match_blocks(saved, [record_layers(b) for b in module])
                dropped.count += len(module) - count
                dropped.ambiguous += [prefix.removesuffix(".")] if is_ambiguous else []
                for index in sorted(set(range(len(module))).difference(kept), reverse=True):
                    del module[index]
        for name, child in list(module._modules.items()):
            class_name, _ = record.layers.get(prefix + name, (None, None))
            if class_name == "Identity" and not isinstance(child, nn.Identity):
                module.add_module(name, nn.Identity().eval())
                dropped.count += 1
            elif class_name is not None and child is not None:
                visit(child, f"{prefix}{name}.")

    visit(model, "")
    return dropped


def _is_numbered(container: nn.Module) -> bool:
    return list(container._modules) == [str(index) for index in range(len(container._modules))]


def _extract_block(record: LayerRecord, name: str) -> LayerRecord:
    """Return the part of `record` for the module `name`, under names relative to that module."""
    names = {
        path: path[len(name) + 1 :] for path in record.layers if f"{path}.".startswith(f"{name}.")
    }
    return LayerRecord(
        {relative: record.layers[path] for path, relative in names.items()},
        {relative: record.digests.get(path, {}) for path, relative in names.items()},
    )


def _count_differences(saved: LayerRecord, built: LayerRecord) -> tuple[int, int, int]:
    """Count differing classes, digests and numeric settings, in decreasing order of weight."""
    classes = digests = settings = 0
    for name, (class_name, saved_settings) in saved.layers.items():
        built_class_name, built_settings = built.layers.get(name, (None, {}))
        built_digests = built.digests.get(name, {})
        classes += class_name not in (built_class_name, "Identity")
        digests += len(saved.digests[name].items() - built_digests.items())
        settings += sum(built_settings.get(key) != value for key, value in saved_settings.items())
    return classes, digests, settings


def _match_blocks(saved: list[LayerRecord], built: list[LayerRecord]) -> tuple[list[int], bool]:
    """Return the increasing indices in `built` that fit `saved` best, and whether that is a guess.

    Numeric settings are restored afterwards, so blocks that differ only in those are equivalent.
    """
    differences = np.array([[_count_differences(a, b) for b in built] for a in saved])
    first = _align_blocks(differences)
    last = [len(built) - 1 - index for index in _align_blocks(differences[::-1, ::-1])[::-1]]
    pairs = zip(first, last, strict=True)
    return first, any(built[a].digests != built[b].digests for a, b in pairs)


def _align_blocks(differences: np.ndarray) -> list[int]:
    """Choose an increasing column for each row, at the least total cost. Ties take the earliest."""
    row_count, column_count, kind_count = differences.shape
    # best[n] is the cost and the columns of the first n rows, among the columns seen so far.
    best: list[tuple[list[int], list[int]]] = [([0] * kind_count, [])]
    for column in range(column_count):
        for row in reversed(range(min(len(best), row_count))):
            cost, columns = best[row]
            extended = (differences[row, column] + cost).tolist(), [*columns, column]
            best[row + 1 : row + 2] = [min([extended, *best[row + 1 : row + 2]])]
    return best[row_count][1]
