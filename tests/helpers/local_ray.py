"""A Ray instance that stays on the loopback address and contacts nothing else."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def start_local_ray(cpus: int) -> Iterator[str]:
    """Start Ray and yield its address. Ray must not be imported before the first call."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks the clouds' metadata servers, even with usage reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        with mock.patch.dict(os.environ, environment):
            import ray
            from ray._private.accelerators import get_all_accelerator_resource_names

            if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
                raise RuntimeError("Ray was imported too early to be kept on the loopback address")
            # An accelerator whose count is given is not probed.
            no_accelerators = {
                name: 0 for name in get_all_accelerator_resource_names() if name != "GPU"
            }
            with ray.init(
                "local",
                num_cpus=cpus,
                num_gpus=0,
                resources=no_accelerators,
                include_dashboard=False,
                object_store_memory=2**29,
                logging_level="error",
                _temp_dir=home,
            ) as context:
                yield context.address_info["gcs_address"]
