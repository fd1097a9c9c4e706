"""Refuses a run that cannot fit into memory, before it takes any. The estimates are lower bounds."""

from torch import nn

from hogwild.runtime.process.cpus import available_memory

_WORKER_BYTES = 15 << 20


def refuse_many_workers(workers: int) -> None:
    _refuse(workers * _WORKER_BYTES, f"{workers:,} `workers`")


def refuse_large_ensemble(member: nn.Module, members: int) -> None:
    weights = sum(tensor.numel() * tensor.element_size() for tensor in [*member.parameters(), *member.buffers()])
    _refuse((members - 1) * weights, f"{members:,} `members` of {weights / 2**20:,.1f} MB each")


def _refuse(needed: int, what: str) -> None:
    free = available_memory()
    if needed > free:
        raise ValueError(
            f"{what} need at least {needed / 2**30:,.1f} GB, but {free / 2**30:,.1f} GB are free. Use fewer."
        )
