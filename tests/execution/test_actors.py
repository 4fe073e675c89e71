"""Scheduling of Ray actors, on a stub of clusters that one machine cannot reproduce."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest


class StubCluster:
    """A stub of the module `ray`, which schedules `slots` actors whatever it advertises."""

    exceptions = SimpleNamespace(
        **{
            name: type(name, (Exception,), {})
            for name in (
                "RayActorError",
                "OutOfMemoryError",
                "ObjectStoreFullError",
                "OutOfDiskError",
            )
        }
    )

    def __init__(self, resources, slots, gpu_type="cuda"):
        self.resources, self.slots, self.gpu_type = resources, slots, gpu_type
        self.alive, self.timeouts = [], []

    def is_initialized(self):
        return True

    def cluster_resources(self):
        return self.resources

    def remote(self, num_gpus, **_):
        def start_actor():
            call = SimpleNamespace(
                number=len(self.alive), value=self.gpu_type if num_gpus else "cpu"
            )
            actor = SimpleNamespace(
                gpus=num_gpus, get_device_type=SimpleNamespace(remote=lambda: call)
            )
            self.alive.append(actor)
            return actor

        return lambda _: SimpleNamespace(remote=start_actor)

    def wait(self, calls, num_returns=1, timeout=None):
        self.timeouts.append(timeout)
        return [call for call in calls if call.number < self.slots][:num_returns], []

    def get(self, call):
        return call.value

    def kill(self, actor):
        self.alive = [other for other in self.alive if other is not actor]


@pytest.fixture
def count_actor_gpus(monkeypatch):
    """A function that starts actors, and returns the number of GPUs that each reserves."""

    def count_gpus(cluster, device=None, workers=None, error=None):
        monkeypatch.setitem(sys.modules, "ray", cluster)
        spec = importlib.util.find_spec("l1sel.execution.ray.actors")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        try:
            with module.start_actors(object, device, workers) as actors:
                assert cluster.alive == actors  # none is left pending
                if error is not None:
                    raise error
                return [actor.gpus for actor in actors]
        finally:
            assert not cluster.alive
            assert None not in cluster.timeouts

    return count_gpus


def test_one_actor_per_gpu_unless_device_is_cpu(count_actor_gpus):
    assert count_actor_gpus(StubCluster({"CPU": 8, "GPU": 2}, slots=8)) == [1, 1]
    assert count_actor_gpus(StubCluster({"CPU": 8, "GPU": 2}, slots=8), "cpu") == [0] * 8
    assert count_actor_gpus(StubCluster({"CPU": 8}, slots=8), workers=3) == [0] * 3


def test_a_non_cuda_gpu_is_not_used(count_actor_gpus):
    assert count_actor_gpus(StubCluster({"CPU": 8, "GPU": 1}, slots=8, gpu_type="cpu")) == [0] * 8
    with pytest.raises(ValueError, match="torch can use no GPU"):
        count_actor_gpus(StubCluster({"CPU": 8, "GPU": 1}, slots=8, gpu_type="cpu"), "cuda")


def test_an_empty_autoscaling_cluster_is_asked_for_the_workers(count_actor_gpus):
    assert count_actor_gpus(StubCluster({}, slots=9), workers=6) == [0] * 6
    assert count_actor_gpus(StubCluster({"CPU": 2}, slots=9), "cuda", workers=4) == [1] * 4


def test_a_busy_cluster_gives_its_free_slots_or_an_error(count_actor_gpus):
    assert count_actor_gpus(StubCluster({"CPU": 8}, slots=3)) == [0] * 3
    with pytest.raises(OSError, match="no free CPU"):
        count_actor_gpus(StubCluster({"CPU": 8}, slots=0))


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("OutOfMemoryError", "memory_mb"), ("ObjectStoreFullError", "object_store_memory")],
)
def test_rays_memory_errors_name_a_remedy(count_actor_gpus, name, remedy):
    with pytest.raises(OSError, match=remedy):
        count_actor_gpus(
            StubCluster({"CPU": 2}, slots=2), error=getattr(StubCluster.exceptions, name)()
        )
