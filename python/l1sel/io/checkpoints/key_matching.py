"""Matches the keys of a file to the tensors of a model, by their names alone.

Nesting and wrappers both put a prefix before the model's own names, so one search covers both.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from l1sel.io.checkpoints.reading import KeyPath, mentions_mask

_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# A prefix made of these words is the model itself, and not its average, teacher or best epoch.
_MODEL_WORDS = frozenset(["", "state", "dict", "model", "net", "network", "weights", "params"])
# Counters, and the state of what trains or scores a model. No forward pass reads them.
_TRAINING_STATE = re.compile(
    r"(^|\.)(total_ops|total_params|num_batches_tracked|position_ids)$|"
    r"(^|[._])(criterion|loss|losses|metrics?|acc|accuracy|optimizer|scheduler)([._]|$)"
)
_COUNTER = re.compile(r"(^|[._])(steps?|epochs?|iter|iterations?|count|counter|updates|flops)_*$")
_UNMASKED = re.compile(r"parametrizations\.(\w+)\.original$|(\w+)_orig$")
_MASK = re.compile(r"parametrizations\.(\w+)\.\d+\.[\w.]+$|(\w+)_masks?$|masks?_(\w+)$")


@dataclass
class LoadPlan:
    """Where a file holds each of the model's tensors and masks, by the model's names."""

    sources: dict[str, KeyPath]
    masks: list[tuple[str, KeyPath]] = field(default_factory=list)
    unmasked: list[str] = field(default_factory=list)  # saved without their masks applied
    skipped: list[KeyPath] = field(default_factory=list)  # training state among the weights
    counters: list[KeyPath] = field(default_factory=list)  # skipped only if they are scalars
    is_model_key: bool = True  # whether the prefix is the requested key or a usual name


class KeyMatcher:
    """Matches a file's keys to a model's. Each of `groups` holds the names of one tied tensor."""

    def __init__(
        self,
        groups: Sequence[list[str]],
        weights: list[str],
        unsaved_buffers: set[str],
        obsolete: set[str],
    ) -> None:
        """A file may also hold `unsaved_buffers`, and `obsolete` weights, which get a note."""
        self.groups, self.weights, self.obsolete = groups, weights, obsolete
        self.tied = [group for group in groups if len(group) > 1]
        unwrapped = {name: _join_unwrapped([name]) for group in groups for name in group}
        # The model may have a wrapper that the file lacks.
        levels = zip(*(name.split(".")[:-1] for name in unwrapped.values()), strict=False)
        outer = itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)
        prefix_length = sum(len(parts[0]) + 1 for parts in outer)
        self.names = {short[prefix_length:]: name for name, short in unwrapped.items()}
        self.unsaved_buffers = {_join_unwrapped([name])[prefix_length:] for name in unsaved_buffers}

    def plan_load(
        self, paths: Sequence[KeyPath], key: str | None, counters: Collection[KeyPath] = ()
    ) -> LoadPlan:
        """Match `paths` under `key`. Those in `counters` are skipped if the model lacks them."""
        dotted_names = {path: _join_unwrapped(path) for path in paths}
        by_prefix = self._group_by_prefix(dotted_names)
        prefix = self._choose_prefix(by_prefix, key)
        plan = LoadPlan(by_prefix[prefix], is_model_key=key is not None or is_model_prefix(prefix))
        if missing := self._find_missing(plan.sources):
            raise ValueError(f"the file lacks {format_names(missing)}, which the model has")
        plan.unmasked = [
            name
            for name, path in plan.sources.items()
            if _UNMASKED.search(dotted_names[path]) and not _UNMASKED.search(name)
        ]
        complete = [other for other in by_prefix if not self._find_missing(by_prefix[other])]
        models = [other for other in complete if other == prefix or not mentions_mask(other)]
        used, parents = set(plan.sources.values()), {p[:-1] for p in plan.sources.values()}
        masks, unexpected = [], []
        for path, dotted_name in dotted_names.items():
            owner = max(filter(dotted_name.startswith, models), key=len, default=None)
            is_unsaved = dotted_name[len(prefix) :] in self.unsaved_buffers
            if path in used or owner not in (prefix, None) or is_unsaved:
                continue
            if mentions_mask(dotted_name) or "parametrizations." in dotted_name:
                masks.append(path)
            elif path[:-1] in parents and (owner is not None or key is None):
                relative = dotted_name[len(owner or "") :]
                if _TRAINING_STATE.search(relative) or relative in self.obsolete:
                    plan.skipped.append(path)
                elif path in counters or _COUNTER.search(dotted_name):
                    plan.skipped.append(path)
                    plan.counters.append(path)
                else:
                    unexpected.append(path[-1])
        if unexpected:
            raise create_unexpected_keys_error(unexpected)
        plan.masks = self.match_masks(masks)
        return plan

    def match_masks(self, paths: Sequence[KeyPath]) -> list[tuple[str, KeyPath]]:
        """Pair each mask in `paths` with the model's name for the tensor that it covers."""
        if len(paths) == len(self.weights) and all(p and p[-1][:1] == "[" for p in paths):
            return list(zip(self.weights, paths, strict=True))  # a list, in the model's order
        return [(self._find_masked_tensor(path), path) for path in paths]

    def _find_masked_tensor(self, path: KeyPath) -> str:
        dotted_name = re.sub(r"\.masks?$", "", _MASK.sub(r"\1\2\3", _join_unwrapped(path)))
        for variant in (dotted_name, f"{dotted_name}.weight"):
            for _, rest in _list_prefix_splits(variant):
                if rest in self.names:
                    return self.names[rest]
        raise ValueError(f"{'.'.join(path)!r} is not the mask of any tensor of the model")

    def _group_by_prefix(self, dotted_names: dict[KeyPath, str]) -> dict[str, dict[str, KeyPath]]:
        by_prefix: dict[str, dict[str, KeyPath]] = defaultdict(dict)
        for path, dotted_name in dotted_names.items():
            for variant in dict.fromkeys([dotted_name, _UNMASKED.sub(r"\1\2", dotted_name)]):
                for prefix, rest in _list_prefix_splits(variant):
                    if rest in self.names:
                        by_prefix[prefix].setdefault(self.names[rest], path)
        if not by_prefix:
            actual = format_names(dotted_names.values())
            expected = format_names(self.names.values())
            raise ValueError(f"no key matches the model: expected {expected}, got {actual}")
        return by_prefix

    def _choose_prefix(self, by_prefix: dict[str, dict[str, KeyPath]], key: str | None) -> str:
        prefixes = list(by_prefix)
        if key is not None:
            prefixes = [p for p in prefixes if f".{_join_unwrapped([key])}." in f".{p}"]
            if not prefixes:
                raise ValueError(f"the file has no weights under the key {key!r}")
        complete = [prefix for prefix in prefixes if not self._find_missing(by_prefix[prefix])]
        complete = [prefix for prefix in complete if not mentions_mask(prefix)] or complete
        if not complete:
            return max(prefixes, key=lambda prefix: len(by_prefix[prefix]))
        preferred = [prefix for prefix in complete if is_model_prefix(prefix)]
        if len(preferred or complete) > 1:
            raise create_several_models_error(prefix[:-1] for prefix in complete)
        return (preferred or complete)[0]

    def _find_missing(self, sources: dict[str, KeyPath]) -> list[str]:
        absent = [group[0] for group in self.groups if not any(name in sources for name in group)]
        return [name for name in absent if not name.endswith("num_batches_tracked")]


def is_model_prefix(prefix: str) -> bool:
    return _MODEL_WORDS.issuperset(re.split("[._]", prefix))


def create_unexpected_keys_error(names: Iterable[str]) -> ValueError:
    return ValueError(f"the file has {format_names(names)}, which the model lacks")


def create_several_models_error(keys: Iterable[str]) -> ValueError:
    names = format_names(keys)
    return ValueError(f"the file holds several models, {names}; choose one with key= or --key")


def format_names(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def _join_unwrapped(path: Iterable[str]) -> str:
    return ".".join(part for part in ".".join(path).split(".") if part not in _WRAPPERS)


def _list_prefix_splits(dotted_name: str) -> list[tuple[str, str]]:
    """Return each split of a dotted name into a prefix and the rest, shortest prefix first."""
    ends = [0, *(dot.end() for dot in re.finditer(r"\.", dotted_name))]
    return [(dotted_name[:end], dotted_name[end:]) for end in ends]
