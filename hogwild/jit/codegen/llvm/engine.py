"""Compiles kernels for this processor, and calls them. The code lives in this process only, so there is no cache."""

import ctypes
import functools
import itertools
import os
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

import numpy as np
from llvmlite import binding

from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.values import DOUBLE
from hogwild.jit.codegen.target import Target, host

P = ParamSpec("P")
Argument = np.ndarray | float
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p)
_AT_ONCE = 16
_lock = threading.Lock()
# A fork waits, or its child would find LLVM in the middle of another thread's work.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Compiler:
    def __init__(self, target: Target) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        self.target = target
        machines = binding.Target.from_triple(target.triple)
        self._machine = machines.create_target_machine(target.processor, target.features, opt=2, jit=True)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), self._machine)
        self._names = (f"kernel{number}" for number in itertools.count())
        self._waiting: list[str] = []
        self._declarations: set[str] = set()

    def add(self, code: Code) -> str:
        """Returns its name. It waits for others, since many kernels compile faster together."""
        with _lock:
            name = next(self._names)
            self._waiting.append(code.source(name))
            self._declarations |= code.text.declarations
            return name

    def compile_some(self) -> bool:
        """Few enough that a Ctrl-C can be answered in between. False if no kernel was waiting."""
        with _lock:
            sources = self._waiting[:_AT_ONCE]
            if not sources:
                return False
            # After a Ctrl-C they go on waiting, since their kernels are cached and will be asked for again.
            try:
                self._compile("\n".join([*self._declarations, *sources]))
            except RuntimeError:
                del self._waiting[: len(sources)]  # or every later kernel would fail with them
                raise
            del self._waiting[: len(sources)]
            return True

    def address_of(self, name: str) -> int:
        while self.compile_some():
            pass
        with _lock:
            address = self._engine.get_function_address(name)
        if not address:
            raise RuntimeError("LLVM could not compile a kernel")
        return address

    def _optimized(self, source: str) -> binding.ModuleRef:
        module = binding.parse_assembly(source)
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()  # moves variables into registers
        passes.run(module, binding.create_pass_builder(self._machine, binding.create_pipeline_tuning_options()))
        return module

    def _compile(self, source: str) -> None:
        module = self._optimized(source)
        self._engine.add_module(module)
        self._engine.finalize_object()
        self._engine.remove_module(module)  # its machine code stays


@functools.cache
def can_run_code() -> bool:
    """False where the system forbids new executable memory, as systemd's MemoryDenyWriteExecute does."""
    try:
        with _lock:
            binding.check_jit_execution()
    except OSError:
        return False
    return True


@functools.cache
def compiler() -> Compiler:
    if not can_run_code():
        raise PermissionError("this process may not make memory executable")
    with _lock:
        return Compiler(host())


class Kernel:
    def __init__(self, code: Code) -> None:
        self._compiler = compiler()
        self._name = self._compiler.add(code)
        self._arrays = [(index, *kind) for index, kind in enumerate(code.parameters) if kind.dimensions]
        words = ["d" if kind == (DOUBLE, 0) else "q" for kind in code.parameters]
        self._format = "".join(words)

    @functools.cached_property
    def address(self) -> int:
        return self._compiler.address_of(self._name)

    @functools.cached_property
    def _function(self) -> Callable[[bytes], float]:
        return _SIGNATURE(self.address)

    def __call__(self, *arguments: Argument) -> float:
        return self._function(self.words(arguments))

    def bind(self, *arguments: Argument) -> Callable[[], float]:
        """For many calls on the same memory. The result holds the arrays."""
        bound = functools.partial(self._function, self.words(arguments))
        vars(bound)["arrays"] = arguments
        return bound

    def words(self, arguments: Sequence[Argument]) -> bytes:
        words = list(arguments)
        for index, dtype, dimensions in self._arrays:
            array = words[index]
            assert isinstance(array, np.ndarray)
            if array.dtype != dtype or array.ndim != dimensions or not array.flags.c_contiguous:
                raise TypeError(f"a kernel needs a contiguous array of {dtype} with {dimensions} dimensions")
            words[index] = id(array)
        return struct.pack(self._format.ljust(len(words), "q"), *words)


def kernel(write: Callable[Concatenate[Code, P], None]) -> Callable[P, Kernel]:
    """Turns `write(code, *settings)` into a function of the settings, which compiles once for each."""

    @functools.cache
    def compiled(by: Compiler, *settings: P.args, **named: P.kwargs) -> Kernel:
        code = Code(by.target)
        write(code, *settings, **named)
        return Kernel(code)

    return lambda *settings, **named: compiled(compiler(), *settings, **named)
