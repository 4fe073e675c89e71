"""The pairs of programs that only `call_sites` can tell apart, and the recorder's errors."""

import pytest
import torch
from torch import nn

from l1sel.graph.trace import UntraceableError, record_graph, trace_static_graph

INPUTS = {0: torch.ones(2, 3)}


class Preprocessed(nn.Linear):
    def __init__(self, preprocess):
        super().__init__(3, 2)
        self.preprocess = preprocess

    def forward(self, x):
        return super().forward(self.preprocess(x))


def raise_on_rank(x):
    if x.ndim != 2:
        raise ValueError(f"expected 2 axes, got {x.shape}")
    return x


def unpack_on_rank(x):
    if x.ndim != 2:
        _, _, _ = x.shape  # also a ValueError, but only on this input
    return x


def unpack_rows(x):
    first, second = x.unbind(0)
    return first + second


def sum_rows(x):
    return sum(x.unbind(0))


def format_message(x):
    torch._assert(x.ndim == 2, f"{x.ndim}")
    return x


def format_key(x):
    return {"2": x}.get(f"{x.ndim}", -x)


@pytest.mark.parametrize(
    ("supported", "rejected"),
    [(raise_on_rank, unpack_on_rank), (unpack_rows, sum_rows), (format_message, format_key)],
)
def test_the_call_site_decides_whether_a_model_is_traceable(supported, rejected):
    trace_static_graph(Preprocessed(supported), INPUTS)
    with pytest.raises(UntraceableError, match=rejected.__name__):
        trace_static_graph(Preprocessed(rejected), INPUTS)


@pytest.mark.parametrize("build_graph", [record_graph, trace_static_graph])
def test_inference_mode_inside_forward_is_rejected(build_graph):
    model = Preprocessed(torch.inference_mode()(lambda x: (x + 1).relu_()))
    with torch.no_grad(), pytest.raises(UntraceableError, match="inference mode"):
        build_graph(model, INPUTS)
