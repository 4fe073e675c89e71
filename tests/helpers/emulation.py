"""Builds the CUDA kernels for the host (see emulator/), and routes CPU tensors to them."""

import functools
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pybind11

ROOT = Path(__file__).parents[2]

# (warp size, block size). The small shape is fast and has many more edge tiles.
SMALL_SHAPE, REAL_SHAPE = (4, 12), (32, 256)


@functools.cache
def build_kernels(warp_size, block_size):
    """Compile the kernels unless build/emulator has them, and return the extension module."""
    sources = sorted([*ROOT.glob("csrc/**/*.*"), *ROOT.glob("tests/emulator/**/*.*")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    library = ROOT / "build" / "emulator" / f"{digest}-{warp_size}-{block_size}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = library.with_suffix(
            f".{os.getpid()}"
        )  # another worker may be building it too
        includes = ["tests/emulator", "csrc", pybind11.get_include(), sysconfig.get_path("include")]
        command = (
            "c++ -std=c++17 -O2 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing "
            f"-U_FORTIFY_SOURCE -DEMULATED_WARP={warp_size} -DEMULATED_BLOCK={block_size} "
            "-x c++ csrc/cuda/kernels.cu csrc/bindings/cuda.cpp"
        )
        arguments = [*command.split(), *(f"-I{path}" for path in includes), "-o", temporary_path]
        subprocess.run(arguments, cwd=ROOT, check=True)
        temporary_path.replace(library)
    spec = importlib.util.spec_from_file_location(f"emulated_{warp_size}._cuda", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def install_kernels(monkeypatch, shape):
    """Route solver calls to kernels emulated with `shape`, and return the kernels' module."""
    import torch

    from l1sel.solvers import backends, gpu

    kernels = build_kernels(*shape)
    monkeypatch.setattr(backends, "load_kernels", lambda device: kernels)
    # A float with all bits set is NaN, which exposes reads of uninitialised workspace.
    monkeypatch.setattr(
        gpu, "allocate_workspace", lambda size, _: torch.full((size,), 255, dtype=torch.uint8)
    )
    return kernels


if __name__ == "__main__":  # builds ahead of the tests, even before l1sel is installed
    for shape in SMALL_SHAPE, REAL_SHAPE:
        build_kernels(*shape)
