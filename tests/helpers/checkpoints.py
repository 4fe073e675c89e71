"""Functions that load a checkpoint through `Checkpoints` and compare it with its source model."""

import torch
from torch import nn

import l1sel
from tests.helpers.pools import mlp


def compute_masks(model, name=lambda name: name):
    """Return the nonzero mask of each weight, under the key `name(state_dict_key)`."""
    return {name(key): (t != 0).float() for key, t in model.state_dict().items() if t.ndim > 1}


def assert_same_state_dict(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


def save_and_load(tmp_path, content, model=mlp, **options):
    """Write `content` with `torch.save`, and return the model that `Checkpoints` loads from it."""
    torch.save(content, tmp_path / "net.pt")
    return l1sel.Checkpoints(tmp_path / "net.pt", model=model, **options)["net"]


class ExtraStateLinear(nn.Linear):
    """A linear layer that stores its input `gain` as extra state."""

    gain = 1.0

    def forward(self, x):
        return super().forward(self.gain * x)

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]
