"""The engine's contract with its updates, and its working memory."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import l1sel
from l1sel.reconstruction import sampling
from l1sel.reconstruction.engine import ReconstructionEngine
from l1sel.reconstruction.moments import NormalEquations
from l1sel.reconstruction.repair import MaskedRefit, repair_layers
from l1sel.reconstruction.sensitivity import compute_sensitivities
from l1sel.utils.scratch import ScratchFile
from tests.helpers.networks import prune_copy
from tests.helpers.reconstruction import (
    build_mlp,
    build_tiny_transformer,
    make_correlated_inputs,
    make_resnet_and_inputs,
    make_token_batch,
)
from tests.helpers.simulated_device import SIMULATED_DEVICE, simulate_device

pytestmark = pytest.mark.usefixtures("disable_gradients")


def build_network(depth, width=16):
    layers = [module for _ in range(depth) for module in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers).eval()


def measure_peak_bytes(function):
    """Return the peak of the tensor memory that `function` allocates on the CPU."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


def test_later_layers_see_an_update():
    model, input_means = build_network(2), {}

    def zero_layer(regression):
        input_means[regression.layer.name] = regression.input_mean
        regression.layer.get_weight(model).zero_()

    engine = ReconstructionEngine(model, build_network(2), [{0: torch.randn(20, 16)}])
    engine.run(SimpleNamespace(apply=zero_layer))
    assert list(engine.updated_layers) == ["0.weight", "2.weight"]
    torch.testing.assert_close(input_means["2.weight"].flatten(), model[0].bias.tanh())


def test_one_regression_is_live_at_a_time(monkeypatch):
    live_grams, live_counts, concatenate = weakref.WeakValueDictionary(), [], torch.cat

    def count_and_concatenate(*args):
        live_counts.append(len(live_grams))
        return concatenate(*args)

    def track_gram(regression):
        live_grams[regression.layer.key] = regression.gram

    engine = ReconstructionEngine(build_network(3), None, [{0: torch.randn(20, 16)}])
    monkeypatch.setattr(torch, "cat", count_and_concatenate)
    engine.run(SimpleNamespace(apply=track_gram))
    assert len(engine.updated_layers) == 3
    assert set(live_counts) == {0}


@pytest.mark.parametrize("memory", [0, float("inf")])
def test_peak_memory_is_independent_of_depth(memory):
    batches = [{0: x} for x in torch.randn(2, 500, 16)]

    def measure_repair(depth):
        dense = build_network(depth)
        model = copy.deepcopy(dense)
        return measure_peak_bytes(
            lambda: ReconstructionEngine(model, dense, batches, memory=memory).run(MaskedRefit())
        )

    activation_bytes = batches[0][0].nbytes
    shallow_peak, deep_peak = measure_repair(3), measure_repair(12)
    assert shallow_peak > activation_bytes
    assert deep_peak < shallow_peak + activation_bytes


class PositionwiseNetwork(nn.Sequential):
    """Has few weights and large activations, so that a peak shows what depth adds to the latter."""

    def forward(self, x):
        return super().forward(x).mean(1)


@pytest.mark.parametrize("job", ["repair", "layerwise", "narrow"])
def test_peak_memory_of_a_whole_job_is_independent_of_depth(job, monkeypatch):
    monkeypatch.setattr("l1sel.reconstruction.joint.JOINT_PASSES", 2)
    monkeypatch.setattr("l1sel.reconstruction.engine.TARGET_POSITIONS", 500)
    monkeypatch.setattr("l1sel.pruning.unstructured.layerwise.MAX_ADMM_STEPS", 12)
    monkeypatch.setattr("l1sel.pruning.unstructured.layerwise.SALIENCY_DENSITIES", (0.5,))
    x = torch.randn(500, 16, 2)

    def measure_job(depth):
        dense = PositionwiseNetwork(*build_mlp(2, *[12] * depth, 2))
        if job == "repair":
            model = prune_copy(dense, 0.5, 0)
            return measure_peak_bytes(lambda: l1sel.repair(model, dense, x, memory_mb=0))
        return measure_peak_bytes(lambda: l1sel.make_pool(dense, x, 0.3, job, memory_mb=0))

    activation_bytes = 6 * x.nbytes
    shallow_peak, deep_peak = measure_job(3), measure_job(9)
    assert shallow_peak > activation_bytes
    assert deep_peak < shallow_peak + activation_bytes


@pytest.mark.parametrize(("has_activation", "memory"), [(False, float("inf")), (True, 0)])
def test_peak_memory_is_independent_of_the_sample_size(has_activation, memory, monkeypatch):
    monkeypatch.setattr(sampling, "MIN_CHUNK_VALUES", 1)
    # The input is far smaller than its patches, of which the sample consists.
    dense = nn.Sequential(nn.Conv1d(1, 1, 32), nn.ReLU() if has_activation else nn.Identity())

    def measure_repair(batch_count):
        batches = [{0: x} for x in torch.randn(batch_count, 1, 1, 531)]
        engine = ReconstructionEngine(copy.deepcopy(dense), dense, batches, memory=memory)
        return measure_peak_bytes(lambda: engine.run(MaskedRefit()))

    measure_repair(1)  # fills the cache of patch indices
    batch_sample_bytes = 500 * 32 * 4
    assert measure_repair(12) < measure_repair(4) + batch_sample_bytes


@pytest.mark.parametrize("is_tied", [False, True])
def test_logits_are_not_held_for_all_rows(is_tied, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(sampling, "MIN_CHUNK_VALUES", 1)
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        tie_word_embeddings=is_tied,
    )
    dense = transformers.LlamaForCausalLM(config).eval()

    def measure_repair(batch_count):
        batches = [{"input_ids": x} for x in torch.randint(1000, (batch_count, 125, 2))]
        return measure_peak_bytes(lambda: repair_layers(copy.deepcopy(dense), dense, batches))

    monkeypatch.setattr("l1sel.reconstruction.joint.JOINT_PASSES", 2)
    monkeypatch.setattr("l1sel.reconstruction.joint.JOINT_MAX_OUTPUT_VALUES", 500_000)
    batch_logit_bytes = 250 * 1000 * 4
    assert measure_repair(6) < measure_repair(3) + batch_logit_bytes


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 20), st.booleans())
def test_streamed_moments_equal_those_of_the_whole_sample(sizes, validation_count, centre):
    generator = torch.Generator().manual_seed(sum(sizes))
    x, y = (1 + torch.randn(2, sum(sizes), n, generator=generator).double() for n in (4, 3))
    equations = NormalEquations(y.mT @ x, validation_count, has_outputs=True)
    for chunk in zip(x.split(sizes, 1), y.split(sizes, 1), strict=True):
        equations.add_chunk(*chunk)
    means = tuple(each.mean(1, keepdim=True) * centre for each in (x, y))
    torch.testing.assert_close(equations.finalize(centre), means)
    for part, start in enumerate((0, validation_count)):
        inputs, outputs = (x - means[0])[:, start:], (y - means[1])[:, start:]
        count = inputs.shape[1]
        assert equations.counts[part] == count
        torch.testing.assert_close(equations.grams[part] * count, inputs.mT @ inputs)
        torch.testing.assert_close(equations.cross_moments[part] * count, outputs.mT @ inputs)


@pytest.mark.parametrize("is_narrowed", [False, True])
def test_chunks_on_disk_give_the_same_network_as_one_sample(is_narrowed, monkeypatch):
    dense, x = make_resnet_and_inputs()
    # With noise the Gram matrices are well conditioned, so the solver does not amplify rounding.
    dense, x = dense.double(), (x[:80] + torch.randn(80, 3, 8, 8)).double()
    (model,) = l1sel.make_pool(dense, x, 0.5, "narrow" if is_narrowed else "magnitude").values()
    batches = [{0: rows} for rows in x[x.mean((1, 2, 3)).argsort()].split(20)]
    whole, chunked = copy.deepcopy(model), copy.deepcopy(model)
    repair_layers(whole, dense, batches)
    monkeypatch.setattr(sampling, "MIN_CHUNK_VALUES", 1)
    repair_layers(chunked, dense, batches, memory=0)
    torch.testing.assert_close(chunked.state_dict(), whole.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("overwrites", [False, True])
def test_sensitivities_do_not_depend_on_the_memory(overwrites, monkeypatch):
    # The backward pass of Tanh reads its output, which an in-place ReLU overwrites.
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.ReLU(overwrites), nn.Linear(6, 3))
    batches, writes, write = [{0: torch.randn(30, 4)}], [], ScratchFile.write
    monkeypatch.setattr(ScratchFile, "write", lambda *args: writes.append(1) or write(*args))
    in_memory = compute_sensitivities(model, batches)
    assert not writes
    assert len(in_memory) == (0 if overwrites else 2)
    torch.testing.assert_close(compute_sensitivities(model, batches, 0), in_memory)
    assert writes


def test_the_simulated_device_rejects_mixed_operands_and_counts_bytes():
    with simulate_device() as memory:
        x = torch.ones(100).to(SIMULATED_DEVICE)
        assert (x.device, x.cpu().device) == (SIMULATED_DEVICE, torch.device("cpu"))
        with pytest.raises(AssertionError, match="two devices"):
            (x * 2).add(torch.ones(100))
    assert 800 <= memory.peak_bytes <= 1200


def make_device_case(name):
    """Return a function that runs job `name` with the given options, and returns a model."""
    if name == "gpt2":
        dense, data = build_tiny_transformer(name), make_token_batch(20, 6)
    elif name in ("narrowed", "joint"):
        dense, data = build_mlp(6, 12, 3), make_correlated_inputs(500, 6)
    else:
        dense, x = make_resnet_and_inputs(blocks=0)
        data = x[:20]
    dense = dense.double()
    if name == "layerwise":
        return lambda **options: l1sel.make_pool(dense, data, 0.5, name, **options)["layerwise-50"]
    (model,) = l1sel.make_pool(
        dense, data, 0.5, "narrow" if name == "narrowed" else "magnitude"
    ).values()
    if name == "statistics":
        model[1].running_mean += 10
    return lambda **options: l1sel.repair(
        model, None if name == "statistics" else dense, data, **options
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["resnet", "gpt2", "narrowed", "joint", "statistics", "layerwise"])
def test_another_device_gives_the_same_network(name, monkeypatch):
    monkeypatch.setattr("l1sel.reconstruction.joint.JOINT_PASSES", 3)
    monkeypatch.setattr("l1sel.pruning.unstructured.layerwise.MAX_ADMM_STEPS", 12)
    monkeypatch.setattr("l1sel.pruning.unstructured.layerwise.SALIENCY_DENSITIES", (0.5,))
    run_job = make_device_case(name)
    with simulate_device() as memory:
        actual = run_job(device=SIMULATED_DEVICE, memory_mb=0.05)
    assert memory.peak_bytes > 0
    assert not any(map(memory.contains, actual.state_dict().values()))
    torch.testing.assert_close(actual.state_dict(), run_job().state_dict())


def test_device_memory_is_independent_of_depth():
    x = torch.randn(20, 64)

    def measure_repair(depth):
        dense = build_network(depth, 64)
        with simulate_device() as memory:
            l1sel.repair(prune_copy(dense, 0.5, 0), dense, x, device=SIMULATED_DEVICE)
        return memory.peak_bytes

    weight_bytes = 64 * 64 * 4
    assert weight_bytes < measure_repair(5) < measure_repair(2) + weight_bytes
