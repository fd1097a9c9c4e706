"""Refuses what cannot fit into this machine, before it takes any of it. The estimates are lower bounds."""

import resource

from hogwild.runtime.process.cpus import available_memory

MOST_WORKERS = 2048
_WORKER_BYTES = 15 << 20
_WORKER_FILES = 2


def refuse_many_workers(workers: int) -> None:
    if workers > MOST_WORKERS:
        raise ValueError(f"`workers` must be at most {MOST_WORKERS:,}, not {workers:,}.")
    refuse_too_large(workers * _WORKER_BYTES, available_memory(), f"{workers:,} `workers`")
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < files < workers * _WORKER_FILES:
        raise ValueError(
            f"{workers:,} `workers` need at least {workers * _WORKER_FILES:,} open files, but this process may have "
            f"{files:,}. Use fewer, or raise the limit with `ulimit -n`."
        )


def refuse_too_large(needed: float, free: float, what: str) -> None:
    if needed > free:
        raise ValueError(
            f"{what} need at least {needed / 2**30:,.1f} GB, but {free / 2**30:,.1f} GB are free. Use fewer."
        )
