"""The instructions of the inner loops for ARM. Emulation could show that they are right, but not that they are lean."""

import re

import pytest
import torch
from llvmlite import binding
from replays import Unchecked, with_gradients

from hogwild.jit.codegen import target
from hogwild.jit.codegen.llvm import engine

TRIPLE = "aarch64-unknown-linux-gnu"


class Assembler(engine.Compiler):
    """Keeps the assembly text, and loads nothing."""

    def __init__(self):
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        super().__init__(target.host())
        self.target = target.describe(TRIPLE, "generic", {})
        self._machine = binding.Target.from_triple(TRIPLE).create_target_machine("generic", "", opt=2)
        self.text = ""

    def _compile(self, source):
        self.text += self._machine.emit_assembly(self._optimized(source))


def inner_loops(function, *tensors):
    """Those that are one block of instructions, and so have no branch for a mask."""
    assembler = Assembler()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "compiler", lambda: assembler)
        assert not Unchecked(function, *tensors).left_to_torch
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", assembler.text, re.MULTILINE)
    cut = [re.match(rf"(?:\t(?!b\W|cb|tb).*\n)*\t(?:b\.|cb|tb).*{label}\n", body) for label, body in blocks]
    return [loop[0] for loop in cut if loop]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("columns", [64, 67])
def test_a_tile_stays_in_registers(columns, dtype):
    factors = torch.randn(48, 40, dtype=dtype), torch.randn(40, columns, dtype=dtype)
    loops = [loop for loop in inner_loops(with_gradients(torch.mm), *factors) if "fmla" in loop]
    assert max(loop.count("fmla") for loop in loops) == 24
    for loop in loops:
        assert not re.search(r"\[sp|\tst[rp]\t", loop), loop
    assert all(loop.count("\n") <= 48 for loop in loops)


def test_the_tail_of_a_loop_does_not_slow_its_whole_vectors():
    [loop] = inner_loops(lambda x, y: torch.addcmul(x, x, y), torch.randn(1003), torch.randn(1003))
    assert ".4s" in loop and "[sp" not in loop and loop.count("\n") <= 16, loop
