"""Starts a local Ray, but only where it cannot reach off the machine."""

import contextlib
import os
import socket
from pathlib import Path

REASON = "Ray starts only under .ci/isolated"
ROOT = Path(__file__).parents[2]


def is_isolated():
    """Whether this process has loopback alone, and the settings that `.ci/isolated` makes."""
    settings = "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    return (
        all(os.environ.get(name) == "0" for name in settings)
        and (Path.home() / "ray_bootstrap_config.yaml").exists()
        and [name for _, name in socket.if_nameindex()] == ["lo"]
    )


@contextlib.contextmanager
def local_ray(**environment):
    if not is_isolated():
        raise RuntimeError(REASON)
    import ray

    before = dict(os.environ)
    paths = [before.get("PYTHONPATH"), ROOT, ROOT / "examples"]  # For Ray's workers.
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.environ.update(RAY_worker_niceness="0")  # Else a busy machine starves Ray's workers.
    os.environ.update(environment)
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=4,
            object_store_memory=2**30,
            log_to_driver=False,
            logging_level="ERROR",
        )
        yield ray
    finally:
        ray.shutdown()
        os.environ.clear()
        os.environ.update(before)
