"""Importing this starts a thread that compiles the kernels which most models need.

The fork server does so before it imports torch, which keeps only one CPU busy. Its children then have those kernels.
"""

import os
import threading

from hogwild.jit.codegen import sequences, tiles, transposing
from hogwild.jit.codegen.llvm import engine
from hogwild.jit.codegen.llvm.values import FLOAT
from hogwild.jit.update import dense_kernels
from hogwild.runtime.process.cpus import available_cpus


def _compile() -> None:
    compiler = engine.compiler()
    sequences.sequence()
    dense_kernels.sum_of_squares(FLOAT)
    dense_kernels.over_parameters("adam", FLOAT, (True, True, False))
    if compiler.target.replaces_torch:
        tiles.usual_kernels(FLOAT, compiler.target)
        transposing.transpose(FLOAT, compiler.target.has_free_masks)
    while compiler.compile_some():
        pass


if available_cpus() > 1 and engine.can_run_code():
    _thread = threading.Thread(target=_compile)
    _thread.start()
    os.register_at_fork(before=_thread.join)
