"""The global generators of torch, NumPy and `random`, handled as one."""

import hashlib
import json
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from hogwild.runtime import cuda
from hogwild.runtime.forks import ForkSafeLock

_NumPyGenerator = np.random.Generator | np.random.RandomState
Generator = torch.Generator | _NumPyGenerator | random.Random
_GLOBAL_GENERATORS: tuple[Generator, ...] = (
    torch.default_generator,
    *(vars(module)["shuffle"].__self__ for module in (random, np.random)),
)
_lock = ForkSafeLock()  # runs in two threads would swap the same global generators
_thread = threading.local()
_LIBRARIES = ("torch", "NumPy", "random")


class State(TypedDict):
    """Tensors and plain values only, so that a checkpoint can hold it."""

    torch: Tensor
    cuda: Tensor | None
    numpy: tuple
    python: tuple
    held: NotRequired[list]
    """The states of generator objects that the user's code holds."""


def derive_seed(*parts: int | str) -> int:
    """A 32-bit seed. Unlike a sum, it keeps rank 1 of seed 0 apart from rank 0 of seed 1."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest())


@contextmanager
def drawing_only_from(*libraries: str) -> Iterator[None]:
    """For code that is known to use no other global generator, so that this thread need not set those."""
    outer = getattr(_thread, "libraries", None)
    _thread.libraries = libraries
    try:
        yield
    finally:
        _thread.libraries = outer


def _may_set(library: str) -> bool:
    """Setting a global generator makes other threads repeat their draws. A background thread sets only torch's."""
    libraries = getattr(_thread, "libraries", None)
    if libraries is None:
        libraries = _LIBRARIES if threading.current_thread() is threading.main_thread() else ("torch",)
    return library in libraries


def draw_seed() -> int:
    """One draw from torch's global generator, so that `torch.manual_seed` decides it."""
    with _lock:
        return int(torch.randint(2**31, (), device="cpu"))


def seed_all(seed: int) -> None:
    """CUDA takes the seed when it starts, if it has not yet."""
    if _may_set("torch"):
        torch.cuda.manual_seed_all(seed)
    seed_started(seed)


def seed_started(seed: int) -> None:
    """Without CUDA if it has not started, since noting a seed for later takes as long as a pool's call."""
    if _may_set("torch"):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
    if _may_set("NumPy"):
        np.random.seed(seed % 2**32)
    if _may_set("random"):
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
    if _may_set("torch"):
        torch.set_rng_state(state["torch"])
        if state["cuda"] is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda"])
    if _may_set("NumPy"):
        name, keys, *rest = state["numpy"]
        np.random.set_state((name, keys.numpy().view(np.uint32), *rest))
    if _may_set("random"):
        random.setstate(state["python"])


def generator_on(device: torch.device) -> torch.Generator:
    """Torch's global generator for a device that has started."""
    if device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


def drawn_from(before: State, after: State) -> list[str]:
    """The libraries whose global generators differ between two states."""

    def flat(part: object) -> object:
        return part.tolist() if isinstance(part, Tensor) else [*map(flat, part)] if type(part) is tuple else part

    pairs = {
        "torch": [(state["torch"], state["cuda"]) for state in (before, after)],
        "NumPy": [before["numpy"], after["numpy"]],
    }
    drawn = [name for name, (first, second) in pairs.items() if flat(first) != flat(second)]
    drawn += ["random"] * (before["python"] != after["python"])
    return [] if getattr(_thread, "libraries", None) == () else drawn  # then they are another thread's draws


def is_own_generator(value: object) -> bool:
    """A generator object that is none of the global ones, and whose state can be read."""
    usable = isinstance(value, Generator) and not isinstance(value, random.SystemRandom)
    return usable and not is_global_generator(value)


def is_global_generator(value: object) -> bool:
    return any(value is generator for generator in _GLOBAL_GENERATORS)


def global_generator(kind: type) -> Generator:
    return next(generator for generator in _GLOBAL_GENERATORS if type(generator) is kind)


def native_state_of(generator: Generator) -> Any:
    """As its library gives it, which is quick enough for each step."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def load_native_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def state_of(generator: Generator) -> Any:
    """Tensors and plain values only."""
    state = native_state_of(generator)
    return json.dumps(state, default=np.ndarray.tolist) if isinstance(generator, _NumPyGenerator) else state


def load_state(generator: Generator, state: Any) -> None:
    load_native_state(generator, json.loads(state) if isinstance(generator, _NumPyGenerator) else state)


def reseed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


class PrivateRNG:
    """A private sequence of draws that stands in for the global generators while it is active."""

    def __init__(self, seed: int, held: Sequence[Generator] = (), reseeded: Sequence[Generator] = ()) -> None:
        """The `held` generators get a private sequence too. It is their own, unless they are `reseeded`."""
        self._held = held
        self._seed = seed
        with _lock:
            outer = self._capture()
            seed_started(seed)
            for index, generator in enumerate(reseeded):
                reseed(generator, derive_seed(seed, "held", index))
            self.state = self._capture()
            self._apply(outer)

    @contextmanager
    def active(self) -> Iterator[None]:
        with _lock, cuda.seeded_when_started(self._seed):
            outer = self._capture()
            self._apply(self.state)
            if outer["cuda"] is not None and self.state["cuda"] is None:  # it has started since
                torch.cuda.manual_seed(self._seed)
            try:
                yield
            finally:
                self.state = self._capture()
                self._apply(outer)

    def state_on(self, device: torch.device) -> Tensor:
        """That of `generator_on`."""
        state = self.state["cuda"] if device.type == "cuda" else self.state["torch"]
        assert state is not None
        return state

    def set_state_on(self, device: torch.device, state: Tensor) -> None:
        if device.type == "cuda":
            self.state["cuda"] = state
        else:
            self.state["torch"] = state

    def _capture(self) -> State:
        return {**get_state(), "held": [(type(generator).__name__, state_of(generator)) for generator in self._held]}

    def _apply(self, state: State) -> None:
        set_state(state)
        for generator, (kind, held_state) in zip(self._held, state.get("held", []), strict=False):
            if kind == type(generator).__name__:  # a resumed job may hold other generators
                load_state(generator, held_state)
