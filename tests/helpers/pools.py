"""Small MLPs, pools with a known best candidate, and assertions that compare selections."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn


def mlp(outputs=4, width=16, bias=True):
    return nn.Sequential(
        nn.Linear(10, 24),
        nn.ReLU(),
        nn.Linear(24, width),
        nn.Tanh(),
        nn.Linear(width, outputs, bias),
    )


def prune_at_random(model, sparsity):
    """Return a copy in which each weight is zero with probability `sparsity`."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data *= torch.rand(parameter.shape) > sparsity
    return model


def make_targets(model, x, task="classification"):
    """Return class labels or regression targets: the model's rescaled outputs plus noise."""
    with torch.no_grad():
        outputs = model(x)
    outputs = 4 * (outputs - outputs.mean(0)) / outputs.std(0)
    outputs = outputs + 0.5 * torch.randn_like(outputs)
    return outputs.argmax(-1) if task == "classification" else outputs


def make_pool_and_data(
    task="classification", outputs=4, rows=1500, size=6, bias=True, device="cpu"
):
    """Return a pool and `(x, y)`. The candidate "best" has by far the lowest sparsity."""
    dense, x = mlp(outputs, bias=bias), 2 * torch.randn(rows, 10)
    pool = {f"net{i}": prune_at_random(dense, 0.6) for i in range(size)}
    pool[f"net{size // 2}"], pool["best"] = (
        prune_at_random(dense, 0.5),
        prune_at_random(dense, 0.05),
    )
    y = make_targets(dense, x, task)
    return {key: model.to(device) for key, model in pool.items()}, (x.to(device), y.to(device))


def assert_same_selection(result, expected, tolerance=2e-3):
    """Assert that two selections have the same winner and head weights."""
    assert result.winner == expected.winner
    assert expected.weight.any()
    torch.testing.assert_close(result.weight, expected.weight, atol=tolerance, rtol=tolerance)


def assert_same_run(result, expected):
    """Also assert that each candidate has the same status, row count and loss."""
    assert_same_selection(result, expected, 1e-4)
    for key, record in expected.candidates.items():
        actual = result.candidates[key]
        assert (actual.status, actual.rows) == (record.status, record.rows)
        assert actual.loss == record.loss or actual.loss == pytest.approx(record.loss, rel=1e-4)


def save_pool(pool, output_directory):
    """Write each candidate to `<key>.safetensors`, and return `output_directory`."""
    output_directory.mkdir(exist_ok=True)
    for key, model in pool.items():
        save_file(model.state_dict(), output_directory / f"{key}.safetensors")
    return output_directory


def make_true_model(outputs=6, rows=6000, task="classification"):
    """Return a model, inputs, and targets sampled from it. No refit has a lower population loss."""
    model, x = mlp(outputs).requires_grad_(False), 2 * torch.randn(rows, 10)
    model[4].weight *= 20
    model[4].bias -= model(x).mean(0)
    if task == "regression":
        return model, x, model(x) + torch.randn(rows, outputs)
    return model, x, torch.multinomial(model(x).softmax(1), 1)[:, 0]


def compute_accuracy(model, x, y):
    return float((model(x).argmax(1) == y).float().mean())
