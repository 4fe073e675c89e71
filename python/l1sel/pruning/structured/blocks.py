"""Removes whole blocks from a network."""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import partial

from torch import nn

from l1sel.data.rows import Inputs
from l1sel.graph.channel_groups import UnitGroup
from l1sel.graph.graph import Graph, Value
from l1sel.graph.trace import run_on_copies
from l1sel.models.adapters.huggingface.block_lists import AttributeUpdates, BlockConfigEditor
from l1sel.models.cloning import weight_sharing_copy


class BlockRemover:
    """Removes blocks from copies of `dense`, which runs on `probe`."""

    def __init__(self, dense: nn.Module, probe: Inputs) -> None:
        copy_dense = partial(weight_sharing_copy, dense)
        self._editor = BlockConfigEditor(dense, copy_dense, partial(run_on_copies, inputs=probe))
        self._updates: dict[tuple[str, ...], AttributeUpdates | None] = {}

    def can_remove(self, blocks: tuple[str, ...]) -> bool:
        """Return whether every config that describes `blocks` can describe their absence."""
        if blocks not in self._updates:
            self._updates[blocks] = self._editor.plan_updates(_group_by_container(blocks))
        return self._updates[blocks] is not None

    def remove(self, model: nn.Module, blocks: tuple[str, ...]) -> nn.Module:
        """Remove `blocks` in place from `model`, a weight-sharing copy of the dense network."""
        if not self.can_remove(blocks):
            raise ValueError(f"no config describes the network without the blocks {blocks}")
        containers = _group_by_container(blocks)
        for name, attributes in (self._updates[blocks] or {}).items():
            vars(model.get_submodule(name)).update(copy.deepcopy(attributes))
        self._editor.edit_configs(model, containers)
        # Resolved first, since a deletion renames the modules after it.
        for container, name in [(model.get_submodule(name), name) for name in containers]:
            # A ModuleList's members may be called with several inputs, and a config can describe
            # no placeholder. In any other Sequential, the user's code may rely on the indices.
            if isinstance(container, nn.ModuleList) or self._editor.find_owners(name):
                _delete_children(container, containers[name])
            else:
                for key in containers[name]:
                    container.add_module(key, nn.Identity().eval())
        return model


def find_repeated_blocks(
    model: nn.Module, graph: Graph, groups: Sequence[UnitGroup], excluded: Collection[str]
) -> list[str]:
    """Return the innermost repeated modules with several layers that share at most one group.

    Groups of heads may cross any number of blocks, as under a shared position bias.
    """
    blocks = []
    use_counts = Counter(id(m) for _, m in model.named_modules(remove_duplicate=False))
    for name, parent in model.named_modules():
        if type(parent) not in (nn.Sequential, nn.ModuleList):
            continue
        # Not `children()`, which skips the repeats of a shared module.
        child_types = [type(child) for child in parent._modules.values()]
        for key, child in parent._modules.items():
            prefix = f"{name}.{key}.".lstrip(".")
            # Removing one use of a shared block would save only a part of its predicted MACs.
            is_repeated = child_types.count(type(child)) > 1 and use_counts[id(child)] == 1
            if not is_repeated or any(other.startswith(prefix) for other in excluded):
                continue
            inside = {g: [weight.startswith(prefix) for weight, _ in g.axes] for g in groups}
            crossing = [g for g, flags in inside.items() if any(flags) and not all(flags)]
            layer_count = sum(weight.startswith(prefix) for weight in graph.weights)
            if layer_count > 1 and sum(not g.attention_steps for g in crossing) < 2:
                blocks.append(prefix[:-1])
    innermost = [a for a in blocks if not any(b.startswith(f"{a}.") for b in blocks)]
    return [block for block in innermost if _is_in_series(block, graph)]


def _is_in_series(block: str, graph: Graph) -> bool:
    """Return whether `block` reads a sibling's output, or a sibling reads that of `block`.

    Parallel siblings, such as experts, may be chosen by their indices, which a removal shifts.
    """
    container = block[: block.rfind(".") + 1]
    sources: dict[Value, set[bool]] = {}  # for each upstream sibling, whether it is `block`
    for step in graph.steps:
        names = [x.name for x in step.operands if x.name and x.name.startswith(container)]
        own = {name.startswith(f"{block}.") for name in names}
        upstream = set[bool]().union(*(sources.get(x, ()) for x in step.operands))
        if any((not is_block) in upstream for is_block in own):
            return True
        sources |= dict.fromkeys(step.results, own | upstream)
    return False


def _group_by_container(blocks: Sequence[str]) -> dict[str, list[str]]:
    containers = defaultdict(list)
    for block in blocks:
        container, _, key = block.rpartition(".")
        containers[container].append(key)
    return dict(containers)


def _delete_children(container: nn.Module, keys: Sequence[str]) -> None:
    kept = [child for key, child in container._modules.items() if key not in keys]
    container._modules.clear()
    container._modules.update({str(index): child for index, child in enumerate(kept)})
