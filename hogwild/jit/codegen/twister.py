"""Torch's Mersenne Twister, by vectors. It works on the state that `Generator.get_state` gives."""

from hogwild.jit.codegen.calls import Address, KernelCall
from hogwild.jit.codegen.llvm.arrays import Array, Span, Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import kernel
from hogwild.jit.codegen.llvm.values import INT, LONG, Value, at_most
from hogwild.jit.codegen.statements import Draw

STATE_BYTES = 5056
STATE = Address(-1, 0)
"""A program passes the address of its own copy."""
_WORDS = 624
_DISTANCE = 397
_LEFT = 2
"""In the state, in units of 32 bits: one more than the words that are still to be used."""
_NEXT = 2
_FIRST_WORD = 3
"""In units of 64 bits, of which each word takes one."""


def call_of(draw: Draw) -> KernelCall:
    return KernelCall(_draw(), [STATE, Address.of(draw.target), draw.target.numel])


def _signed(bits: int) -> int:
    return bits - (1 << 32) if bits >> 31 else bits


def _tempered(word: Value) -> Value:
    word ^= word >> 11
    word ^= (word << 7) & _signed(0x9D2C5680)
    word ^= (word << 15) & _signed(0xEFC60000)
    return word ^ (word >> 18)


@kernel
def _draw(code: Code) -> None:
    address = code.integer()
    out = code.pointer(INT)
    count = code.integer()
    lanes = code.lanes(INT)
    header = Array.at(address, INT)
    state = Array.at(address, LONG)
    words = code.local_array(INT, 2 * _WORDS)
    for start in code.range(_WORDS, lanes):
        words[Span(start, lanes)] = state[Span(start + _FIRST_WORD, lanes)]
    position = Variable(_WORDS + 1 - header[_LEFT].to(LONG))
    done = Variable(code.constant(0))
    with code.repeat(lambda: done.value < count):
        with code.when(position.value >= _WORDS):
            _twist(code, words)
            position.value = code.constant(0)
        taken = at_most(count - done.value, _WORDS - position.value)
        source = words.offset(position.value)
        target = out.offset(done.value)
        for span in code.spans(taken, INT):
            target[span] = _tempered(source[span])
        position.value += taken
        done.value += taken
    for start in code.range(_WORDS, lanes):
        state[Span(start + _FIRST_WORD, lanes)] = words[Span(start, lanes)].to(LONG) & 0xFFFFFFFF
    header[_LEFT] = _WORDS + 1 - position.value
    state[_NEXT] = position.value


def _twist(code: Code, words: Array) -> None:
    """The new words follow the old ones, so that no index wraps round. Then they take their place."""
    lanes = code.lanes(INT)
    for start in code.range(_WORDS, lanes):
        following = words[Span(start + 1, lanes)]
        mixed = (words[Span(start, lanes)] & _signed(0x80000000)) | (following & 0x7FFFFFFF)
        twisted = (mixed >> 1) ^ (-(following & 1) & _signed(0x9908B0DF))
        words[Span(start + _WORDS, lanes)] = words[Span(start + _DISTANCE, lanes)] ^ twisted
    for start in code.range(_WORDS, lanes):
        words[Span(start, lanes)] = words[Span(start + _WORDS, lanes)]
