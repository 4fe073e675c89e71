"""Loads a saved directory with `from_pretrained`, and formats the code with which users do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from l1sel.models.adapters.huggingface.config_files import CONFIG_FILE, has_loader
from l1sel.models.adapters.huggingface.modeling import (
    get_architecture,
    is_pretrained,
    is_transformers_class,
)
from l1sel.models.adapters.huggingface.pooling import PIPELINE_FILE
from l1sel.utils.regular_files import read_json


def find_auto_classes(model: Any) -> dict[str, str]:
    """Map the names of the Auto classes that accept the config of `model` to their model classes'.

    If none of them builds the class of `model`, AutoModel is mapped to it.
    """
    from transformers.models.auto import modeling_auto

    own_name, classes = get_architecture(model).__name__, {}
    for auto_name in modeling_auto.__all__:
        mapping = getattr(getattr(modeling_auto, auto_name), "_model_mapping", {})
        if type(model.config) in mapping:
            found = mapping[type(model.config)]
            names = [each.__name__ for each in (found if isinstance(found, tuple) else [found])]
            classes[auto_name] = own_name if own_name in names else names[0]
    return classes if own_name in classes.values() else classes | {"AutoModel": own_name}


@contextmanager
def silence_loading() -> Iterator[None]:
    """Hide transformers' progress bar and warnings about a model that the user did not build."""
    from transformers.utils import logging

    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    try:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()


def load_pretrained(model: Any, directory: Path) -> nn.Module:
    """Return what `from_pretrained` loads from `directory`, to which `model` was just saved.

    l1sel's own copy of the loader is used. Raise ValueError if a weight is missing or unused.
    """
    from l1sel.models.adapters.huggingface import modeling_pruned

    model_class = get_architecture(model)
    if has_loader(read_json(directory / CONFIG_FILE)):
        model_class = getattr(modeling_pruned, model_class.__name__)
    with silence_loading():
        loaded, mismatches = model_class.from_pretrained(
            directory, dtype=model.dtype, output_loading_info=True
        )
    for kind, keys in mismatches.items():
        if keys:
            raise ValueError(f"from_pretrained reports {kind}, such as {min(keys)!r}")
    return loaded


def format_pretrained_code(model: Any, weights: Path) -> str | None:
    """Return Python that loads `model` from the directory of `weights`; None if it cannot."""
    directory = weights.parent
    is_rebuilt = is_pretrained(model) and is_transformers_class(model)
    if not (is_rebuilt and weights.suffix == ".safetensors" and (directory / CONFIG_FILE).exists()):
        return None
    from l1sel.models.adapters.huggingface.modeling_pruned import GUARD_KEY

    entries = read_json(directory / CONFIG_FILE)
    if GUARD_KEY in entries and not has_loader(entries):
        return None
    trust = ", trust_remote_code=True" if has_loader(entries) else ""
    arguments = repr(str(directory)) + trust
    name = _choose_loading_class(model, has_loader(entries))
    package, call = "transformers", f"{name}.from_pretrained({arguments})"
    # For an encoder-decoder's encoder, sentence-transformers bypasses the Auto classes and loader.
    if (directory / PIPELINE_FILE).is_file() and (name == "AutoModel" or not trust):
        settings = directory / "config_sentence_transformers.json"
        kind = read_json(settings).get("model_type") if settings.is_file() else None
        name = kind if kind in ("CrossEncoder", "SparseEncoder") else "SentenceTransformer"
        package, call = "sentence_transformers", f"{name}({arguments})"
    return f"from {package} import {name}; model = {call}"


def _choose_loading_class(model: Any, uses_loader: bool) -> str:
    """Return the name of an Auto class that builds the class of `model`, or else its own name."""
    import transformers

    architecture = get_architecture(model)
    own_name = architecture.__name__
    names = [auto for auto, name in find_auto_classes(model).items() if name == own_name]
    # AutoModelForPreTraining repeats the class of another task.
    name = min(names, key=lambda auto: auto.endswith("PreTraining"))
    found = getattr(transformers, name)._model_mapping.get(type(model.config), None)
    is_registered = architecture in (found if isinstance(found, tuple) else [found])
    return name if is_registered or uses_loader else own_name
