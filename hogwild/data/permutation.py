"""A random order of which any part can be computed without the rest."""

import numpy as np

_ROUNDS = 4


def permuted(places: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Where a shuffle of `size` samples puts these places. Checkpoints rely on this very order.

    A Feistel network permutes the numbers of some width in bits. One that lands beyond `size` goes through it again.
    """
    bits = max(2, (size - 1).bit_length())
    keys = np.random.RandomState(seed).randint(1 << 32, size=_ROUNDS, dtype=np.uint32)
    numbers = _feistel(places, bits, keys)
    outside = np.flatnonzero(numbers >= size)
    while len(outside):
        numbers[outside] = _feistel(numbers[outside], bits, keys)
        outside = outside[numbers[outside] >= size]
    return numbers


def _feistel(numbers: np.ndarray, bits: int, keys: np.ndarray) -> np.ndarray:
    low_bits = bits // 2
    widths = (bits - low_bits, low_bits)
    halves = [(numbers >> low_bits).astype(np.uint32), (numbers & ((1 << low_bits) - 1)).astype(np.uint32)]
    for turn, key in enumerate(keys):
        changed = turn % 2
        mixed = (halves[1 - changed] ^ key) * np.uint32(0x85EBCA6B)
        mixed ^= mixed >> np.uint32(15)
        mixed *= np.uint32(0xC2B2AE35)
        halves[changed] ^= mixed >> np.uint32(32 - widths[changed])
    return (halves[0].astype(np.int64) << low_bits) | halves[1]
