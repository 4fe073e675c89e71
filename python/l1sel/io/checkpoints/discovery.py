"""Lists the candidates in files and directories, and pairs weights with their mask files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from l1sel.io.checkpoints.reading import Tensors, mentions_mask, read_file
from l1sel.models.adapters.huggingface.config_files import CONFIG_FILE
from l1sel.models.adapters.huggingface.hub_download import download_weights, is_model_name
from l1sel.models.adapters.huggingface.weights import (
    INDEX_SUFFIXES,
    WEIGHT_FILES,
    exclude_auxiliary_files,
    list_shards,
)
from l1sel.utils.arrays import is_binary

PathArgument = str | os.PathLike[str]
Paths = PathArgument | Iterable[PathArgument]

SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".safetensors", ".bin", ".pth.tar", ".pt2")
# Words that say what a file holds, and not which candidate it belongs to.
_ROLES = frozenset(["mask", "masks", "model", "weights", "checkpoint", "ckpt", "state", "dict"])


@dataclass
class Entry:
    """The files of one candidate."""

    weights: Path  # or the index of its shards
    shards: list[Path] = field(default_factory=list)
    config: Path | None = None
    masks: list[Path] = field(default_factory=list)
    hub_name: str | None = None  # if the files were downloaded

    @property
    def files(self) -> list[Path]:
        return [self.weights, *self.shards, *filter(None, [self.config]), *self.masks]


def find_entries(paths: Paths, with_configs: bool, trust: bool = False) -> dict[str, Entry]:
    """Return each candidate's files by name. `with_configs` includes its directory's config.

    With `trust`, no pickle is downloaded: a mistyped path must not run a stranger's code.
    """
    arguments = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    entries = _find_local_entries([a for a in arguments if not _is_hub_name(a)], with_configs)
    for argument in arguments:
        if (weights := download_named_model(argument, allows_pickles=not trust)) is not None:
            (entry,) = _find_local_entries([weights], with_configs).values()
            entry.hub_name = Path(argument).as_posix()
            if entries.setdefault(entry.hub_name, entry) != entry:
                raise ValueError(f"{argument} names both a model on Hugging Face and a local one")
    return entries


def download_named_model(argument: PathArgument, allows_pickles: bool) -> Path | None:
    """Return the cached weights of the Hugging Face model `argument`, or None if it is a path."""
    if not _is_hub_name(argument):
        return None
    return download_weights(Path(argument).as_posix(), allows_pickles)


def _is_hub_name(argument: PathArgument) -> bool:
    text = os.fspath(argument).replace(os.sep, "/")
    return is_model_name(text) and not text.lower().endswith((*SUFFIXES, *INDEX_SUFFIXES))


def _find_local_entries(paths: Iterable[PathArgument], with_configs: bool) -> dict[str, Entry]:
    files, nested = _list_files(paths)
    shards = {path: list_shards(path) for path in files}
    all_shards = {shard for listed in shards.values() for shard in listed}
    has_config = cache(lambda directory: with_configs and (directory / CONFIG_FILE).exists())
    entries, masks = [], {}
    for path in files:
        if path in all_shards:
            continue
        if (readable := _check_mask_file(path)) is not None:
            masks[path] = readable
        else:
            config = path.parent / CONFIG_FILE if has_config(path.parent) else None
            entries.append(Entry(path, shards[path], config))
    return _name_entries(_attach_masks(entries, masks), nested)


def read_masks(path: Path) -> Tensors:
    try:
        content = read_file(path)
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error
    if not (masks := {key_path: t for key_path, t in content.tensors.items() if t.ndim}):
        raise ValueError(f"{path.name}: the file holds no masks")
    return masks


def _list_files(paths: Iterable[PathArgument]) -> tuple[list[Path], bool]:
    """Return the checkpoint files, and whether any was found in a subdirectory."""
    files: list[Path] = []
    nested = False
    for argument in paths:
        path = Path(os.path.abspath(Path(argument).expanduser()))
        if path.is_dir():
            if not (children := list(_walk_checkpoints(path, set()))):
                raise ValueError(f"{argument} holds no checkpoints ({', '.join(SUFFIXES)})")
            files, nested = files + children, nested or children[0].parent != path
        elif path.exists():
            files.append(path)
        else:
            is_bare_name = Path(argument).name == os.fspath(argument) and not path.suffix
            hint = " (a name on Hugging Face has the form owner/name)" if is_bare_name else ""
            raise FileNotFoundError(f"no such file or directory: {argument}{hint}")
    return list(dict.fromkeys(files)), nested


def _walk_checkpoints(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the checkpoints in `directory` or, if it has none, those in its subdirectories."""
    visited.add(directory.resolve())
    children = sorted((p for p in directory.iterdir() if p.name[0] != "."), key=lambda p: p.name)
    suffixes = SUFFIXES + INDEX_SUFFIXES
    files = [p for p in children if p.name.lower().endswith(suffixes) and not p.is_dir()]
    # Beside weights, an exported program is usually a copy of one of them.
    files = [path for path in files if path.suffix.lower() != ".pt2"] or files
    files = exclude_auxiliary_files(directory, files)
    yield from files
    for path in [] if files else children:
        if path.is_dir() and path.resolve() not in visited:
            yield from _walk_checkpoints(path, visited)


def _get_stem(path: Path) -> str:
    suffixes = (".pth.tar", *INDEX_SUFFIXES)
    suffix = next(filter(path.name.lower().endswith, suffixes), path.suffix)
    return path.name[: len(path.name) - len(suffix)]


def _check_mask_file(path: Path) -> bool | None:
    """Return True for a mask file, False for an unreadable file named like one, or else None.

    The name only suggests masks: `mask_50.pt` may well be a whole checkpoint.
    """
    if not (mentions_mask(path.name) or path.parent.name.lower() in ("mask", "masks")):
        return None
    try:
        content = read_file(path)
    except ValueError:
        return False  # loading its weights must fail, instead of leaving them unmasked
    if not (tensors := [tensor for tensor in content.tensors.values() if tensor.ndim]):
        return False
    return all(map(is_binary, tensors)) or None


def _attach_masks(entries: list[Entry], masks: dict[Path, bool]) -> list[tuple[Path, Entry]]:
    """Return each candidate with the path that names it. `masks` maps a path to its readability."""
    by_directory: dict[Path, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_directory[entry.weights.parent].append(entry)
    mask_candidates, replaced = [], set()
    for mask, readable in masks.items():
        siblings = by_directory.get(mask.parent, [])
        nearest = siblings or by_directory.get(mask.parent.parent) or entries
        if owners := _find_masked_entries(mask, siblings, nearest):
            for entry in owners:
                entry.masks.append(mask)
        elif not readable:
            mask_candidates.append((mask, Entry(mask)))
        elif len(bases := siblings or entries) == 1:  # each of several masks is a candidate
            mask_candidates.append((mask, replace(bases[0], masks=[mask])))
            replaced.add(bases[0].weights)
        else:
            raise ValueError(
                f"{mask} holds only masks, and its name matches no single weights file; name the "
                "masks of NAME.pt NAME_mask.pt"
            )
    kept = [(e.weights, e) for e in entries if e.masks or e.weights not in replaced]
    return kept + mask_candidates


def _split_stem(path: Path, ignored: Iterable[str]) -> list[str]:
    return [w for w in re.findall(r"[^\W\d_]+|\d+", _get_stem(path).lower()) if w not in ignored]


def _find_masked_entries(mask: Path, siblings: list[Entry], nearest: list[Entry]) -> list[Entry]:
    """Return those of `nearest` named like `mask` or, for a bare `mask.pt`, all `siblings`."""
    if not _split_stem(mask, ("mask", "masks")):
        return siblings
    for ignored in (("mask", "masks"), _ROLES):
        words = _split_stem(mask, ignored)
        matches = [e for e in nearest if _split_stem(e.weights, ignored) == words]
        if len(matches) == 1:
            return matches
    return []


def _name_entries(named: list[tuple[Path, Entry]], nested: bool) -> dict[str, Entry]:
    """Name each by its stem, or its Hugging Face directory. On a collision, use paths."""

    def get_stem_path(path: Path, by_directory: bool) -> Path:
        if by_directory and path.name in WEIGHT_FILES:
            return path.parent
        return path.with_name(_get_stem(path))

    stems = [get_stem_path(path, bool(entry.config or entry.shards)) for path, entry in named]
    names = [stem.name for stem in stems]
    if nested or len(set(names)) < len(names):
        stems = [get_stem_path(path, True) for path, _ in named]
        root = os.path.commonpath([stem.parent for stem in stems])
        names = [stem.relative_to(root).as_posix() for stem in stems]
    path_by_name: dict[str, Path] = {}
    for name, (path, _) in zip(names, named, strict=True):
        if (other := path_by_name.setdefault(name, path)) != path:
            raise ValueError(f"{other} and {path} have one stem, {name!r}; rename one")
    return {name: entry for name, (_, entry) in zip(names, named, strict=True)}
