"""The states of the generators that a call draws from."""

import random
from collections.abc import Iterable
from typing import Any

import torch

from hogwild.runtime import randomness


class GeneratorBackup:
    def __init__(self, generators: Iterable[randomness.Generator]) -> None:
        self._generators = list(generators)
        self._states: list[Any] = []

    def save(self) -> None:
        self._states = list(map(randomness.native_state_of, self._generators))

    def note_result(self) -> None:
        return

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            randomness.load_native_state(generator, state)


class Draws:
    """Tells which generators some code has drawn from, and takes that back.

    Add only those that the code can reach. Taking back another thread's draws would make it repeat them.
    """

    def __init__(self) -> None:
        self._first: dict[int, tuple[randomness.Generator, str, Any]] = {}

    def add(self, generator: randomness.Generator, name: str) -> None:
        if randomness.is_global_generator(generator):
            name = f"the random state of `{type(generator).__module__.partition('.')[0]}`"
        if id(generator) not in self._first and not isinstance(generator, random.SystemRandom):
            self._first[id(generator)] = generator, name, randomness.state_of(generator)

    def forget(self, generator: randomness.Generator) -> None:
        self._first.pop(id(generator), None)

    @property
    def generators(self) -> list[tuple[randomness.Generator, str]]:
        return [(generator, name) for generator, name, _ in self._first.values()]

    def has_moved(self) -> bool:
        return not torch.equal(self._first[id(torch.default_generator)][2], torch.default_generator.get_state())

    def undo(self) -> dict[str, Any]:
        """Returns the last state of each that had moved on."""
        moved = {}
        for generator, name, first in self._first.values():
            last = randomness.state_of(generator)
            if not (torch.equal(first, last) if isinstance(last, torch.Tensor) else first == last):
                moved[name] = last
                randomness.load_state(generator, first)
        return moved
