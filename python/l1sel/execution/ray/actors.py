"""Starts and stops the Ray actors of a run."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
import torch

logger = logging.getLogger(__name__)

MAX_RESTARTS = 5  # of one worker; more would mean that a candidate crashes it
FIRST_WORKER_TIMEOUT = (
    600  # seconds for the first worker: an autoscaler may have to start a machine
)
OTHER_WORKERS_TIMEOUT = 30  # seconds for the other workers, once the first is up


def require_cluster() -> None:
    """Raise ValueError unless this process is connected to a cluster."""
    if not ray.is_initialized():
        raise ValueError(
            "backend='ray' runs on the cluster that you connect to: call ray.init first"
        )


@contextmanager
def start_actors(
    worker_class: type, device: torch.device | str | None, workers: int | None
) -> Iterator[list[Any]]:
    """Yield running actors of `worker_class`, which must have `get_device_type()`.

    There is one for each GPU that torch can use, or else for each CPU, up to `workers`.
    """
    require_cluster()
    device_type = None if device is None else torch.device(device).type
    if device_type not in (None, "cpu", "cuda"):
        raise ValueError(f"backend='ray' needs device 'cpu' or 'cuda', not {device!r}")
    on_gpu = device_type == "cuda"
    if device_type is None:
        on_gpu = ray.cluster_resources().get("GPU", 0) >= 1
    try:
        with ExitStack() as stack:
            actors = _schedule_actors(stack, worker_class, on_gpu, workers)
            if on_gpu:
                # Ray also counts GPUs that are not CUDA's, such as a Mac's.
                actors = [a for a in actors if ray.get(a.get_device_type.remote()) == "cuda"]
            if not actors:
                if device_type == "cuda":
                    raise ValueError("device='cuda', but torch can use no GPU of the Ray cluster")
                stack.close()
                actors = _schedule_actors(stack, worker_class, False, workers)
            logger.info("started %d Ray workers", len(actors))
            yield actors
    except ray.exceptions.RayActorError as error:
        raise OSError(f"a Ray worker cannot start, or keeps dying: {error}") from error
    except ray.exceptions.OutOfMemoryError as error:
        raise OSError(
            "Ray killed a worker because its node ran out of memory; lower workers or memory_mb. "
            f"Ray reports: {error}"
        ) from error
    except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
        raise OSError(
            "Ray's object store cannot hold the rows and candidates; raise object_store_memory in "
            f"ray.init, or pass the candidates as Checkpoints. Ray reports: {error}"
        ) from error


def _schedule_actors(
    stack: ExitStack, worker_class: type, on_gpu: bool, workers: int | None
) -> list[Any]:
    """Return the actors that the cluster can schedule in time. Closing `stack` kills them."""
    resource = "GPU" if on_gpu else "CPU"
    # A cluster that has none of the resource may be an autoscaler's, which grows on request.
    available = int(ray.cluster_resources().get(resource, 0)) or workers or 1
    actor_class: Any = ray.remote(
        max_restarts=MAX_RESTARTS,
        max_task_retries=MAX_RESTARTS,
        scheduling_strategy="SPREAD",
        num_cpus=1,
        num_gpus=int(on_gpu),
    )(worker_class)
    actor_count = min(workers or available, available)
    actors: list[Any] = [actor_class.remote() for _ in range(actor_count)]
    for actor in actors:
        stack.callback(ray.kill, actor)
    calls = [actor.get_device_type.remote() for actor in actors]
    if not ray.wait(calls, timeout=FIRST_WORKER_TIMEOUT)[0]:
        raise OSError(f"the Ray cluster had no free {resource} for {FIRST_WORKER_TIMEOUT} seconds")
    done, _ = ray.wait(calls, num_returns=len(calls), timeout=OTHER_WORKERS_TIMEOUT)
    for actor, call in zip(actors, calls, strict=True):
        if call not in done:
            ray.kill(actor)  # left pending, it would take the next free slot and sit idle
    return [actor for actor, call in zip(actors, calls, strict=True) if call in done]
