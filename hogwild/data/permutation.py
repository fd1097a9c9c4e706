"""A random order of which any part can be computed without the rest."""

import functools

import numpy as np

from hogwild.jit.codegen.llvm.arrays import Array, Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import can_run_code, kernel
from hogwild.jit.codegen.llvm.values import FLOAT, INT, LONG, Value, where

_ROUNDS = 4


def permuted(indices: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Where a shuffle of `size` samples puts these places. Checkpoints rely on this very order."""
    numbers = indices.astype(np.int64)
    bits = max(2, (size - 1).bit_length())
    if can_run_code():
        _permute()(numbers, _keys(seed), size, bits)
        return numbers
    pending = np.arange(len(numbers))
    while len(pending):
        numbers[pending] = _feistel_in_numpy(numbers[pending], bits, _keys(seed).view(np.uint32))
        pending = pending[numbers[pending] >= size]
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
        with code.repeat(lambda candidate=found: (candidate.value >= size).to(FLOAT).sum() > 0):  # type: ignore[misc]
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


def _feistel_in_numpy(numbers: np.ndarray, bits: int, keys: np.ndarray) -> np.ndarray:
    low_bits = bits >> 1
    widths = (bits - low_bits, low_bits)
    halves = [(numbers >> low_bits).astype(np.uint32), (numbers & ((1 << low_bits) - 1)).astype(np.uint32)]
    for turn in range(_ROUNDS):
        changed = turn % 2
        mixed = (halves[1 - changed] ^ keys[turn]) * np.uint32(0x85EBCA6B)
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(0xC2B2AE35)
        halves[changed] ^= mixed >> (32 - widths[changed])
    return (halves[0].astype(np.int64) << low_bits) | halves[1]
