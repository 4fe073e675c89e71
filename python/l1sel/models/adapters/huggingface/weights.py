"""The files and tensor names under which `save_pretrained` stores weights."""

import copy
import re
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrizations, parametrize

from l1sel.models.adapters.huggingface.config_files import (
    CONFIG_FILE,
    find_model_class,
    is_config_file,
)
from l1sel.models.adapters.huggingface.config_search import build_skeleton
from l1sel.models.adapters.huggingface.loading import silence_loading
from l1sel.models.adapters.huggingface.modeling import is_pretrained, is_transformers_class
from l1sel.models.adapters.huggingface.pooling import PIPELINE_FILE
from l1sel.utils.regular_files import read_json

INDEX_SUFFIXES = (".safetensors.index.json", ".bin.index.json")  # such a file lists shards
# In the order in which from_pretrained prefers them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# What a Trainer, or a model on the hub, keeps beside the weights.
_AUXILIARY_FILES = re.compile(
    r"(optimizer|scheduler|scaler|training_args|rng_state(_\d+)?|openvino_model\w*)\.(pt|pth|bin)"
)


def list_shards(index: Path) -> list[Path]:
    """Return the files that a shard index lists; none if `index` is another kind of file."""
    if not index.name.endswith(INDEX_SUFFIXES):
        return []
    try:
        names = sorted(set(read_json(index)["weight_map"].values()))
        return [index.with_name(name) for name in names]  # rejects a name with a separator
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise ValueError(f"{index} is not an index of shards: {error}") from error


def exclude_auxiliary_files(directory: Path, files: list[Path]) -> list[Path]:
    """Return `files` without a model directory's training state and second copies of weights."""
    weights = [directory / name for name in WEIGHT_FILES if directory / name in files]
    if not (weights and is_config_file(directory / CONFIG_FILE)):
        return files
    duplicates = {file for path in weights[1:] for file in (path, *list_shards(path))}
    return [f for f in files if f not in duplicates and not _AUXILIARY_FILES.fullmatch(f.name)]


def find_renamed_keys(model: Any) -> dict[str, str]:
    """Map the layer and tensor names that `save_pretrained` changes to those of `model`."""
    if not (is_pretrained(model) and find_spec("transformers.core_model_loading")):
        return {}  # before version 5, it renames nothing
    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict()
    by_id = {id(tensor): name for name, tensor in state.items()}
    saved = revert_weight_conversion(model, dict(state))
    names = {name: by_id[id(t)] for name, t in saved.items() if by_id.get(id(t), name) != name}
    return names | {old.rpartition(".")[0]: new.rpartition(".")[0] for old, new in names.items()}


def is_headless_checkpoint(config: Path, keys: Iterable[str]) -> bool:
    """Return whether `keys` are those of a base model in a sentence-transformers directory.

    Its `config` may still name the class that it was fine-tuned from, which has a head.
    """
    if not config.with_name(PIPELINE_FILE).is_file():
        return False
    prefix = f"{find_model_class(read_json(config)).base_model_prefix}."
    return not any(key.startswith(prefix) for key in keys)


def get_obsolete_keys(model: Any) -> set[str]:
    """Return the keys of BERT's pooler and next-sentence head, which files hold even if unused."""
    if not (is_pretrained(model) and is_transformers_class(model)):
        return set()
    layers = (f"{model.base_model_prefix}.pooler.dense", "cls.seq_relationship")
    return {f"{layer}.{name}" for layer in layers for name in ("weight", "bias")}


def create_optional_tensors(model: Any) -> dict[str, Tensor]:
    """Return zeros for a speech model's mask embedding, which only training reads."""
    parameters = model.named_parameters() if is_pretrained(model) else ()
    return {n: torch.zeros_like(p) for n, p in parameters if n.endswith("masked_spec_embed")}


def find_weight_norms(model: Any) -> list[tuple[str, str, int]]:
    """Return the layer name, tensor name and dimension of each weight norm that its class has."""
    is_rebuilt = is_pretrained(model) and is_transformers_class(model)
    if not is_rebuilt or (skeleton := build_skeleton(model, model.config)) is None:
        return []
    present = dict(model.named_modules())
    return [
        (name, key, chain[0].dim)
        for name, module in skeleton.named_modules()
        if parametrize.is_parametrized(module) and name in present
        for key, chain in module.parametrizations.items()
        if isinstance(chain[0], parametrizations._WeightNorm)
    ]


def convert_legacy_state(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """Return the state that `from_pretrained` makes of `tensors`; None on any mismatch.

    Obsolete tensors that `model` lacks are passed through.
    """
    try:
        with silence_loading():
            loaded, mismatches = type(model).from_pretrained(
                None,
                config=copy.deepcopy(model.config),
                state_dict=dict(tensors),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except (RuntimeError, ValueError, TypeError):
        return None
    unused = set(mismatches.pop("unexpected_keys"))
    if any(mismatches.values()) or not unused <= get_obsolete_keys(model) & tensors.keys():
        return None
    return loaded.state_dict() | {key: tensors[key] for key in sorted(unused)}
