"""Tiny random models of common architectures, and inputs for them."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
from torch import nn

VOCABULARY_SIZE = 48
TRANSFORMER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = TRANSFORMER | {"vocab_size": VOCABULARY_SIZE, "max_position_embeddings": 16}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
VISION = TRANSFORMER | {"image_size": 8, "patch_size": 4}


def make_tokens(row_count):
    return {"input_ids": torch.randint(3, VOCABULARY_SIZE, (row_count, 6))}


def make_padded_tokens(row_count):
    mask = torch.arange(6) < torch.randint(4, 7, (row_count, 1))
    return {"input_ids": make_tokens(row_count)["input_ids"] * mask, "attention_mask": mask.long()}


def make_token_pairs(row_count):
    return make_tokens(row_count) | {"labels": make_tokens(row_count)["input_ids"]}


def make_transcripts(row_count):
    labels = make_tokens(row_count)["input_ids"]
    return {"input_features": torch.randn(row_count, 4, 12), "labels": labels}


def make_waveforms(row_count):
    return {"input_values": torch.randn(row_count, 64)}


def make_pixels(row_count, size=8, key="pixel_values"):
    return {key: torch.randn(row_count, 3, size, size)}


def build_pretrained(class_name, **settings):
    model_class = getattr(pytest.importorskip("transformers"), class_name)
    return model_class(model_class.config_class(**settings))


def build_resnext():
    resnet = pytest.importorskip("torchvision.models.resnet")
    model = resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1], 3, groups=4, width_per_group=8)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, 3)
    return model


def build_densenet():
    return pytest.importorskip("torchvision.models").DenseNet(8, (3, 2), 8, 2, num_classes=3)


def build_googlenet():
    """torchvision's forward pass with both auxiliary heads, and narrower layers."""
    pytest.importorskip("torchvision")
    from torchvision.models.googlenet import BasicConv2d, GoogLeNet, Inception, InceptionAux

    def build_convolution(inputs, outputs, **settings):
        return BasicConv2d(3 if inputs == 3 else 8, 8, **settings)

    def build_inception(inputs, *_):
        if inputs not in (192, 256):
            return nn.Identity()
        return Inception(8 if inputs == 192 else 24, 8, 4, 8, 4, 4, 4)

    def build_auxiliary(inputs, class_count, **settings):
        head = InceptionAux(24, class_count, **settings)
        head.conv, head.fc1 = BasicConv2d(24, 2, kernel_size=1), nn.Linear(32, 8)
        head.fc2 = nn.Linear(8, class_count)
        return head

    blocks = [build_convolution, build_inception, build_auxiliary]
    model = GoogLeNet(3, init_weights=False, blocks=blocks)
    model.fc = nn.Linear(24, 3)
    return model


def build_efficientnet():
    efficientnet = pytest.importorskip("torchvision.models.efficientnet")
    stages = [(1, 3, 1, 8, 8, 1), (4, 3, 2, 8, 16, 2)]
    settings = [efficientnet.MBConvConfig(*stage) for stage in stages]
    return efficientnet.EfficientNet(settings, 0.1, num_classes=3, last_channel=32)


class UNet(nn.Module):
    """Has skip connections by concatenation, GroupNorm, and a transposed convolution."""

    def __init__(self):
        super().__init__()
        self.down1, self.down2 = self.build_stage(3, 8), self.build_stage(8, 16)
        self.upsample, self.up = nn.ConvTranspose2d(16, 8, 2, 2), self.build_stage(16, 8)
        self.head = nn.Conv2d(8, 3, 1)

    @staticmethod
    def build_stage(inputs, outputs):
        return nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()),
            *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()),
        )

    def forward(self, x):
        skip = self.down1(x)
        deep = self.upsample(self.down2(nn.functional.max_pool2d(skip, 2)))
        return self.head(self.up(torch.cat([skip, deep], 1)))


def _pretrained(class_name, settings=None, **overrides):
    return partial(build_pretrained, class_name, **(settings or {}) | overrides)


_make_images = partial(make_pixels, key="x")

# By name: a function that builds the model, and one that returns a number of rows for it.
ARCHITECTURES: dict[str, tuple[Callable, Callable]] = {
    "bert": (_pretrained("BertForSequenceClassification", TEXT), make_padded_tokens),
    "roberta": (_pretrained("RobertaForTokenClassification", TEXT), make_padded_tokens),
    "modernbert": (
        _pretrained("ModernBertForSequenceClassification", TEXT, cls_token_id=1, sep_token_id=2),
        make_padded_tokens,
    ),
    "deberta-v2": (
        _pretrained(
            "DebertaV2ForSequenceClassification",
            TEXT,
            pooler_hidden_size=32,
            relative_attention=True,
            position_buckets=4,
            pos_att_type=["p2c", "c2p"],
            share_att_key=True,
            norm_rel_ebd="layer_norm",
        ),
        make_padded_tokens,
    ),
    "albert": (
        _pretrained("AlbertForSequenceClassification", TEXT, embedding_size=8),
        make_padded_tokens,
    ),
    "gpt2": (
        _pretrained(
            "GPT2LMHeadModel",
            {"vocab_size": VOCABULARY_SIZE, "n_embd": 32, "n_layer": 2, "n_head": 4},
            n_positions=16,
            bos_token_id=1,
            eos_token_id=2,
        ),
        make_tokens,
    ),
    "llama": (_pretrained("LlamaForCausalLM", DECODER), make_tokens),
    "qwen3": (_pretrained("Qwen3ForCausalLM", DECODER), make_padded_tokens),
    "phi3": (_pretrained("Phi3ForCausalLM", TEXT, num_key_value_heads=2), make_tokens),
    "mixtral": (_pretrained("MixtralForCausalLM", DECODER, num_local_experts=4), make_tokens),
    "t5": (
        _pretrained(
            "T5ForConditionalGeneration",
            {"vocab_size": VOCABULARY_SIZE, "d_model": 32, "d_kv": 8, "d_ff": 64},
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
        ),
        make_token_pairs,
    ),
    "whisper": (
        _pretrained(
            "WhisperForConditionalGeneration",
            {"vocab_size": VOCABULARY_SIZE, "d_model": 32, "num_mel_bins": 4}
            | {f"{side}_layers": 1 for side in ("encoder", "decoder")}
            | {f"{side}_attention_heads": 4 for side in ("encoder", "decoder")}
            | {f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")}
            | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
            max_source_positions=6,
            max_target_positions=16,
            decoder_start_token_id=1,
            begin_suppress_tokens=None,
        ),
        make_transcripts,
    ),
    "wav2vec2": (
        _pretrained(
            "Wav2Vec2ForSequenceClassification",
            TRANSFORMER,
            conv_dim=(8, 8),
            conv_stride=(4, 2),
            conv_kernel=(8, 3),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=4,
            classifier_proj_size=8,
        ),
        make_waveforms,
    ),
    "vit": (_pretrained("ViTForImageClassification", VISION), make_pixels),
    "dinov2": (_pretrained("Dinov2Model", VISION), make_pixels),
    "swin": (
        _pretrained(
            "SwinForImageClassification",
            {"image_size": 8, "patch_size": 2, "embed_dim": 16, "window_size": 2},
            depths=[2, 1],
            num_heads=[2, 4],
        ),
        make_pixels,
    ),
    "clip-vision": (
        _pretrained("CLIPVisionModelWithProjection", VISION, projection_dim=8),
        make_pixels,
    ),
    "convnext": (
        _pretrained(
            "ConvNextForImageClassification",
            {"patch_size": 2, "num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 2]},
            layer_scale_init_value=0.5,
        ),
        make_pixels,
    ),
    "resnet": (
        _pretrained(
            "ResNetForImageClassification", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2]
        ),
        partial(make_pixels, size=16),
    ),
    "resnext": (build_resnext, _make_images),
    "densenet": (build_densenet, partial(_make_images, size=16)),
    "googlenet": (build_googlenet, partial(_make_images, size=32)),
    "efficientnet": (build_efficientnet, _make_images),
    "unet": (UNet, _make_images),
}
