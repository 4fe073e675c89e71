import copy
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import l1sel
from l1sel.models.costs import count_bytes, count_macs, measure_ms
from l1sel.models.tensor_unpacking import get_sparse_values
from l1sel.utils import stopwatch
from tests.helpers.networks import MLPNet, ResNet20
from tests.helpers.transformer_models import make_sentences, make_tiny_bert, real_devices

MLPNET_MACS = 784 * 40 + 40 * 20 + 20 * 10


@real_devices
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (MLPNet(), (3, 784)),
        (ResNet20(), (3, 3, 8, 8)),
        (nn.Conv1d(4, 8, 3, stride=2, groups=2), (3, 4, 9)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (3, 4, 5, 5)),
        (nn.GRU(4, 6), (3, 5, 4)),
    ],
)
def test_macs_are_half_of_torchs_flops(model, shape, device):
    model, x = model.eval().to(device), torch.randn(shape, device=device)
    with FlopCounterMode(display=False) as counter:
        model.cpu()(x.cpu())
    assert 2 * 3 * count_macs(model.to(device), {0: x}) == counter.get_total_flops()


def test_attention_and_recurrent_products_count():
    x = {0: torch.randn(3, 5, 8)}
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    assert count_macs(encoder, x) == 5 * (4 * 8 * 8 + 2 * 8 * 16 + 2 * 5 * 8)
    assert count_macs(nn.LSTM(8, 6, batch_first=True), x) == 5 * 4 * 6 * (8 + 6)
    assert count_macs(*make_tiny_bert(attention="sdpa")) == count_macs(
        *make_tiny_bert(attention="eager")
    )


@pytest.mark.filterwarnings("ignore")
def test_quantised_models():
    model, x = MLPNet().eval(), torch.randn(3, 784)
    quantised = torch.ao.quantization.quantize_dynamic(model)
    assert count_macs(quantised, {0: x}) == MLPNET_MACS
    assert count_bytes(model) == 4 * MLPNET_MACS
    assert MLPNET_MACS <= count_bytes(quantised) < MLPNET_MACS + 100
    convolution = nn.Sequential(
        torch.ao.nn.quantized.Quantize(0.1, 0, torch.quint8), torch.ao.nn.quantized.Conv2d(2, 4, 3)
    )
    assert count_macs(convolution, {0: torch.randn(3, 2, 4, 4)}) == 4 * 4 * 2 * 9


def test_tied_weights_count_once():
    layer = nn.Linear(8, 8, bias=False)
    assert count_bytes(nn.Sequential(layer, layer, copy.deepcopy(layer))) == 2 * 4 * 64


@pytest.fixture
def clock(monkeypatch):
    """Simulated wall and CPU clocks, and the count of blocking waits."""
    state = SimpleNamespace(wall=0.0, cpu=0.0, waits=0)
    monkeypatch.setattr(time, "perf_counter", lambda: state.wall)
    monkeypatch.setattr(time, "thread_time", lambda: state.cpu)
    monkeypatch.setattr(stopwatch, "_count_waits", lambda: state.waits)
    monkeypatch.setattr(stopwatch, "_has_precise_cpu_clock", lambda: True)
    monkeypatch.setattr(stopwatch, "_read_run_delays", dict)
    return state


class Simulated(nn.Module):
    def __init__(self, advance_clock):
        super().__init__()
        self.advance_clock = advance_clock

    def forward(self, x):
        self.advance_clock()


def test_models_alternate_and_are_timed_by_the_row_without_other_processes(clock):
    order = []

    def run(seconds, preempted_seconds):
        # The core runs at half speed, except during one round and one other call.
        fast = order.count(seconds) == 2 or (seconds, order.count(seconds)) == (0.012, 4)
        seconds_used = seconds * (1 if fast else 2)
        clock.cpu += seconds_used
        clock.wall += seconds_used + preempted_seconds
        order.append(seconds)

    models = [Simulated(partial(run, 0.006, 0.1)), Simulated(partial(run, 0.012, 0.01))]
    assert measure_ms(models, {0: torch.ones(4)}) == pytest.approx([1.5, 3])
    assert order[-4:] == 2 * [0.006, 0.012]


@pytest.mark.parametrize(("busy", "expected"), [(False, 3), (True, 5)])
def test_one_thread_is_timed_if_the_others_wait_for_a_core(clock, monkeypatch, busy, expected):
    thread_counts, delays = [2], {"worker": 0.0}

    def run():
        spinning = 0.1 if busy and thread_counts[-1] > 1 else 0
        seconds = {1: 0.02, 2: 0.012}[thread_counts[-1]] + spinning
        clock.cpu, clock.wall = clock.cpu + seconds, clock.wall + seconds
        delays["worker"] += spinning

    monkeypatch.setattr(stopwatch, "_read_run_delays", delays.copy)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    assert measure_ms([Simulated(run)], {0: torch.ones(4)}) == pytest.approx([expected])
    assert thread_counts[-1] == 2


@pytest.mark.parametrize("cause", ["blocking", "coarse clock"])
def test_wall_time_is_used_where_cpu_time_is_incomplete(clock, monkeypatch, cause):
    def run():
        clock.cpu += 0.001
        clock.wall += 0.02
        clock.waits += cause == "blocking"

    monkeypatch.setattr(stopwatch, "_has_precise_cpu_clock", lambda: cause == "blocking")
    assert measure_ms([Simulated(run)], {0: torch.ones(4)}) == pytest.approx([5])


def test_the_active_experts_of_a_mixture_count():
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
    )
    grouped, looped = (
        transformers.AutoModel.from_config(copy.deepcopy(config), experts_implementation=kind)
        for kind in ("grouped_mm", "eager")
    )
    assert count_macs(grouped.eval(), make_sentences()) == count_macs(
        looped.eval(), make_sentences()
    )


def test_bilinear_layers_count():
    inputs = {0: torch.randn(3, 4), 1: torch.randn(3, 5)}
    assert count_macs(nn.Bilinear(4, 5, 6), inputs) == 4 * 5 * 6


@pytest.mark.parametrize("side", ["left", "right"])
def test_macs_are_those_of_the_median_sentence_without_its_padding(side):
    model, _ = make_tiny_bert()
    lengths = torch.tensor([2] * 10 + [5] * 15 + [9] * 10)
    mask = (torch.arange(20) < lengths[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    data = {"input_ids": 7 * mask, "attention_mask": mask, "labels": torch.arange(35) % 2}
    expected = count_macs(model, {"input_ids": torch.full((3, 5), 7)})
    assert l1sel.select([model], data, refit=False).after.macs == expected


class SparseLinear(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, x):
        return torch.sparse.mm(self.weight, x.T).T


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_buffers_are_counted_and_copied(layout, tmp_path):
    weight = torch.eye(6, 5).to_sparse(layout=layout)
    model, x = nn.Sequential(SparseLinear(weight), nn.Linear(6, 2)), torch.randn(60, 5)
    result = l1sel.select([model], (x, torch.arange(60) % 2), cache=tmp_path)
    assert (result.before.nonzero, result.before.macs) == (5 + 12, 5 + 12)
    get_sparse_values(result.model[0].weight).zero_()
    assert torch.equal(weight.to_dense(), torch.eye(6, 5))


def test_counting_imports_nothing_slow():
    script = """
import sys, torch
from l1sel.models.costs import count_macs
assert count_macs(torch.nn.Linear(2, 3), {0: torch.ones(1, 2)}) == 6
assert not {"sympy", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
