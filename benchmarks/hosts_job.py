"""The soak's job for one worker on each host. A silent node is given up sooner than the default of two minutes."""

from pathlib import Path

from benchmarks import soak_job
from hogwild.distributed import cluster

SILENCE_SECONDS = 8.0


def job(notes: Path) -> dict:
    cluster.SILENCE_SECONDS = SILENCE_SECONDS
    return {**soak_job.job(notes), "workers": 1}
