"""Two pretrained networks from Hugging Face, and rows for them: ResNet-18 and DistilBERT."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from tests.helpers.networks import BasicBlock

RESNET18 = "timm/resnet18.a1_in1k"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PHOTO_SPLITS = {"train": slice(0, 600), "test": slice(600, None)}


class ResNet18(nn.Module):
    """Uses torchvision's parameter names, so that it loads the same weights."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(inputs, width), BasicBlock(width, width))
            for inputs, width in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nn.Linear(512, 1000)

    def features(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        return self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3))

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.features(x))


def load_resnet18() -> nn.Module:
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download(RESNET18, "model.safetensors")))
    return model.eval()


def load_photos(
    data_directory: Path, split: str = "train", size: int = 160
) -> tuple[Tensor, Tensor]:
    """Return the first 600 photos ("train") or the other 400 ("test"), and ImageNet labels."""
    rows = _read_csv(data_directory / "photos" / "labels.csv")[PHOTO_SPLITS[split]]
    images = [Image.open(data_directory / "photos" / row["file"]).convert("RGB") for row in rows]
    pixels = np.stack([image.resize((size, size), Image.Resampling.BICUBIC) for image in images])
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    x = (torch.from_numpy(pixels) / 255 - mean) / std
    return x.permute(0, 3, 1, 2).contiguous(), torch.tensor([int(row["label"]) for row in rows])


def load_distilbert() -> nn.Module:
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()


def load_sentences(
    data_directory: Path,
    split: str = "test",
    row_count: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
) -> list[dict[str, Tensor]]:
    """Return `row_count` random SST-2 sentences with `labels`, in batches of similar length.

    DistilBERT was trained on "train". Select on "test", and score on "dev".
    """
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    rows = _read_csv(data_directory / "sst2" / f"{split}.csv")
    rows = [rows[index] for index in np.random.default_rng(seed).permutation(len(rows))[:row_count]]
    rows.sort(key=lambda row: len(tokenizer.tokenize(row["sentence"])))
    batches = []
    for start in range(0, len(rows), batch_size):
        batch_rows = rows[start : start + batch_size]
        texts = [row["sentence"] for row in batch_rows]
        labels = torch.tensor([int(row["label"]) for row in batch_rows])
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
        batches.append({**inputs, "labels": labels})
    return batches


@torch.inference_mode()
def measure_accuracy(
    model: nn.Module, data: tuple[Tensor, Tensor] | list[dict[str, Tensor]]
) -> float:
    """Return the accuracy in per cent, on `(x, y)` or on batches of sentences."""
    if isinstance(data, tuple):
        x, y = data
        logits = [model(rows) for rows in x.split(max(1, 2**18 // x[0].numel()))]
    else:
        y = torch.cat([batch["labels"] for batch in data])
        logits = [model(batch["input_ids"], batch["attention_mask"]).logits for batch in data]
    return 100 * float((torch.cat(logits).argmax(1) == y).double().mean())


def _read_csv(path: Path) -> list[dict[str, Any]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
