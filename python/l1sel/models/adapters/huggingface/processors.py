"""Loads and calls tokenizers and image processors."""

from typing import Any

from torch import Tensor

from l1sel.models.adapters.huggingface.masks import MASK_KEY
from l1sel.utils.extras import import_optional

# A directory that holds any of these files has a tokenizer, or an image processor.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json"),
    *("spiece.model", "tokenizer.model"),
)
IMAGE_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def load_processor(class_name: str, source: str, revision: str | None, purpose: str) -> Any:
    """Load from a directory or hub name. `purpose` appears in the error for a missing package."""
    loader = getattr(import_optional("transformers", purpose), class_name)
    try:
        return loader.from_pretrained(source, revision=revision, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers fail in many ways
        raise ValueError(f"{class_name} cannot load {source}: {error}") from error


def can_pad(tokenizer: Any, tokens: Any) -> bool:
    """Return False for left padding, which shifts positions, and for padding without a mask."""
    pads_right = tokenizer.pad_token is not None and tokenizer.padding_side == "right"
    return pads_right and MASK_KEY in tokens


def compute_pixel_values(processor: Any, image: Any) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0]
