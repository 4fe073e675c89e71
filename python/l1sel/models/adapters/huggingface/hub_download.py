"""Downloads a model that is given by its name on the Hugging Face hub."""

import os
import re
from pathlib import Path

from l1sel.models.adapters.huggingface.weights import WEIGHT_FILES
from l1sel.utils.extras import require_installed

_MODEL_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# Configs, vocabularies, and the numbered directories of sentence-transformers. No code is fetched.
_COMPANION_PATTERNS = ("*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.jinja", "[0-9]*_*/*")
_IGNORED_PATTERNS = ("onnx/*", "openvino/*", "coreml/*", "*.py")
_SAFETENSORS_PATTERNS = ("model.safetensors", "model-*-of-*.safetensors")
_PICKLE_PATTERNS = ("pytorch_model.bin", "pytorch_model-*-of-*.bin")


def is_model_name(text: str) -> bool:
    """Return whether `text` is "owner/name". If "owner" exists here, it is a mistyped path."""
    return _MODEL_NAME.fullmatch(text) is not None and not os.path.lexists(text.partition("/")[0])


def download_weights(name: str, allows_pickles: bool) -> Path:
    """Fetch the model `name` into the hub's cache. Return its weights file or index of shards."""
    require_installed("transformers", f"{name}, which is no file or directory here,")
    import huggingface_hub

    formats = [(".safetensors", _SAFETENSORS_PATTERNS), (".bin", _PICKLE_PATTERNS)]
    for suffix, patterns in formats if allows_pickles else formats[:1]:
        try:
            snapshot = huggingface_hub.snapshot_download(
                name,
                allow_patterns=[*_COMPANION_PATTERNS, *patterns],
                ignore_patterns=list(_IGNORED_PATTERNS),
            )
        except Exception as error:  # the hub's and the HTTP client's errors have no common base
            cause = str(error).strip().partition("\n")[0]
            raise FileNotFoundError(
                f"no such file or directory: {name}, and Hugging Face did not serve a model of "
                f"that name ({type(error).__name__}: {cause})"
            ) from error
        for path in (Path(snapshot, file) for file in WEIGHT_FILES if suffix in file):
            if path.is_file():
                return path
    expected = " or pytorch_model.bin" if allows_pickles else ", which trust=True requires of it"
    raise ValueError(f"{name} on Hugging Face has no model.safetensors{expected}")
