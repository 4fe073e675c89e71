"""A regressor on California housing, from a CSV and the command line.

    python housing_csv.py DATA OUT

DATA holds california_housing.npz (see docs/benchmarks.md).
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from architectures import build_regressor, prune_copy

data_directory, output_directory = (Path(argument).absolute() for argument in sys.argv[1:])
torch.manual_seed(0)
housing = np.load(data_directory / "california_housing.npz")
rows = torch.tensor(np.column_stack([housing["x"], housing["y"]])).float()
train, selection_rows = rows[torch.randperm(len(rows))].chunk(2)

dense = build_regressor()
optimiser = torch.optim.Adam(dense.parameters(), lr=0.01, weight_decay=1e-3)
for _ in range(400):
    optimiser.zero_grad()
    torch.nn.functional.mse_loss(dense(train[:, :8]), train[:, 8:]).backward()
    optimiser.step()

(output_directory / "runs").mkdir(parents=True)
for run in range(20):
    torch.save(
        prune_copy(dense, 0.7, noise=1).state_dict(), output_directory / "runs" / f"run{run:02}.pt"
    )
header = "income,age,rooms,bedrooms,population,occupancy,latitude,longitude,value"
np.savetxt(
    output_directory / "housing.csv", selection_rows, "%.7g", ",", header=header, comments=""
)

arguments = [output_directory / "runs", "--model", "architectures:build_regressor"]
arguments += ["--data", output_directory / "housing.csv", "--target", "value"]
for command in (["check", *arguments], ["select", *arguments, "--out", output_directory / "best"]):
    subprocess.run(["l1sel", *command], cwd=Path(__file__).parent, check=True)
