"""Dropout's masks for the compiled step, several times as fast as torch draws them."""

import numpy as np

from hogwild.runtime.jit.code import Code
from hogwild.runtime.jit.engine import kernel
from hogwild.runtime.jit.values import DOUBLE, INT, Value


def _mixed(bits: Value) -> Value:
    """MurmurHash3's finalizer: each bit of the result depends on all bits of the argument."""
    bits = (bits ^ (bits >> 16)) * (0x85EBCA6B - 2**32)
    bits = (bits ^ (bits >> 13)) * (0xC2B2AE35 - 2**32)
    return bits ^ (bits >> 16)


@kernel
def fill_mask(code: Code, dtype: np.dtype) -> None:
    """Ones with a chance. They follow from a seed and the mask's number, so there is no state to save."""
    mask, size = code.array(dtype)
    chance = code.number(DOUBLE)
    seed = code.integer()
    number = code.integer()
    low = _mixed(seed.to(INT) ^ _mixed(number.to(INT)))
    high = _mixed((seed >> 32).to(INT) + low)
    limit = (chance * (1 << 30)).to(INT)
    for span in code.spans(size, dtype):
        assert isinstance(span.start, Value)
        places = code.multiples(1, span.lanes) + span.start.to(INT)
        mask[span] = _mixed(_mixed(places + low) ^ high) >> 2 < limit
