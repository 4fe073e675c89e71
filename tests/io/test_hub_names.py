"""A model's name on Hugging Face in place of a path. The hub is replaced by a directory."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects

import l1sel
from l1sel.cli.arguments import ReadOptions
from l1sel.cli.networks import ModelLoader
from l1sel.io.staging import list_files
from tests.helpers.huggingface_models import build_bert, build_vit, write_sentence_encoder


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Serve the directories under "hub", and return the list of requested names."""
    names = []

    def download_snapshot(name, **patterns):
        names.append(name)
        source, snapshot = tmp_path / "hub" / name, tmp_path / "cache" / name
        if not source.is_dir():
            raise LookupError("404 Client Error\nMore details")
        for file in filter_repo_objects(list_files(source), **patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.chdir(tmp_path)
    return names


def test_a_name_downloads_one_copy_of_the_weights_and_no_code(requests):
    model = build_bert().bert
    source = write_sentence_encoder(model, Path("hub/owner/net"))
    expected_files = list_files(source)
    (source / "onnx").mkdir()
    for name in ("pytorch_model.bin", "own.py", "onnx/model.onnx", "onnx/config.json"):
        (source / name).touch()
    build_vit().save_pretrained("local")
    pool = l1sel.Checkpoints(["local", "owner/net"])
    assert list(pool) == ["local", "owner/net"]
    torch.testing.assert_close(pool["owner/net"].state_dict(), model.state_dict())
    assert list_files(Path("cache/owner/net")) == expected_files


def test_a_named_reference_is_built_from_its_own_config(requests):
    (model := build_vit()).save_pretrained("hub/owner/net", max_shard_size="9KB")
    build_bert().save_pretrained("local")
    options = ReadOptions(model="tests.helpers.huggingface_models:build_bert")
    loader = ModelLoader([Path("local")], options)
    teacher = loader.load_reference("--teacher", Path("owner/net"), None, None)
    torch.testing.assert_close(teacher.state_dict(), model.state_dict())


def test_a_pickle_is_downloaded_only_if_it_cannot_run(requests):
    model = build_bert()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("hub/owner/net")
    torch.save(model.state_dict(), "hub/owner/net/pytorch_model.bin")
    pool = l1sel.Checkpoints("owner/net")
    torch.testing.assert_close(pool["owner/net"].state_dict(), model.state_dict())
    with pytest.raises(ValueError, match=r"has no model\.safetensors, which trust=True requires"):
        l1sel.Checkpoints("owner/net", trust=True)


@pytest.mark.parametrize("path", ["runs/bset", "rusn", "./a/b", "a/b/", "a/b.pt", "a/b/c", "~/b"])
def test_a_mistyped_path_makes_no_request(requests, path):
    Path("runs").mkdir()
    with pytest.raises(FileNotFoundError, match=f"^no such file or directory: {path}"):
        l1sel.Checkpoints(["owner/net", path])
    assert not requests


def test_an_unknown_name_is_reported_as_both_a_path_and_a_name(requests):
    with pytest.raises(FileNotFoundError, match=r"directory: rusn/best, and Hugging .*Error\)$"):
        l1sel.Checkpoints("rusn/best")
