"""Turns the hidden states of a model without a head into one embedding for each row."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from l1sel.models.adapters.huggingface.config_files import CONFIG_FILE
from l1sel.models.adapters.huggingface.masks import MASK_KEY
from l1sel.utils.regular_files import read_json

EMBEDDING_KEY = "sentence_embedding"  # the name of the pooled output in sentence-transformers
STATES_KEY = "last_hidden_state"
PIPELINE_FILE = "modules.json"

# Each pooling mode with its flag in older configs, in the order in which they are concatenated.
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def is_headless_output(returned: Any) -> bool:
    """Return whether a model's return value holds hidden states or embeddings, and no logits."""
    if not isinstance(returned, Mapping) or "logits" in returned:
        return False
    return STATES_KEY in returned or EMBEDDING_KEY in returned


class Pooling(nn.Module):
    """Maps a headless model's return value to (rows, width) embeddings.

    `modes` are concatenated, and `layers` follow. Without `modes`, the model's own pooled output is
    used if it has one, and otherwise the mean of its hidden states.
    """

    def __init__(self, modes: Sequence[str] = (), layers: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.modes, self.layers = tuple(modes), nn.Sequential(*layers)

    def forward(self, returned: Mapping[str, Tensor], mask: Tensor | None = None) -> Tensor:
        # A SentenceTransformer, or a CLIP tower with its projection, has pooled already.
        for key in (EMBEDDING_KEY, "text_embeds", "image_embeds"):
            if key in returned:
                return returned[key]
        if not self.modes and "pooler_output" in returned:
            return returned["pooler_output"].flatten(1)
        states = returned[STATES_KEY]
        if states.ndim > 3:  # a feature map, with channels first
            states = states.flatten(2).transpose(1, 2)
        if mask is None or mask.shape != states.shape[:2]:  # a speech model's mask is of samples
            mask = torch.ones_like(states[..., 0])
        weights = mask.to(states.device, torch.promote_types(states.dtype, torch.float32))[
            ..., None
        ]
        pooled = [_pool_states(states, weights, mode) for mode in self.modes or ("mean",)]
        embeddings = torch.cat(pooled, 1)
        return self.layers(embeddings.to(next(self.parameters(), embeddings))).to(states)


class PooledEncoder(nn.Module):
    """A headless `model` whose outputs begin with its pooled embedding, under `EMBEDDING_KEY`."""

    def __init__(self, model: nn.Module, pooling: Pooling) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        returned = self.model(*args, **kwargs)
        tensors = {key: x for key, x in returned.items() if isinstance(x, Tensor)}
        return {EMBEDDING_KEY: self.pooling(returned, kwargs.get(MASK_KEY))} | tensors


class _Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return nn.functional.normalize(embeddings, dim=1)


def load_pooling(model: nn.Module, companions: Mapping[str, Path]) -> Pooling:
    """Return the pooling of headless `model`, on the CPU in float32.

    `companions` is the result of `find_companions(model)`. Without sentence-transformers files in
    it, a text model gets that library's default, and any other its own pooled output.
    """
    if PIPELINE_FILE not in companions:
        if getattr(model, "main_input_name", None) != "input_ids":
            return Pooling()
        architectures = getattr(model.config, "architectures", None) or [""]
        return Pooling(["lasttoken" if architectures[0].endswith("ForCausalLM") else "mean"])
    path = companions[PIPELINE_FILE]
    modes: list[str] = []
    layers: list[nn.Module] = []
    for entry in json.loads(path.read_bytes())[1:]:  # the first is the network itself
        class_name, directory = (
            str(entry.get("type")).rpartition(".")[2],
            path.parent / entry["path"],
        )
        if class_name == "Pooling":
            modes = _read_modes(directory)
        elif class_name == "Normalize":
            layers.append(_Normalize())
        elif class_name == "Dense":
            layers += _load_dense_layers(directory)
        elif class_name != "Dropout":
            raise ValueError(
                f"{path} lists a module of type {entry.get('type')!r}; only Pooling, Dense, "
                "Dropout and Normalize are supported"
            )
    return Pooling(modes, layers).requires_grad_(False).eval()


def _read_modes(directory: Path) -> list[str]:
    config = read_json(directory / CONFIG_FILE)
    flagged = [mode for mode, flag in _MODE_FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else list(modes)
    if not set(modes) <= _MODE_FLAGS.keys():
        raise ValueError(f"pooling_mode in {directory} must be in {list(_MODE_FLAGS)}, not {modes}")
    return modes


def _load_dense_layers(directory: Path) -> list[nn.Module]:
    config = read_json(directory / CONFIG_FILE)
    name = str(config.get("activation_function", "torch.nn.Tanh"))
    activation = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.") else None
    if not (isinstance(activation, type) and issubclass(activation, nn.Module)):
        raise ValueError(f"activation_function in {directory} must be in torch.nn, not {name!r}")
    if config.get("use_residual"):
        raise ValueError(f"use_residual=true in {directory} is not supported")
    if (directory / "model.safetensors").is_file():
        state = load_file(directory / "model.safetensors")
    else:
        state = torch.load(directory / "pytorch_model.bin", map_location="cpu", weights_only=True)
    output_count, input_count = state["linear.weight"].shape
    linear = nn.Linear(input_count, output_count, bias="linear.bias" in state, device="meta")
    state = {key.removeprefix("linear."): tensor.float() for key, tensor in state.items()}
    linear.load_state_dict(state, assign=True)
    return [linear, activation()]


def _pool_states(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    """Reduce (rows, tokens, width) `states` over the tokens where (rows, tokens, 1) `mask` is 1."""
    if mode == "max":
        return states.masked_fill(mask == 0, -torch.inf).amax(1)
    if mode == "cls":
        mask = mask * (mask.cumsum(1) == 1)
    elif mode == "lasttoken":
        mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    elif mode == "weightedmean":
        mask = mask * mask.cumsum(1)
    total_weight = mask.sum(1).clamp(min=1)
    divisor = total_weight.sqrt() if mode == "mean_sqrt_len_tokens" else total_weight
    return (states * mask).sum(1) / divisor
