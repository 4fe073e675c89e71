"""Tiny Hugging Face models with named classes, a tokenizer, and helpers to edit and save them."""

import json

import transformers
from torch import nn

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "café", "film", "very"]


def build_bert(layers=2, **settings):
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=16,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=24,
        max_position_embeddings=16,
        initializer_range=0.5,
        id2label={0: "POSITIVE", 1: "NEGATIVE"},
        **settings,
    )
    return transformers.BertForSequenceClassification(config).eval()


def build_tokenizer(words=VOCABULARY):
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


def build_vit():
    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=24,
        image_size=8,
        patch_size=4,
        initializer_range=0.5,
        id2label={0: "dog", 1: "cat, house cat"},
    )
    return transformers.ViTForImageClassification(config).eval()


def build_wav2vec2():
    config = transformers.Wav2Vec2Config(
        **{"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2},
        **{"conv_dim": [4], "conv_stride": [4], "conv_kernel": [8], "num_hidden_layers": 1},
        **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
    )
    return transformers.Wav2Vec2ForSequenceClassification(config).eval()


def narrow_layers(producers, consumer, units):
    for layer in producers:
        layer.weight, layer.bias = (
            nn.Parameter(layer.weight[units]),
            nn.Parameter(layer.bias[units]),
        )
        layer.out_features = len(units)
    consumer.weight, consumer.in_features = nn.Parameter(consumer.weight[:, units]), len(units)


def narrow_attention(block, units, heads):
    attention = block.attention.self
    narrow_layers(
        (attention.query, attention.key, attention.value), block.attention.output.dense, units
    )
    attention.num_attention_heads, attention.all_head_size = heads, len(units)
    attention.attention_head_size = len(units) // heads


def write_sentence_encoder(model, directory):
    """Save `model` as sentence-transformers does, with mean pooling and normalisation."""
    model.save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    pooling = {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True}
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return directory
