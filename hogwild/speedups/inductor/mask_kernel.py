"""Dropout's masks for the compiled step, several times as fast as torch draws them."""

import numpy as np
from numpy import ndarray

from hogwild.runtime.native import compiled, expanded


@expanded
def _mixed(bits: np.uint32) -> np.uint32:
    """MurmurHash3's finalizer: each bit of the result depends on all bits of the argument."""
    bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@compiled
def fill_mask(mask: ndarray, chance: float, seed: int, number: int) -> None:
    """Ones with this chance. They follow from the seed and the mask's number, so there is no state to save."""
    low = _mixed(np.uint32(np.uint32(seed) ^ _mixed(np.uint32(number))))
    high = _mixed(np.uint32(np.uint32(seed >> 32) + low))
    limit = np.int32(chance * (1 << 30))
    for index in range(len(mask)):
        bits = _mixed(np.uint32(_mixed(np.uint32(np.uint32(index) + low)) ^ high))
        mask[index] = np.int32(bits >> np.uint32(2)) < limit
