"""Pools and data that do not fit in memory."""

import gc
import os
import weakref
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import l1sel
from l1sel.data.rows import read_rows
from l1sel.io import npz
from l1sel.utils import limits, store
from l1sel.utils.scratch import ScratchFile
from tests.helpers.file_limits import limit_file_size
from tests.helpers.marks import not_emulated
from tests.helpers.pools import assert_same_run, make_pool_and_data, mlp, prune_at_random, save_pool


@pytest.mark.parametrize("method", ["race", "paper"])
@not_emulated
def test_batching_and_spilling_do_not_change_the_result(device, tmp_path, monkeypatch, method):
    pool, data = make_pool_and_data()
    files = l1sel.Checkpoints(save_pool(pool, tmp_path), mlp)
    options = {"method": method, "device": device}
    expected, reads = l1sel.select(files, data, **options), []
    monkeypatch.setattr("l1sel.data.sample.BLOCK_BYTES", 8000)
    monkeypatch.setattr(
        store.TensorSlot, "read", lambda s, read=store.TensorSlot.read: reads.append(1) or read(s)
    )
    assert_same_run(l1sel.select(files, data, memory_mb=0, **options), expected)
    assert reads


def test_only_one_batch_of_models_is_in_memory_at_a_time():
    pool, data = make_pool_and_data(size=60)
    alive, alive_counts = weakref.WeakSet(), []

    class LazyPool(Mapping):
        __iter__, __len__ = pool.__iter__, pool.__len__

        def __getitem__(self, key):
            alive.add(model := prune_at_random(pool[key], 0))
            alive_counts.append(len(alive))
            return model

    gc.disable()  # reference counting alone must free the models
    try:
        assert l1sel.select(LazyPool(), data, memory_mb=0.2).winner == "best"
    finally:
        gc.enable()
    assert max(alive_counts) < 20


def test_a_loader_over_the_budget_round_trips_through_disk():
    batches = [
        ({"a": torch.randn(5, length), "b": torch.randn(5, 2).bfloat16()}, torch.arange(5))
        for length in [3, 4, 3, 7, 4, 3] * 5
    ]
    for kept, spilled in zip(
        *(read_rows(iter(batches), memory=m).buckets for m in (1e9, 900)), strict=True
    ):
        torch.testing.assert_close(vars(spilled), vars(kept), atol=0, rtol=0)
        assert not spilled.inputs["a"].untyped_storage().resizable()  # it is memory-mapped
    pool, data = make_pool_and_data()
    loader = DataLoader(TensorDataset(*data), 50)
    assert_same_run(l1sel.select(pool, loader, memory_mb=0.01), l1sel.select(pool, data))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_archive_is_mapped(tmp_path, monkeypatch, order, save):
    x = np.asarray(np.random.default_rng(0).normal(size=(50, 3, 4)), order=order)
    save(tmp_path / "rows.npz", x=x, y=np.arange(50))
    monkeypatch.setattr(npz, "MAX_IN_MEMORY_BYTES", 100)
    with (tmp_path / "rows.npz").open("rb") as file:
        read = npz.NpzArchive(file)["x"]
    np.testing.assert_array_equal(read, x)
    assert not read.flags.owndata


def test_a_job_that_exceeds_the_memory_is_rejected_before_the_race(monkeypatch):
    rows = []
    model = nn.Sequential(nn.Linear(1, 20_000), nn.Linear(20_000, 1))
    model.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    monkeypatch.setattr(limits, "get_memory_capacity", lambda _: 16e9)
    with pytest.raises(ValueError, match=r"on 900,000 rows needs [\d,.]+ GB, and cpu has 16.0 GB"):
        l1sel.select([model], (torch.randn(10**6, 1), torch.randn(10**6)))
    assert sum(rows) < 20


def test_a_full_temporary_directory_raises_os_error():
    with limit_file_size(20_000), pytest.raises(OSError, match=r"temporary directory.*TMPDIR"):
        l1sel.select(*make_pool_and_data(), memory_mb=0)


def test_a_file_that_changes_between_epochs_fails(tmp_path):
    pool, data = make_pool_and_data()
    directory = save_pool(pool, tmp_path)

    class FileReplacer(nn.Sequential):
        def forward(self, x):
            if len(x) > 100:
                save_file(pool["net0"].state_dict(), directory / "new")
                os.replace(directory / "new", directory / "best.safetensors")
            return super().forward(x)

    result = l1sel.select(
        l1sel.Checkpoints(directory, lambda: FileReplacer(*mlp())), data, memory_mb=0
    )
    assert "changed during the run" in result.candidates["best"].reason


def test_models_that_differ_in_a_setting_do_not_share_a_head():
    class TwoHeads(nn.Module):
        def __init__(self, left):
            super().__init__()
            self.left, self.a, self.b = left, nn.Linear(10, 4), nn.Linear(10, 4)

        def forward(self, x):
            return self.a(x) if self.left else self.b(x)

    result = l1sel.select([TwoHeads(True), TwoHeads(False)], make_pool_and_data()[1])
    assert {record.status for record in result.candidates.values()} == {"winner", "finalist"}


@pytest.mark.parametrize("layer", [0, 4])
def test_a_broken_checkpoint_in_a_shared_module_fails_alone(tmp_path, monkeypatch, layer):
    pool, data = make_pool_and_data(size=8)
    pool["net6"][layer].weight.data[0, 0] = torch.nan
    files = l1sel.Checkpoints(save_pool(pool, tmp_path), mlp)
    built, build = [], files.build_model
    monkeypatch.setattr(
        files, "build_model", lambda key, state: built.append(key) or build(key, state)
    )
    result = l1sel.select(files, data)
    assert "net6" not in built
    assert "NaN" in result.candidates["net6"].reason
    assert [key for key, record in result.candidates.items() if record.reason] == ["net6"]
    assert_same_run(result, l1sel.select(pool, data))


@pytest.mark.parametrize("caching", [False, True])
def test_checkpoints_share_one_module_unless_it_caches_weights(tmp_path, monkeypatch, caching):
    class WeightCacher(nn.Sequential):
        def forward(self, x):
            if not (caching and "first" in vars(self)):
                self.first = self[0].weight.detach().clone()
            return self[4](self[3](self[2](self[1](x @ self.first.T + self[0].bias))))

    pool, data = make_pool_and_data(size=20)
    files = l1sel.Checkpoints(save_pool(pool, tmp_path), lambda: WeightCacher(*mlp()))
    built, build = [], files.build_model
    monkeypatch.setattr(
        files, "build_model", lambda key, state: built.append(key) or build(key, state)
    )
    assert_same_run(l1sel.select(files, data), l1sel.select(pool, data))
    assert (len(built) > 20) == caching


def test_a_spilled_tensor_survives_short_reads():
    """The system reads at most 2 GiB in a call, and this file at most 1,000 bytes."""

    class ShortReads:
        def __init__(self, file):
            self.file, self.seek = file, file.seek

        def readinto(self, buffer):
            return self.file.readinto(buffer[:1000])

    scratch, tensor = ScratchFile(), torch.randn(70, 33)
    slot = scratch.write([tensor])
    scratch.file = ShortReads(scratch.file)
    assert torch.equal(slot.read(), tensor)
    scratch.file.file.truncate(5000)
    with pytest.raises(OSError, match="ends early"):
        slot.read()
