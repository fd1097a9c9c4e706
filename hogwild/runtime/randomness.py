"""The global generators of torch, NumPy and `random`, handled as one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor


class State(TypedDict):
    """Tensors and plain values only, so that a checkpoint can hold it."""

    torch: Tensor
    cuda: Tensor | None
    numpy: tuple
    python: tuple


def derive_seed(*parts: int | str) -> int:
    """A 32-bit seed. Unlike a sum, it keeps rank 1 of seed 0 apart from rank 0 of seed 1."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest())


def draw_seed() -> int:
    """One draw from torch's global generator, so that `torch.manual_seed` decides it."""
    return int(torch.randint(2**31, (), device="cpu"))


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def get_state() -> State:
    name, keys, *rest = np.random.get_state(legacy=True)
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "numpy": (name, torch.from_numpy(np.asarray(keys).view(np.int32)), *rest),
        "python": random.getstate(),
    }


def set_state(state: State) -> None:
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.numpy().view(np.uint32), *rest))
    random.setstate(state["python"])


def same_state(first: State, second: State) -> bool:
    def flat(state: State) -> list:
        parts = [state["torch"], state["cuda"], *state["numpy"], state["python"]]
        return [part.tolist() if isinstance(part, torch.Tensor) else part for part in parts]

    return flat(first) == flat(second)


class PrivateRNG:
    """A private sequence of draws that stands in for the global generators while it is active."""

    def __init__(self, seed: int) -> None:
        outer = get_state()
        seed_all(seed)
        self.state = get_state()
        set_state(outer)

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = get_state()
        set_state(self.state)
        try:
            yield
        finally:
            self.state = get_state()
            set_state(outer)
