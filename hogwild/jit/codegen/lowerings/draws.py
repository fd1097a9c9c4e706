"""Random numbers. They are the very ones that torch would draw, and leave its generator in the same state."""

import functools
import math
from collections.abc import Callable

import torch

from hogwild.jit.codegen import twister
from hogwild.jit.codegen.expressions import Load, Node, cos, log, require, scalar, sin, sqrt
from hogwild.jit.codegen.llvm.values import FLOAT, INT, LONG
from hogwild.jit.codegen.statements import Draw, is_dense
from hogwild.jit.codegen.writer import Writer

_BLOCK = 16
"""Torch turns this many uniform numbers into normal ones at a time."""


@functools.cache
def _draws_as_expected() -> dict[str, bool]:
    """Some builds of torch draw through MKL, in another way."""

    def seeded() -> torch.Generator:
        return torch.Generator().manual_seed(0)

    empty = functools.partial(torch.empty, 4096, dtype=torch.float32, device="cpu")
    words = empty().int().random_(generator=seeded())
    uniform = empty().uniform_(generator=seeded())
    is_uniform = len(seeded().get_state()) == twister.STATE_BYTES and uniform.equal((words & 0xFFFFFF) * 2.0**-24)
    mask = empty().double().uniform_(generator=seeded()) < 0.3
    first, second = uniform.view(-1, 2, _BLOCK // 2).unbind(1)
    angle = 2 * math.pi * second
    normal = (-2 * (1 - first).log()).sqrt()[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    return {
        "uniform": is_uniform,
        "bernoulli": is_uniform and mask.equal(empty().bernoulli_(0.3, generator=seeded()).bool()),
        "normal": is_uniform and normal.flatten().allclose(empty().normal_(generator=seeded()), atol=1e-4),
    }


def _words(writer: Writer, kind: str, count: int) -> Load:
    require(_draws_as_expected()[kind])
    words = writer.temporary([count], INT)
    writer.steps.append(Draw(words))
    return words


def _below_one(words: Load) -> Node:
    return (words & 0xFFFFFF).to(FLOAT) * 2.0**-24


def _bernoulli(writer: Writer, out: Load, _: Load, chance: float, generator: object) -> None:
    """Torch joins two words into a float64, by the order of the entries in memory."""
    require(generator is None and is_dense(out) and 0 <= chance <= 1)
    words = _words(writer, "bernoulli", 2 * out.numel)
    pairs = Load(words.buffer, LONG, 0, out.shape, out.strides)
    fraction = ((pairs & 0x1FFFFF) << 32) | (pairs >> 32)
    writer.assign(out, (fraction < scalar(math.ceil(chance * 2**53), LONG)).to(out.dtype))


def _uniform(writer: Writer, out: Load, low: float = 0, high: float = 1, generator: object = None) -> None:
    require(generator is None and is_dense(out) and (low, high) == (0, 1))
    writer.assign(out, _below_one(_words(writer, "uniform", out.numel).as_strided(out.shape, out.strides)))


def _normal(writer: Writer, out: Load, mean: float = 0, deviation: float = 1, generator: object = None) -> None:
    """After Box and Muller. Where the last block is not whole, torch draws it again."""
    is_contiguous = is_dense(out) and list(out.strides) == sorted(out.strides, reverse=True)
    require(generator is None and is_contiguous and out.numel >= _BLOCK and deviation >= 0)
    blocks, rest = divmod(out.numel, _BLOCK)
    words = _words(writer, "normal", out.numel + (_BLOCK if rest else 0))
    pieces = [(blocks, 0, 0), (1, out.numel, out.numel - _BLOCK)]
    for count, first_word, first_entry in pieces[: 2 if rest else 1]:
        shape = (2, count, _BLOCK // 2)
        strides = (_BLOCK // 2, _BLOCK, 1)
        source = words.as_strided(shape, strides, first_word)
        radius = sqrt(-2 * log(1 - _below_one(source.select(0, 0)))) * scalar(deviation, FLOAT)
        radius = writer.computed(radius, shape[1:])
        angle = 2 * math.pi * _below_one(source.select(0, 1))
        for half, function in enumerate((cos, sin)):
            target = out.as_strided(shape, strides, first_entry).select(0, half)
            writer.assign(target, radius * function(angle) + scalar(mean, FLOAT))


LOWERINGS: dict[str, Callable] = {
    "bernoulli.float": _bernoulli,
    "uniform.default": lambda writer, out, _, *settings: _uniform(writer, out, *settings),
    "rand.default rand_like.default": lambda writer, out, *_: _uniform(writer, out),
    "normal.default": lambda writer, out, _, *settings: _normal(writer, out, *settings),
    "randn.default randn_like.default": lambda writer, out, *_: _normal(writer, out),
}
