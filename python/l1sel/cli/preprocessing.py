"""Loads the candidates' tokenizer or image transform, which must be equivalent for all."""

import bisect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from l1sel.cli.networks import ModelLoader, import_callable
from l1sel.data.rows import call_model
from l1sel.io.checkpoints.companions import find_source_directory
from l1sel.io.images import decode_image
from l1sel.models.adapters.huggingface.companions import find_preprocessing_files, read_timm_config
from l1sel.models.adapters.huggingface.configs import get_max_positions, get_source
from l1sel.models.adapters.huggingface.modeling import is_pretrained
from l1sel.models.adapters.huggingface.processors import (
    IMAGE_PROCESSOR_FILES,
    TOKENIZER_FILES,
    compute_pixel_values,
    load_processor,
)
from l1sel.models.cloning import weight_sharing_copy

_UNLIMITED_LENGTH = 2**20  # a tokenizer without a limit gives 1e30, which overflows its own code


class Preprocessing(NamedTuple):
    function: Any
    source: str | None  # the directory, or the name on the hub, that it was loaded from


def load_tokenizer(networks: ModelLoader, texts: list[list[str]]) -> tuple[Preprocessing, int]:
    """Return the tokenizer, and the largest token count that every network accepts."""
    argument = networks.sources.tokenizer
    sources = [argument] if argument else _find_sources(networks, TOKENIZER_FILES)
    if not sources:
        raise ValueError("no candidate's directory holds a tokenizer; pass --tokenizer DIR or NAME")
    if argument and Path(argument).is_dir() and not _has_any_file(Path(argument), TOKENIZER_FILES):
        raise ValueError(f"--tokenizer {argument} holds none of {', '.join(TOKENIZER_FILES)}")
    loaded = _load_processors(networks, "AutoTokenizer", sources, "--text")
    max_length = min(_UNLIMITED_LENGTH, *(each.function.model_max_length for each in loaded))
    tokenizer = loaded[0].function
    token_ids = tokenizer(*texts, truncation=True, max_length=max_length)["input_ids"]
    row = max(range(len(token_ids)), key=lambda index: len(token_ids[index]))
    max_length, longest_text = len(token_ids[row]), [column[row : row + 1] for column in texts]
    for model in networks.load_architectures():
        max_length = _find_max_length(model, tokenizer, longest_text, max_length)
    preprocessing = _require_agreement(
        loaded, lambda f: f(*texts, truncation=True, max_length=max_length)["input_ids"]
    )
    return preprocessing, max_length


def _find_max_length(model: nn.Module, tokenizer: Any, text: list[list[str]], length: int) -> int:
    """Return the most tokens of `text`, up to `length`, on which `model` runs.

    The config gives only an upper bound: RoBERTa, for example, reserves two of its positions.
    """
    length = min(length, get_max_positions(model) or length)
    model = weight_sharing_copy(model).cpu()  # on CUDA, an index out of range is fatal

    @torch.no_grad()
    def fails_at(size: int) -> bool:
        tokens = tokenizer(*text, truncation=True, max_length=size, return_tensors="pt")
        try:
            call_model(model, dict(tokens))
        except Exception:  # the user's code
            return True
        return False

    if not fails_at(length):
        return length
    # A model that fails at every length has another fault, which the run reports.
    return bisect.bisect_left(range(1, length), True, key=fails_at) or length


def load_transform(networks: ModelLoader, image: Path) -> Preprocessing:
    """Return the image transform. Several are compared on the file `image`."""
    if networks.sources.transform:
        return Preprocessing(import_callable("--transform", networks.sources.transform), None)
    if sources := _find_sources(networks, IMAGE_PROCESSOR_FILES):
        loaded = _load_processors(
            networks, "AutoImageProcessor", sources, "the model's image processor"
        )
        transforms = [
            Preprocessing(partial(compute_pixel_values, f), source) for f, source in loaded
        ]
    else:
        transforms = _create_timm_transforms(networks)
    if transforms:
        return _require_agreement(
            transforms, lambda transform: decode_image(image, transform).tolist()
        )
    raise ValueError(
        "the model does not say how to prepare an image; pass --transform pkg.module:function, "
        "from a PIL image to a tensor"
    )


def _create_timm_transforms(networks: ModelLoader) -> list[Preprocessing]:
    """Return one for each distinct `pretrained_cfg` in the directories, or else the factory's."""
    configs: dict[str, tuple[Any, str | None]] = {
        repr(config): (config, str(directory))
        for directory in networks.directories
        if (config := read_timm_config(directory))
    }
    if not configs and (config := getattr(networks.example, "pretrained_cfg", {})):
        configs[""] = config, None
    if not configs:
        return []
    try:
        data = import_module("timm.data")
    except ImportError as error:
        raise ValueError(
            "the model's pretrained_cfg needs timm: pip install timm, or pass --transform"
        ) from error
    return [
        Preprocessing(data.create_transform(**data.resolve_data_config(config)), source)
        for config, source in configs.values()
    ]


def _has_any_file(directory: Path, names: tuple[str, ...]) -> bool:
    return any((directory / name).is_file() for name in names)


def _find_sources(networks: ModelLoader, names: tuple[str, ...]) -> list[str]:
    """Return one directory for each distinct set of files, or else the source of the factory."""
    distinct: dict[tuple[bytes, ...], str] = {}
    for directory in networks.directories:
        if _has_any_file(directory, names):
            files = tuple(
                path.read_bytes() for path in find_preprocessing_files(directory).values()
            )
            distinct.setdefault(files, str(directory))
    if not distinct and networks.example is not None and is_pretrained(networks.example):
        name = get_source(networks.example)
        return (
            [name] if name and (_has_any_file(Path(name), names) or not Path(name).is_dir()) else []
        )
    return list(distinct.values())


def _get_revision(networks: ModelLoader, source: str) -> str | None:
    """Return the commit of the hub repository `source` that the factory loaded, if it did."""
    if Path(source).is_dir() or not networks.sources.model or (model := networks.example) is None:
        return None
    is_source = is_pretrained(model) and get_source(model) == source
    snapshot = find_source_directory(model) if is_source else None
    return snapshot.name if snapshot else None


def _load_processors(
    networks: ModelLoader, class_name: str, sources: list[str], purpose: str
) -> list[Preprocessing]:
    return [
        Preprocessing(
            load_processor(class_name, source, _get_revision(networks, source), purpose), source
        )
        for source in sources
    ]


def _require_agreement(
    loaded: list[Preprocessing], compute_output: Callable[[Any], Any]
) -> Preprocessing:
    """Return the first of `loaded`. Raise ValueError if another gives a different output."""
    first, *others = loaded
    expected = compute_output(first.function) if others else None
    for other in others:
        if compute_output(other.function) != expected:
            raise ValueError(
                f"{first.source} and {other.source} prepare these rows differently, and a race "
                "gives all candidates the same inputs; run select on each group separately"
            )
    return first
