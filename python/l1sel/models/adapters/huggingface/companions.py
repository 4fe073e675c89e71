"""Finds the files that define a model's pre- and postprocessing, which are saved with it.

A model's directory may also hold data, logs and other checkpoints, so a file is taken only if a
library's naming convention or one of the model's own configs names it.
"""

import json
import re
from pathlib import Path
from typing import Any

from l1sel.models.adapters.huggingface.config_files import CONFIG_FILE
from l1sel.models.adapters.huggingface.pooling import PIPELINE_FILE
from l1sel.utils.extras import import_optional
from l1sel.utils.regular_files import read_json

# What transformers reads for any tokenizer or processor. Vocabularies depend on the class.
_COMMON_FILES = re.compile(
    r"(tokenizer|special_tokens_map|added_tokens|(tokenizer|\w*processor)_config)\.json|"
    r"chat_template\.(jinja|json)|additional_chat_templates|"
    # Those of WordPiece, BPE and SentencePiece, for a class that needs a missing package.
    r"(vocab|merges)\.(txt|json)|.+\.(model|spm)"
)
_PIPELINE_CONFIGS = re.compile(r"(sentence_[\w-]+_config|config_sentence_transformers)\.json")


def find_companion_files(
    model: Any, weights_directory: Path | None, source_directory: Path | None
) -> dict[str, Path]:
    """Return the files to save beside a PreTrainedModel, by their relative path."""
    directory = weights_directory
    if directory is None or not (directory / PIPELINE_FILE).is_file():
        directory = source_directory
    companions: dict[str, Path] = {}
    if directory is not None:
        companions |= _expand_paths(directory, _find_pipeline_paths(model, directory))
    if source_directory is not None:
        companions |= find_preprocessing_files(source_directory)
    return companions


def find_preprocessing_files(directory: Path) -> dict[str, Path]:
    """Return the files of the tokenizer and processors in `directory`, by their relative path."""
    declared = _get_vocabulary_names(directory)
    paths = [
        path
        for path in directory.iterdir()
        if path.name in declared or _COMMON_FILES.fullmatch(path.name)
    ]
    return _expand_paths(directory, paths)


def read_timm_config(directory: Path) -> dict[str, Any]:
    """Return the `pretrained_cfg` and `label_names` of a timm directory; empty for any other."""
    config = _read_optional_json(directory / CONFIG_FILE)
    # Older versions of timm wrote the settings at the top level, and the names as "labels".
    is_flat = {"architecture", "input_size"} <= config.keys()
    settings = config.get("pretrained_cfg", config if is_flat else None)
    if not isinstance(settings, dict):
        return {}
    names = config.get("label_names") or config.get("labels")
    return settings | ({"label_names": names} if names else {})


def _get_vocabulary_names(directory: Path) -> set[str]:
    """Return the file names that the class of the tokenizer in `directory` declares."""
    transformers = import_optional("transformers", "a Hugging Face directory")
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    config = _read_optional_json(directory / CONFIG_FILE)
    name = (
        _read_optional_json(directory / "tokenizer_config.json").get("tokenizer_class")
        or config.get("tokenizer_class")
        or TOKENIZER_MAPPING_NAMES.get(str(config.get("model_type")))
    )
    try:
        return set(getattr(transformers, str(name).removesuffix("Fast")).vocab_files_names.values())
    except (AttributeError, ImportError):  # a remote class, or one that needs a missing package
        return set()


def _find_pipeline_paths(model: Any, directory: Path) -> list[Path]:
    """Return the sentence-transformers files, unless `model` has put another head on the base."""
    architectures = _read_optional_json(directory / CONFIG_FILE).get("architectures") or ()
    is_same_network = model.base_model is model or type(model).__name__ in architectures
    if not (is_same_network and (directory / PIPELINE_FILE).is_file()):
        return []
    try:
        names = {module["path"] for module in json.loads((directory / PIPELINE_FILE).read_bytes())}
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{directory / PIPELINE_FILE} is not a list of modules: {error}"
        ) from error
    return [
        path
        for path in directory.iterdir()
        if path.name in (PIPELINE_FILE, *names) or _PIPELINE_CONFIGS.fullmatch(path.name)
    ]


def _expand_paths(directory: Path, paths: list[Path]) -> dict[str, Path]:
    files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    return {file.relative_to(directory).as_posix(): file for file in sorted(files)}


def _read_optional_json(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except ValueError:
        return {}
