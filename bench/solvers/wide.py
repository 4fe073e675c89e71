"""Wide heads: the solver against FISTA, its peak memory, and `select` under its defaults."""

import argparse
import ctypes
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

import l1sel
from bench.common.timing import (
    measure_seconds,
    print_table,
    read_peak_bytes,
    run_in_new_process,
)
from l1sel.solvers.backends import solve_batch
from l1sel.solvers.batch import Batch
from tests.helpers.networks import extract_features, prune_copy
from tests.helpers.peer_solvers import solve_wide_fista

ROW_COUNT, POOL_SIZE = 5000, 12
GAP = 1e-5
SHAPES = [(512, 1000), (768, 2)]


@torch.no_grad()
def make_network_and_data(
    width: int, class_count: int, row_count: int
) -> tuple[nn.Module, Tensor, Tensor]:
    """Return a random ReLU layer with a linear discriminant head, and rows of Gaussian clusters."""
    torch.manual_seed(0)
    centres = torch.randn(class_count, 128) * (0.45 if class_count > 2 else 0.2)
    model = nn.Sequential(nn.Linear(128, width), nn.ReLU(), nn.Linear(width, class_count))

    def draw_rows(count: int) -> tuple[Tensor, Tensor]:
        y = torch.randint(class_count, (count,))
        return centres[y] + torch.randn(count, 128), y

    sums, squares = torch.zeros(class_count, width), torch.zeros(width, width)
    counts = torch.zeros(class_count, 1)
    for _ in range(50):
        x, y = draw_rows(2000)
        features = model[:2](x)
        sums.index_add_(0, y, features)
        counts.index_add_(0, y, torch.ones(len(y), 1))
        squares += features.T @ features
    means = sums / counts
    covariance = (squares - means.T @ sums) / counts.sum()
    weight = torch.linalg.solve(covariance, (means - means.mean(0)).T).T
    model[2].weight.copy_(weight)
    model[2].bias.copy_(-(weight * (means + means.mean(0))).sum(1) / 2)
    return model.eval(), *draw_rows(row_count)


def make_synthetic_problem(
    row_count: int, width: int = 2048, class_count: int = 1000
) -> tuple[Tensor, ...]:
    """Return ReLU features, labels sampled from a head, and that head perturbed and pruned."""
    torch.manual_seed(0)
    latent = torch.randn(row_count, width // 4) * torch.arange(1.0, width // 4 + 1) ** -0.4
    x, weight = (latent @ torch.randn(width // 4, width)).relu_(), torch.randn(class_count, width)
    logits = (x - x.mean(0)) @ weight.T
    scale = 7 / logits.std()
    y = torch.multinomial((logits * scale).softmax(1), 1)[:, 0]
    weight = scale * (0.9 * weight + 0.3 * torch.randn_like(weight))
    weight *= torch.rand_like(weight) < 0.8
    return x, y, weight, -weight @ x.mean(0)


def load_resnet18_problem(data_directory: Path) -> tuple[Tensor, ...]:
    """Return features, labels and head of ResNet-18 pruned by magnitude to 35 %, on 600 photos."""
    from bench.common.pretrained import load_photos, load_resnet18

    model, (x, y) = prune_copy(load_resnet18(), 0.35, 0, 0.1), load_photos(data_directory)
    return (
        extract_features(model, x, 16).clone(),
        y,
        model.fc.weight.detach(),
        model.fc.bias.detach(),
    )


def make_batch(
    x: Tensor, y: Tensor, weight: Tensor, bias: Tensor, pull: float, gap: float
) -> Batch:
    """Return the problem that `select` solves, or with `pull=0` that of `multinomial`."""
    batch = Batch([x[None]], y, True, len(weight), 0.01 / max(1, pull) / len(y) ** 0.5, True)
    batch.resolution, batch.pull, batch.tolerance = 1e-6, pull / len(y), gap
    if pull:
        batch.mask, batch.anchor = weight[None] != 0, (weight[None], bias[None])
    return batch


def measure_memory_ratio(problem: tuple[Tensor, ...], pull: float, gap: float) -> float:
    """Return the growth of peak memory in a fit, divided by the bytes of features and head."""
    x, y, weight, bias = problem
    batch = make_batch(*problem, pull, gap)
    solve_batch(replace(make_batch(x[:9], y[:9], weight, bias, pull, gap), max_iterations=1))
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read_peak_bytes()
    solve_batch(batch)
    return (read_peak_bytes() - before) / (x.nbytes + weight.nbytes)


def measure_solver(
    name: str, problem: tuple[Tensor, ...], pull: float, gap: float
) -> dict[str, str]:
    x, y, weight, bias = problem
    batch = make_batch(*problem, pull, gap)
    seconds, fit = measure_seconds(lambda: solve_batch(batch))
    assert fit.gap[0] <= batch.tolerance

    scale, centre = torch.std_mean(x, 0, correction=0)
    x = torch.cat([((x - centre) / scale).nan_to_num_(0), torch.ones(len(x), 1)], 1)
    anchor = torch.cat([weight * scale, (bias + weight @ centre)[:, None]], 1) * bool(pull)
    mask = nn.functional.pad(((weight != 0) | (not pull)).float(), (0, 1), value=1)
    peer_arguments = x, y, batch.penalty, batch.pull, anchor, mask
    stop_at, timeout = float(fit.objective[0]) * (1 + gap), max(5.0, 2.5 * seconds)
    peer_seconds, reached = measure_seconds(
        lambda: solve_wide_fista(*peer_arguments, stop_at=stop_at, timeout=timeout)
    )
    prefix = "" if reached <= stop_at else "over "
    return {
        "head": name,
        "n": f"{len(y):,}",
        "pull": f"{pull:g}",
        "l1sel s": f"{seconds:.3g}",
        "passes": f"{fit.iterations[0]:.0f}",
        "FISTA s": f"{prefix}{peer_seconds:.3g}",
        "ratio": f"{prefix}{peer_seconds / seconds:.1f}x",
        "FISTA's error": f"{reached / float(fit.objective[0]) - 1:.0e}",
    }


@torch.no_grad()
def measure_select(width: int, class_count: int) -> dict[str, str]:
    dense, x, y = make_network_and_data(width, class_count, 2 * ROW_COUNT)
    pool = [
        nn.Sequential(prune_copy(dense[0], 0.1 + 0.04 * i, i), *dense[1:]) for i in range(POOL_SIZE)
    ]
    before, start = read_peak_bytes(), time.perf_counter()
    result = l1sel.select(
        pool, (x[:ROW_COUNT], y[:ROW_COUNT]), holdout=(x[ROW_COUNT:], y[ROW_COUNT:])
    )
    seconds = time.perf_counter() - start
    peak_growth = read_peak_bytes() - before
    return {
        "head": f"{width} x {class_count}",
        "select s": f"{seconds:.3g}",
        "candidate-rows": f"{result.candidate_rows / (POOL_SIZE * ROW_COUNT):.0%}",
        "accuracy": f"{result.before.accuracy:.1%} to {result.after.accuracy:.1%}",
        "loss": f"{result.before.loss:.3f} to {result.after.loss:.3f}",
        "peak grew by MB": f"{peak_growth / 1e6:.0f}",
        "features and logits MB": f"{4 * ROW_COUNT * (width + class_count) / 1e6:.0f}",
    }


def measure_solvers(data_directory: Path) -> list[dict[str, str]]:
    # Fresh pages would cost FISTA more than its arithmetic, so let malloc keep what is freed.
    ctypes.CDLL(None).mallopt(-4, 0), ctypes.CDLL(None).mallopt(-1, 2**31 - 1)
    problems = [
        ("2,048 x 1,000", make_synthetic_problem(1000), (30, 3, 0)),
        ("2,048 x 1,000", make_synthetic_problem(10_000), (30,)),
        ("ResNet-18", load_resnet18_problem(data_directory), (300, 30, 3, 0.3)),
    ]
    return [
        measure_solver(name, problem, pull, GAP)
        for name, problem, pulls in problems
        for pull in pulls
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["memory", "select"])
    if parser.parse_args().part == "select":
        return print_table([run_in_new_process(measure_select, *shape) for shape in SHAPES])
    problem = make_synthetic_problem(1000)
    ratios = {pull: measure_memory_ratio(problem, pull, GAP) for pull in (30, 3, 0)}
    print_table([{f"pull {pull}": f"{ratio:.1f}x" for pull, ratio in ratios.items()}])


if __name__ == "__main__":
    main()
