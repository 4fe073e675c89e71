"""The CUDA solvers beside batched FISTA in torch, on synthetic data."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import l1sel
from bench.common.timing import measure_seconds, print_table
from tests.helpers.networks import prune_copy

MAX_OBJECTIVE_RATIO = 1 + 1e-5

Row = dict[str, str]
Solve = Callable[[int], Tensor]
Features = Callable[[int, int, int], tuple[Tensor, Tensor]]


def make_random_features(count: int, rows: int, outputs: int) -> tuple[Tensor, Tensor]:
    """Random ReLU layers on a shared latent, and noisy outputs of it. Well conditioned."""
    latent = torch.randn(rows, 32, device="cuda")
    z = latent @ torch.randn(32, outputs, device="cuda") * 3 / 32**0.5
    x = latent @ (torch.randn(count, 32, 64, device="cuda") / 32**0.5)
    return x.add_(0.5).relu_(), z + torch.randn_like(z)


def make_pruned_features(count: int, rows: int, outputs: int) -> tuple[Tensor, Tensor]:
    """What l1sel is for: the last hidden layer of one trained network, pruned to 50-80 %."""
    x, z = make_random_features(1, rows + 50_000, outputs)
    sizes = [(64, 128), (128, 128), (128, 64)]
    body = nn.Sequential(*(part for size in sizes for part in (nn.Linear(*size), nn.ReLU())))
    model = nn.Sequential(body, nn.Linear(64, outputs)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in rows + torch.randint(50_000, (500, 256), device="cuda"):
        optimizer.zero_grad()
        out, target = model(x[0, batch]), z[batch]
        loss = (
            nn.functional.cross_entropy(out, target.argmax(1)) if outputs > 1 else out.dist(target)
        )
        loss.backward()
        optimizer.step()
    body.requires_grad_(False)
    pool = (prune_copy(body, 0.5 + 0.1 * (seed % 4), seed, 0.3) for seed in range(count))
    return torch.stack([network(x[0, :rows]) for network in pool]), z[:rows]


def create_fista(
    gradient: Callable[[Tensor], Tensor], start: Tensor, step: Tensor, threshold: Tensor
) -> Solve:
    """Batched, with a restart for each problem. Ten iterations replay as one CUDA graph."""
    point, extrapolated, run = start.clone(), start.clone(), torch.zeros_like(step)

    def iterate() -> None:
        moved = torch.addcmul(extrapolated, step, gradient(extrapolated), value=-1)
        moved -= moved.clamp(-threshold, threshold)
        change = moved - point
        run.add_(1).mul_(((extrapolated - moved) * change).sum((1, 2), keepdim=True) <= 0)
        point.copy_(moved)
        torch.addcmul(moved, run / (run + 3), change, out=extrapolated)

    iterate()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            iterate()

    def solve(
        replay_count: int, _captured: object = iterate
    ) -> Tensor:  # the graph reads its tensors
        point.copy_(start), extrapolated.copy_(start), run.zero_()
        for _ in range(replay_count):
            graph.replay()
        return point

    return solve


def estimate_top_eigenvalue(gram: Tensor) -> Tensor:
    v = torch.ones_like(gram[..., :1])
    for _ in range(12):
        v = nn.functional.normalize(gram @ v, dim=1)
    return 1.02 * (v.mT @ gram @ v)


def compute_centered_gram(x: Tensor) -> tuple[Tensor, Tensor]:
    """In pieces of 10,000 rows, which keeps float32 accurate and the GPU full."""
    count, rows, width = x.shape
    mean, pieces = x.mean(1, keepdim=True), x.view(-1, 10_000, width)
    return (pieces.mT @ pieces).view(count, -1, width, width).sum(1) / rows - mean.mT @ mean, mean


def compare_with_fista(
    name: str, l1sel_seconds: float, setup: float, solve: Solve, error: Callable[[int], float]
) -> Row:
    """Give FISTA the fewest steps, to within a tenth, that bring every problem close enough."""
    replay_count = 1
    while (excess := error(replay_count)) > MAX_OBJECTIVE_RATIO:
        if replay_count > 250:
            peer_name = f"FISTA, still {excess - 1:.0e} off after {10 * replay_count:,} steps"
            return format_row(
                name,
                l1sel_seconds,
                peer_name,
                setup + measure_seconds(lambda replay_count=replay_count: solve(replay_count))[0],
            )
        replay_count *= 2
    low = replay_count // 2
    while replay_count - low > max(1, replay_count // 10):
        middle = (low + replay_count) // 2
        low, replay_count = (
            (low, middle) if error(middle) <= MAX_OBJECTIVE_RATIO else (middle, replay_count)
        )
    return format_row(
        name,
        l1sel_seconds,
        f"FISTA, {10 * replay_count:,} steps",
        setup + measure_seconds(lambda: solve(replay_count))[0],
    )


def compute_objectives(
    x: Tensor, y: Tensor, penalty: float, weight: Tensor, bias: Tensor
) -> Tensor:
    parts = []
    for f, w, b in zip(x.split(50), weight.split(50), bias.split(50), strict=True):
        z = w.double() @ f.double().mT + b[..., None]
        if y.is_floating_point():
            parts.append((z[:, 0] - y).square().mean(1))
        else:
            parts.append(-z.log_softmax(1).gather(1, y.expand(len(z), 1, -1)).mean((1, 2)))
    return torch.cat(parts) + penalty * weight.double().abs().sum((1, 2))


def format_row(name: str, l1sel_seconds: float, peer_name: str, peer: float) -> Row:
    times = {
        "l1sel ms": f"{1e3 * l1sel_seconds:,.1f}",
        "against": peer_name,
        "its ms": f"{1e3 * peer:,.1f}",
    }
    return {"work": name, **times, "ratio": f"{peer / l1sel_seconds:.2f}x"}


def measure_multinomial(features: Features, count: int, rows: int) -> Row:
    x, z = features(count, rows, 10)
    y, penalty = z.argmax(1), 0.1 / rows**0.5
    l1sel.multinomial(x, y, penalty)
    l1sel_seconds, fits = measure_seconds(lambda: l1sel.multinomial(x, y, penalty))
    optimum = compute_objectives(x, y, penalty, fits.weight, fits.bias)
    assert fits.converged.all()

    def prepare() -> tuple[Tensor, Tensor, Tensor]:
        gram, mean = compute_centered_gram(x)
        # Padded to a multiple of four columns, which the matrix products prefer.
        extended = nn.functional.pad(x - mean, (0, 4))
        extended[..., 64] = 1
        return extended, mean, estimate_top_eigenvalue(gram).clamp(min=1)

    setup, (extended, mean, largest) = measure_seconds(prepare)
    pieces = extended.view(count, -1, 10_000, 68)
    target = (nn.functional.one_hot(y.view(-1, 10_000), 10).mT.float() @ pieces).sum(1) / rows

    def gradient(w: Tensor) -> Tensor:
        probabilities = (w[:, None] @ pieces.mT).softmax(2)
        return torch.add(-target, (probabilities @ pieces).sum(1), alpha=1 / rows)

    def create_solver(step_multiple: float) -> tuple[Solve, Callable[[int], float]]:
        step = 2 * step_multiple / largest
        threshold = step * penalty * (torch.arange(68, device="cuda") < 64)
        solve = create_fista(gradient, torch.zeros_like(target), step, threshold)

        def error(replay_count: int) -> float:
            w = solve(replay_count)
            bias = w[..., 64] - (w[..., :64] * mean).sum(2)
            ratio = compute_objectives(x, y, penalty, w[..., :64], bias) / optimum
            return float(ratio.nan_to_num(torch.inf).max())

        return solve, error

    # A fitted head has less curvature than the safe step allows for, so the peer gets the best of
    # several longer steps, tuned for free.
    solve, error = min(map(create_solver, (1, 2, 4, 8)), key=lambda each: each[1](30))
    name = f"{count:,} multinomial, n = {rows:,}, {features.__name__.split('_')[1]} features"
    return compare_with_fista(name, l1sel_seconds, setup, solve, error)


def measure_lasso(features: Features, count: int, rows: int) -> list[Row]:
    x, z = features(count, rows, 1)
    y, penalty = z[:, 0], 0.1 * float(z.std()) / rows**0.5
    l1sel.lasso(x, y, penalty)
    l1sel_seconds, fits = measure_seconds(lambda: l1sel.lasso(x, y, penalty))
    optimum = compute_objectives(x, y, penalty, fits.weight, fits.bias)
    assert fits.converged.all()

    def prepare() -> tuple[Tensor, ...]:
        gram, mean = compute_centered_gram(x)
        return (
            2 * gram,
            mean,
            (2 * (y - y.mean()) / rows)[None, None] @ x,
            estimate_top_eigenvalue(2 * gram),
        )

    setup, (hessian, mean, pull, largest) = measure_seconds(prepare)
    solve = create_fista(
        lambda w: torch.baddbmm(pull, w, hessian, beta=-1), 0 * pull, 1 / largest, penalty / largest
    )

    def error(replay_count: int) -> float:
        w = solve(replay_count)
        return float(
            (compute_objectives(x, y, penalty, w, y.mean() - (w * mean).sum(2)) / optimum).max()
        )

    name = f"{count:,} Lasso, n = {rows:,}, {features.__name__.split('_')[1]} features"
    reading = format_row(
        name, l1sel_seconds, "reading the features once", measure_seconds(x.sum)[0]
    )
    return [compare_with_fista(name, l1sel_seconds, setup, solve, error), reading]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    cases = [(make_pruned_features, 1000, 10_000), (make_random_features, 1000, 10_000)]
    cases.append((make_pruned_features, 2, 1_000_000))
    print_table(
        [row for case in cases for row in (measure_multinomial(*case), *measure_lasso(*case))]
    )
