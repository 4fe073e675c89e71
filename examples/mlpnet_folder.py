"""A directory of pruned MLPNet checkpoints, on MNIST.

    python mlpnet_folder.py DATA OUT

DATA holds mnist.npz and mlpnet.safetensors (see docs/benchmarks.md).
"""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import l1sel
from architectures import MLPNet, prune_copy

data_directory, output_directory = map(Path, sys.argv[1:])
torch.manual_seed(0)

# Typical checkpoints of a pruning run: attached masks, a wrapper's prefix, and other state.
dense = MLPNet()
dense.load_state_dict(load_file(data_directory / "mlpnet.safetensors"))
(output_directory / "runs").mkdir(parents=True)
for run in range(20):
    model = torch.nn.DataParallel(prune_copy(dense, 0.7, noise=run / 20))
    torch.save(
        {"epoch": 30, "state_dict": model.state_dict()},
        output_directory / "runs" / f"run{run:02}.pt",
    )

mnist = np.load(data_directory / "mnist.npz")
x, y = (mnist["x_train"][:10_000] / 255 - 0.1307) / 0.3081, mnist["y_train"][:10_000]

result = l1sel.select(l1sel.Checkpoints(output_directory / "runs", model=MLPNet), (x, y))
print(result)
result.save(output_directory / "best")

MLPNet().load_state_dict(
    load_file(output_directory / "best" / "model.safetensors")
)  # needs no l1sel
