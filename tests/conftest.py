import os

from hypothesis import HealthCheck, settings

# The matrices here are tiny. Threads only wait for each other, for long if the machine is busy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
