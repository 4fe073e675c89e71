"""`select`, `repair` and `compress` on a GPU, with networks trained on synthetic images."""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import l1sel
from bench.common.timing import measure_seconds, print_table
from tests.helpers.networks import MLPNet, ResNet20, prune_copy

ROW_COUNT = 10_000
SCORE_NOISE = 0.3  # on the logarithm of each weight's magnitude, which gives near-tied candidates
SEED_COUNT = 3

Data = tuple[Tensor, Tensor]


def make_images(shape: tuple[int, int, int], row_count: int, contrast: float) -> Data:
    """Return images that mix a smooth pattern for each of ten classes with smooth noise."""

    def draw_smooth(count: int) -> Tensor:
        coarse = torch.randn(count, shape[0], 8, 8, device="cuda")
        return nn.functional.interpolate(coarse, shape[1:], mode="bicubic")

    labels = torch.randint(10, (row_count,), device="cuda")
    return contrast * draw_smooth(10)[labels] + 0.5 * draw_smooth(row_count), labels


def train_network(
    model: nn.Module, shape: tuple[int, int, int], contrast: float
) -> tuple[nn.Module, Data, Data]:
    """Return the trained model, and two sets of rows that it was not trained on."""
    images, labels = make_images(shape, 7 * ROW_COUNT, contrast)
    optimizer = torch.optim.Adam(model.cuda().parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count := 500)
    for batch in torch.randint(2 * ROW_COUNT, len(labels), (step_count, 256), device="cuda"):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    optimizer.zero_grad()
    selection, test, *_ = zip(images.split(ROW_COUNT), labels.split(ROW_COUNT), strict=True)
    return model.eval(), selection, test


@torch.inference_mode()
def compute_losses(pool: list[nn.Module], data: Data, batch_size: int) -> Tensor:
    """The peer: return each candidate's mean loss. The host waits for the device only once."""
    batches = list(zip(*(part.split(batch_size) for part in data), strict=True))
    losses = [nn.functional.cross_entropy(model(x), y) for model in pool for x, y in batches]
    return torch.stack(losses).view(len(pool), -1).mean(1).cpu()


def time_loop(pool: list[nn.Module], data: Data, tf32: bool) -> tuple[float, Tensor]:
    """Return the loop's seconds at its best batch size and memory layout, and its losses."""

    def prepare_loop(
        models: list[nn.Module], batch_size: int, layout: torch.memory_format
    ) -> Callable[[], Tensor]:
        models = [copy.deepcopy(model).to(memory_format=layout) for model in models]
        inputs = data[0].contiguous(memory_format=layout)
        return partial(compute_losses, models, (inputs, data[1]), batch_size)

    def time_setting(setting: tuple[int, torch.memory_format]) -> float:
        (loop := prepare_loop(pool[:1], *setting))()
        return measure_seconds(loop, 0.1)[0]

    layouts = torch.contiguous_format, torch.channels_last
    settings = [(size, layout) for size in (1000, 2500, ROW_COUNT) for layout in layouts]
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=tf32):
        return measure_seconds(prepare_loop(pool, *min(settings, key=time_setting)))


def compare_selection(dense: nn.Module, data: Data, size: int, sparsity: float) -> None:
    pool = [prune_copy(dense, sparsity, seed, SCORE_NOISE) for seed in range(size)]
    loop_seconds, losses = time_loop(pool, data, tf32=False)
    has_convolutions = any(isinstance(module, nn.Conv2d) for module in dense.modules())
    tf32_seconds = time_loop(pool, data, tf32=True)[0] if has_convolutions else loop_seconds
    rows = []
    for refit in (False, True):
        select = partial(l1sel.select, pool, data, refit=refit)
        first_seconds = measure_seconds(partial(select, seed=SEED_COUNT), 1e-9)[0]
        runs = [measure_seconds(partial(select, seed=seed), 1e-9) for seed in range(SEED_COUNT)]
        seconds = statistics.mean(seconds for seconds, _ in runs)
        fraction = statistics.mean(r.candidate_rows / (size * r.rows) for _, r in runs)
        excess = max(float(losses[result.winner] / losses.min()) - 1 for _, result in runs)
        rows.append(
            {
                "pool": f"{size:,} {type(dense).__name__}s, refit={refit}",
                "l1sel s": f"{seconds:.3f}",
                "first call s": f"{first_seconds:.3f}",
                "loop s": f"{loop_seconds:.3f}",
                "ratio": f"{loop_seconds / seconds:.2f}x",
                "ratio to a TF32 loop": f"{tf32_seconds / seconds:.2f}x",
                "evaluations": f"{fraction:.1%}",
                "winner's excess loss": "" if refit else f"{excess:.2%}",
            }
        )
    print_table(rows)


@torch.inference_mode()
def format_accuracy(model: nn.Module, data: Data) -> str:
    return f"{float((model(data[0]).argmax(1) == data[1]).float().mean()):.1%}"


def time_compression(dense: nn.Module, data: Data, test: Data) -> None:
    inputs, sparse = data[0][:2000], prune_copy(dense, 0.8, 0, 0.0)
    jobs: dict[str, tuple[nn.Module, Callable[[], nn.Module]]] = {
        "repair at 80 % sparsity": (sparse, lambda: l1sel.repair(sparse, dense, inputs)),
        "compress(macs=0.5)": (dense, lambda: l1sel.compress(dense, inputs, macs=0.5).model),
        "compress(sparsity=0.9)": (
            dense,
            lambda: l1sel.compress(dense, inputs, sparsity=0.9).model,
        ),
    }
    rows = []
    for name, (given, job) in jobs.items():
        seconds, model = measure_seconds(job, 1e-9)
        accuracy = f"{format_accuracy(given, test)} to {format_accuracy(model, test)}"
        rows.append({"ResNet20, 2,000 rows": name, "s": f"{seconds:.1f}", "accuracy": accuracy})
    print_table(rows)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    mlpnet, data, test = train_network(MLPNet(), (1, 28, 28), contrast=0.3)
    print("MLPNet's accuracy is", format_accuracy(mlpnet, test))
    compare_selection(mlpnet, data, 1000, 0.7)
    resnet, data, test = train_network(ResNet20(), (3, 32, 32), contrast=0.2)
    print("ResNet20's accuracy is", format_accuracy(resnet, test))
    compare_selection(resnet, data, 300, 0.5)
    time_compression(resnet, data, test)
