"""Tiny Hugging Face networks with random weights, and padded rows for them."""

import pytest
import torch

# Structured pruning calls no solver, so the emulated device adds no coverage.
real_devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def make_sentences(rows=4, tokens=7, seed=0):
    """Return random token IDs, and an attention mask of random lengths."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, tokens + 1, (rows, 1), generator=generator)
    return {
        "input_ids": torch.randint(1, 50, (rows, tokens), generator=generator),
        "attention_mask": (torch.arange(tokens) < lengths).long(),
    }


def make_tiny_bert(kind="bert", attention="sdpa", layers=2):
    """Return a BERT or DistilBERT sequence classifier, and a batch of inputs for it."""
    transformers = pytest.importorskip("transformers")
    sizes = {"intermediate_size" if kind == "bert" else "hidden_dim": 64}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=layers,
        num_attention_heads=4,
        initializer_range=0.2,
        **sizes,
    )
    torch.manual_seed(0)
    build = transformers.AutoModelForSequenceClassification.from_config
    return build(config, attn_implementation=attention).eval(), make_sentences()
