"""A random order of which any part can be computed without the rest."""

import functools

import numpy as np

from hogwild.runtime.jit.arrays import Array, Variable
from hogwild.runtime.jit.code import Code
from hogwild.runtime.jit.engine import kernel
from hogwild.runtime.jit.values import FLOAT, INT, LONG, Value, where

_ROUNDS = 4


def permuted(places: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Where a shuffle of `size` samples puts these places. Checkpoints rely on this very order."""
    numbers = places.astype(np.int64)
    _permute()(numbers, _keys(seed), size, max(2, (size - 1).bit_length()))
    return numbers


@functools.lru_cache(maxsize=1024)
def _keys(seed: int) -> np.ndarray:
    return np.random.RandomState(seed).randint(1 << 32, size=_ROUNDS, dtype=np.uint32).view(np.int32)


@kernel
def _permute(code: Code) -> None:
    """A Feistel network permutes the numbers of some width in bits. One beyond `size` goes through it again."""
    numbers, count = code.array(LONG)
    keys, _ = code.array(INT)
    size = code.integer()
    bits = code.integer()
    for span in code.spans(count, INT):
        found = Variable(_feistel(numbers[span], bits, keys))
        with code.repeat(lambda own=found: (own.value >= size).to(FLOAT).sum() > 0):  # type: ignore[misc]
            found.value = where(found.value >= size, _feistel(found.value, bits, keys), found.value)
        numbers[span] = found.value


def _feistel(numbers: Value, bits: Value, keys: Array) -> Value:
    low_bits = bits >> 1
    widths = ((bits - low_bits).to(INT), low_bits.to(INT))
    high = numbers >> low_bits
    halves = [high.to(INT), (numbers ^ (high << low_bits)).to(INT)]
    for turn in range(_ROUNDS):
        changed = turn % 2
        mixed = (halves[1 - changed] ^ keys[turn]) * (0x85EBCA6B - 2**32)
        mixed = (mixed ^ (mixed >> 15)) * (0xC2B2AE35 - 2**32)
        halves[changed] ^= mixed >> (32 - widths[changed])
    return (halves[0].to(LONG) << low_bits) | halves[1].to(LONG)
