"""The paper's two classifiers, loaders for their weights and data, and pruned copies of them."""

import copy
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn


class MLPNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = nn.Linear(784, 40, bias=False)
        self.fc2 = nn.Linear(40, 20, bias=False)
        self.fc3 = nn.Linear(20, 10, bias=False)

    def features(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x.flatten(1)).relu()).relu()

    def forward(self, x: Tensor) -> Tensor:
        return self.fc3(self.features(x)).log_softmax(1)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.downsample(x)
        return self.relu(out)


class ResNet20(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                BasicBlock(inputs, width), BasicBlock(width, width), BasicBlock(width, width)
            )
            for inputs, width in [(16, 16), (16, 32), (32, 64)]
        )
        self.fc = nn.Linear(64, 10)

    def features(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu_()
        return self.layer3(self.layer2(self.layer1(x))).mean((2, 3))

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.features(x))


def load_network(data_directory: Path, name: str) -> nn.Module:
    """Load the pretrained "mlpnet" or "resnet20", in evaluation mode."""
    model = {"mlpnet": MLPNet, "resnet20": ResNet20}[name]()
    model.load_state_dict(load_file(data_directory / f"{name}.safetensors"))
    return model.eval()


def load_rows(
    data_directory: Path, name: str, split: str = "train", count: int | None = 10_000
) -> tuple[Tensor, Tensor]:
    """Return inputs and labels for the network `name`, normalised as in its training.

    `count` limits MNIST to its first rows. CIFAR-10 is always returned whole.
    """
    if name == "mlpnet":
        with np.load(data_directory / "mnist.npz") as data:
            x, y = (torch.from_numpy(data[f"{part}_{split}"][:count]) for part in "xy")
        return (x / 255 - 0.1307) / 0.3081, y.long()
    with np.load(data_directory / f"cifar10_{split}.npz") as data:
        x, y = (torch.from_numpy(data[part]) for part in "xy")
    return x.permute(0, 3, 1, 2).contiguous() / 127.5 - 1, y.long()


@torch.no_grad()
def prune_copy(
    dense: nn.Module, sparsity: float, seed: int, noise: float | None = None
) -> nn.Module:
    """Return a copy pruned at random, or by magnitude with log-normal `noise` on the scores."""
    model = copy.deepcopy(dense)
    weights = [m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    flat = torch.cat([weight.flatten() for weight in weights])
    score = torch.randn(len(flat), generator=torch.Generator().manual_seed(seed))
    score = score.to(flat.device)
    if noise is not None:
        score = flat.abs() * (noise * score).exp()
    mask = score > score.kthvalue(round(sparsity * len(flat))).values
    for weight, layer_mask in zip(weights, mask.split([w.numel() for w in weights]), strict=True):
        weight *= layer_mask.view_as(weight)
    return model


def make_random_pool(dense: nn.Module, size: int = 100) -> list[nn.Module]:
    """Return the paper's pool: half pruned at random to 50 %, half to 60 %."""
    return [prune_copy(dense, 0.5 + 0.1 * (seed % 2), seed) for seed in range(size)]


@torch.inference_mode()
def extract_features(model: nn.Module, x: Tensor, batch_size: int) -> Tensor:
    """Return the inputs of the model's head for the rows `x`."""
    return torch.cat([model.features(rows) for rows in x.split(batch_size)])
