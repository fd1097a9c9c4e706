"""What a run needs from CUDA: its device, its memory in other processes, and a seed before it has started."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

_NO_COUNTER = b"/hogwild_counts_no_readers"


def current_device(device: torch.device) -> AbstractContextManager:
    """Inside the block, "cuda" without a number means this device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def handle_of(tensor: Tensor) -> tuple[Callable, tuple]:
    """A call that opens the tensor in any number of other processes, for as long as this one holds it.

    Torch counts one reader for a handle, and frees the memory when that count reaches 0. Of several workers the first
    to end would free it under the others, and a killed one would keep it for good. So no reader is counted.
    """
    rebuild, arguments = reduce_tensor(tensor)
    named = dict(zip(inspect.signature(rebuild).parameters, arguments, strict=False))
    if named.get("storage_handle") is not None:
        torch.UntypedStorage._release_ipc_counter_cuda(named["ref_counter_handle"], named["ref_counter_offset"])
        named["ref_counter_handle"] = _NO_COUNTER
    return rebuild, tuple(named.values())


@contextmanager
def seeded_when_started(seed: int) -> Iterator[None]:
    """If CUDA starts inside the block, its draws there follow this seed. Later ones follow the user's own."""
    if torch.cuda.is_initialized():
        yield
        return
    users = torch.cuda._lazy_seed_tracker
    seed_tracker = type(users)()
    seed_tracker.queue_seed_all(lambda: _seed_generators(seed), [])
    torch.cuda._lazy_seed_tracker = seed_tracker
    try:
        yield
    finally:
        torch.cuda._lazy_seed_tracker = users
        if torch.cuda.is_initialized():
            for generator in torch.cuda.default_generators:
                generator.seed()
            for apply_seed, _ in filter(None, users.get_calls()):
                apply_seed()


def _seed_generators(seed: int) -> None:
    for generator in torch.cuda.default_generators:
        generator.manual_seed(seed)
