import json
import os
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import l1sel
from l1sel.io.checkpoints import reading
from l1sel.options import Options
from l1sel.reporting.result import Selection
from tests.helpers.cli import run_cli
from tests.helpers.model_variants import OutputWrapper
from tests.helpers.pools import make_pool_and_data, mlp

MODEL = "--model tests.helpers.pools:mlp"
COMMON_ARGUMENTS = f"runs {MODEL} --data rows.npz"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    pool, (x, y) = make_pool_and_data(size=2)
    os.mkdir("runs")
    for name, model in pool.items():
        torch.save(model.state_dict(), f"runs/{name}.pt")
    np.savez("rows.npz", x=x, y=y)
    header = ",".join(["label", *"abcdefghij"])
    np.savetxt("rows.csv", np.c_[y, x], delimiter=",", header=header, comments="")
    return pool, (x, y)


def test_the_demo_picks_a_lightly_perturbed_network():
    run = run_cli("demo")
    assert run.exit_code == 0
    assert "Winner: noise 0.3" in run.output


def test_help_has_examples_and_does_not_import_torch():
    code = "import sys; sys.modules['torch'] = None; from l1sel.cli.app import app; app(['--help'])"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "l1sel select runs/ --model" in run.stdout
    assert "Exit codes" in run.stdout


def test_the_version_is_the_packages():
    assert (
        run_cli("--version").output
        == f"l1sel {l1sel.__version__}\n"
        == f"l1sel {version('l1sel')}\n"
    )


def test_select_has_every_option_of_the_function():
    text = run_cli("select --help").output
    flags = ["ray" if o.name == "backend" else o.name.replace("_", "-") for o in fields(Options)]
    assert [flag for flag in flags if f"--{flag}" not in text] == []


@pytest.mark.parametrize("data", ["rows.npz", "rows.csv --target label"])
def test_select_saves_what_the_function_returns(project, data):
    Path("local_factory.py").write_text("from tests.helpers.pools import mlp as build")
    run = run_cli(
        f"select runs --model local_factory:build --data {data} --out out --seed 3 --regrow"
    )
    assert run.exit_code == 0
    assert "Winner: best" in run.output
    expected = l1sel.select(*project, seed=3, regrow=True)
    torch.testing.assert_close(load_file("out/model.safetensors"), expected.model.state_dict())
    report = json.loads(Path("out/report.json").read_text())
    assert os.path.samefile(report["checkpoints"]["best"][0]["path"], "runs/best.pt")
    assert os.path.samefile(report["data"][0]["path"], data.split()[0])


def test_a_holdout_file_is_read_by_column_name(project):
    lines = Path("rows.csv").read_text().splitlines()
    Path("held.csv").write_text("\n".join(",".join(line.split(",")[::-1]) for line in lines))
    run = run_cli(
        f"select {COMMON_ARGUMENTS} --data rows.csv --target label --holdout held.csv --out out"
    )
    assert "10 input columns, in order: a, b, c" in run.output
    expected = l1sel.select(*project, holdout=project[1]).after.loss
    assert json.loads(Path("out/report.json").read_text())["after"]["loss"] == pytest.approx(
        expected
    )


def test_check_describes_each_candidate(project):
    nonzero = sum(int(layer.weight.count_nonzero()) for layer in project[0]["best"][::2])
    run = run_cli(f"check {COMMON_ARGUMENTS}")
    expected = ["best", "ok", "4", "16", "4", str(nonzero), f"{1 - nonzero / 688:.1%}"]
    assert (run.exit_code, run.output.splitlines()[2].split()) == (0, expected)


def test_a_failed_candidate_shows_in_the_exit_codes_and_stays_text(project):
    Path("runs/\x1b[2J.pt").touch()
    runs = [run_cli(f"check {COMMON_ARGUMENTS}"), run_cli(f"select {COMMON_ARGUMENTS}")]
    runs.append(run_cli("select runs/\x1b[2J.pt --model tests.helpers.pools:mlp --data rows.npz"))
    assert [run.exit_code for run in runs] == [1, 0, 1]
    assert all(r"\x1b[2J.pt: the file is cut off" in run.output for run in runs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("absent", "does not exist"),
        ("--model nets", "must be pkg.module:factory"),
        ("--model tests.helpers.pools:absent", "cannot be imported"),
        ("--model torch.nn:Linear", "failed: TypeError"),
        ("--data rows.csv", "needs --target"),
        ("--data rows.csv --target price", "no column is named 'price'"),
        ("--data other.npz", "must hold the arrays x and y"),
        ("--data objects.npz", "objects.npz: array 'x' has dtype object"),
        ("--data empty.npz", "empty.npz: File is not a zip"),
        ("--data damaged.npz", "damaged.npz: array 'x'"),
        ("--data huge.npz", "declares 4,000,000,000,000 bytes, and holds 0"),
        ("--export small.tflite", "must end in .onnx or .pt2"),
        ("--export other.pt2", "not marked as an export"),
        ("--max-bytes 2.5", "max_bytes must be a whole number"),
        ("--groups shop", "no array 'shop'"),
        ("--class-weight even", "'balanced' or comma-separated numbers"),
        ("--delta 2", "delta must be"),
        ("--device abacus", "device 'abacus' cannot be used"),
        ("--holdout absent", "a fraction or a file"),
        ("--out rows.npz/out", "is not a folder"),
        ("--out runs", "holds the candidates"),
    ],
)
def test_input_errors_are_reported_before_a_checkpoint_is_read(
    project, monkeypatch, change, message
):
    np.savez("other.npz", images=[1])
    np.savez("objects.npz", x=[{}], y=[1])
    Path("empty.npz").touch()
    Path("other.pt2").touch()
    np.savez_compressed("damaged.npz", x=project[1][0], y=project[1][1])
    with open("damaged.npz", "r+b") as file:
        file.seek(100)
        file.write(bytes(100))
    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open("y.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(member, header)
    with zipfile.ZipFile("huge.npz", "a") as archive:
        archive.writestr("x.npy", b"")
    monkeypatch.setattr(reading, "_read_pickle", lambda _: pytest.fail("read a checkpoint"))
    run = run_cli(f"select {COMMON_ARGUMENTS} {change}")
    assert run.exit_code == 2
    assert message in run.output


def test_a_failed_write_has_its_own_exit_code(project, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    run = run_cli(f"select {COMMON_ARGUMENTS} --out out")
    assert (run.exit_code, os.listdir("out")) == (3, [])
    assert "No space left" in run.output


@pytest.mark.parametrize("data", ["bare.npz", "bare.csv", "rows.csv --target label"])
def test_a_teacher_a_budget_and_a_front_need_no_labels(project, data):
    pool, (x, _) = project
    np.savez("bare.npz", x=x)
    header = "Readings\n" + ";".join("abcdefghij")
    np.savetxt("bare.csv", x, delimiter=";", header=header, comments="")
    options = "--teacher runs/best.pt --task classification --max-nonzero 20 --front"
    run = run_cli(f"select {COMMON_ARGUMENTS} --data {data} {options} --out out")
    assert "agreement with the teacher" in run.output
    expected = l1sel.select(
        pool, x, teacher=pool["best"], task="classification", max_nonzero=20, front=True
    )
    torch.testing.assert_close(load_file("out/model.safetensors"), expected.model.state_dict())
    files = [point["file"] for point in json.loads(Path("out/report.json").read_text())["front"]]
    assert len(files) == len(expected.front) > 1
    assert sorted(files) == sorted(path.name for path in Path("out").glob("*.safetensors"))


@pytest.mark.filterwarnings("default")
def test_prune_takes_a_pattern_in_place_of_a_sparsity(project):
    command = f"prune runs/best.pt {MODEL} --data rows.npz --method layerwise --out pruned"
    assert "give --sparsity, or --pattern" in run_cli(command).output
    assert "Warning: Left dense: '0'" in run_cli(f"{command} --pattern 2:4").output
    weight = load_file("pruned/layerwise-2of4.safetensors")["2.weight"]
    assert (weight.view(-1, 4) != 0).sum(1).max() == 2


def test_compress_saves_and_exports_what_the_function_returns(project):
    pool, (x, _) = project
    np.savez("bare.npz", x=x)
    command = f"compress runs/best.pt {MODEL} --data bare.npz --task classification"
    assert "give one goal" in run_cli(command).output
    run = run_cli(f"{command} --macs 0.6 --candidates 3 --out small --export small/net.pt2")
    assert run.exit_code == 0, run.output
    expected = l1sel.compress(pool["best"], x, macs=0.6, candidates=3, task="classification").model
    assert sum(layer.weight.numel() for layer in expected[::2]) <= 0.6 * 688
    torch.testing.assert_close(l1sel.Checkpoints("small", mlp)["model"](x), expected(x))
    torch.testing.assert_close(torch.export.load("small/net.pt2").module()(x), expected(x))


def test_select_repairs_against_the_dense_checkpoint(project):
    pool, data = project
    run = run_cli(f"select runs/net0.pt {MODEL} --data rows.npz --dense runs/best.pt --out out")
    assert run.exit_code == 0, run.output
    expected = l1sel.select([pool["net0"]], data, dense=pool["best"]).model
    assert not torch.equal(expected[0].weight, pool["net0"][0].weight)
    torch.testing.assert_close(load_file("out/model.safetensors"), expected.state_dict())


def build_untraceable():
    return OutputWrapper(mlp(), lambda z: z if z.sum() > 0 else -z)


def test_a_model_that_cannot_be_exported_is_rejected_before_the_run(project, monkeypatch):
    monkeypatch.setattr("l1sel.cli.select.select", lambda *_, **__: pytest.fail("ran"))
    run = run_cli(f"select {COMMON_ARGUMENTS} --model {__name__}:build_untraceable --export m.pt2")
    assert run.exit_code == 2
    assert "--export would fail after the run: torch.export cannot trace" in run.output


def test_a_failed_export_keeps_the_result(project, monkeypatch, tmp_path):
    def fail_export(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Selection, "export", fail_export)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    run = run_cli(f"select {COMMON_ARGUMENTS} --export m.pt2 --max-bytes 200e6")
    (directory,) = tmp_path.glob("l1sel-result-*")
    assert (run.exit_code, f"in {directory}" in run.output) == (3, True)
    assert json.loads((directory / "report.json").read_text())["winner"] == "best"
