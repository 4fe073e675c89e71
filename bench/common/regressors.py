"""The paper's regressor and its two tables."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

TABLE_NAMES = ("california_housing", "superconductivity")
STEP_COUNT, BATCH_SIZE = 3000, 128


class MLPNetR(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(inputs, 40), nn.Linear(40, 20), nn.Linear(20, 1)

    def features(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x).relu()).relu()

    def forward(self, x: Tensor) -> Tensor:
        return self.fc3(self.features(x))


def load_table(data_directory: Path, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the training `x` and `y`, then the test `x` and `y`. Targets have shape (n, 1).

    The 80/20 split is fixed, and standardised by its training rows.
    """
    if name not in TABLE_NAMES:
        raise ValueError(f"name must be one of {TABLE_NAMES}, not {name!r}")
    with np.load(Path(data_directory) / f"{name}.npz") as data:
        table = torch.from_numpy(np.c_[data["x"], data["y"]]).double()
    table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
    train_count = round(0.8 * len(table))
    table = ((table - table[:train_count].mean(0)) / table[:train_count].std(0)).float()
    x, y = table[:, :-1].contiguous(), table[:, -1:].contiguous()
    return x[:train_count], y[:train_count], x[train_count:], y[train_count:]


def train_regressor(x: Tensor, y: Tensor, seed: int = 0) -> nn.Module:
    """Train an MLPNetR with Adam and a cosine schedule, since the paper's recipe is not public."""
    y = y.reshape(-1, 1)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        model = MLPNetR(x.shape[1])
        # At ten times this rate the hidden weights outgrow the head, and pruning removes all of it.
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
        for rows in torch.randint(len(x), (STEP_COUNT, BATCH_SIZE)):
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return model.eval()
