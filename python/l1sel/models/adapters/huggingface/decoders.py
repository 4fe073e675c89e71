"""Recognises language models, and builds the decoder inputs of an encoder-decoder."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from l1sel.data.rows import Bucket, Rows, move_inputs, split_inputs
from l1sel.data.targets import IGNORE_INDEX
from l1sel.models.adapters.huggingface.configs import get_max_positions
from l1sel.models.adapters.huggingface.labels import has_token_labels, shift_labels
from l1sel.models.adapters.huggingface.modeling import is_pretrained

DECODER_TOKENS_KEY, DECODER_MASK_KEY = "decoder_input_ids", "decoder_attention_mask"
MAX_GENERATED_LENGTH = 64  # tokens: a long sentence. Each one costs a pass through the decoder
GENERATION_BATCH_ROWS = 16  # bounds the encoder's activations and the key-value cache


def is_language_model(model: Any) -> bool:
    """Return whether `model` is a decoder or an encoder-decoder with a head on its vocabulary."""
    return is_pretrained(model) and model.can_generate()


def is_encoder_decoder(model: Any) -> bool:
    return is_language_model(model) and bool(getattr(model.config, "is_encoder_decoder", False))


def add_decoder_inputs(model: Any, rows: Rows) -> Rows:
    """Return `rows` with the decoder inputs that the model's `forward` derives from `labels`.

    Rows that have decoder inputs or lack token labels are unchanged, as are those of other models.
    """
    if not (is_encoder_decoder(model) and has_token_labels(rows)):
        return rows
    return Rows(
        [
            bucket
            if DECODER_TOKENS_KEY in bucket.inputs
            else replace(
                bucket, inputs=bucket.inputs | {DECODER_TOKENS_KEY: _shift_right(model, bucket.y)}
            )
            for bucket in rows.buckets
        ]
    )


def has_decoder_inputs(rows: Rows) -> bool:
    return all(DECODER_TOKENS_KEY in bucket.inputs for bucket in rows.buckets)


def label_decoder_tokens(rows: Rows) -> Rows:
    """Return `rows` labelled with the next token of their decoder inputs."""
    return Rows(
        [
            replace(b, y=shift_labels(b.inputs[DECODER_TOKENS_KEY], b.inputs.get(DECODER_MASK_KEY)))
            for b in rows.buckets
        ]
    )


def generate_labels(model: Any, rows: Rows) -> Rows:
    """Return `rows` with the greedy output of `model` as their decoder inputs and labels."""
    return Rows([_generate_bucket(model, bucket) for bucket in rows.buckets])


def _shift_right(model: Any, labels: Tensor) -> Tensor:
    labels = labels.long()
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels.clone())
    # Whisper and others shift inline, in `forward`.
    tokens = nn.functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return tokens.masked_fill(tokens == IGNORE_INDEX, model.config.pad_token_id or 0)


def _generate_bucket(model: Any, bucket: Bucket) -> Bucket:
    limits = get_max_positions(model), getattr(model.config, "max_target_positions", None)
    max_length = min([MAX_GENERATED_LENGTH, *filter(None, limits)])
    sequences: list[Tensor] = []
    for batch in split_inputs(bucket.inputs, -(-len(bucket.rows) // GENERATION_BATCH_ROWS)):
        inputs = move_inputs(batch, model.device, model.dtype)
        sequences += model.generate(
            *(x for key, x in inputs.items() if isinstance(key, int)),
            **{key: x for key, x in inputs.items() if isinstance(key, str)},
            do_sample=False,
            num_beams=1,
            max_length=max_length,
            return_dict_in_generate=True,  # Whisper otherwise omits its start tokens
        ).sequences.cpu()
    tokens = nn.utils.rnn.pad_sequence(sequences, True, IGNORE_INDEX)
    labels, end_ids = tokens[:, 1:], model.generation_config.eos_token_id
    is_end = torch.isin(labels, torch.tensor([] if end_ids is None else end_ids)).long()
    labels = labels.masked_fill(is_end.cumsum(1) > is_end, IGNORE_INDEX)
    decoder_inputs = {DECODER_TOKENS_KEY: tokens[:, :-1].clamp(min=0)}
    return replace(bucket, inputs=bucket.inputs | decoder_inputs, y=labels)
