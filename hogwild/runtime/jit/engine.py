"""Compiles kernels for this processor, and calls them. The code lives in this process only, so there is no cache."""

import ctypes
import functools
import itertools
import os
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Concatenate, ParamSpec

import numpy as np
from llvmlite import binding

from hogwild.runtime.jit.arrays import Variable
from hogwild.runtime.jit.code import Code
from hogwild.runtime.jit.values import DOUBLE, LONG

P = ParamSpec("P")
Argument = np.ndarray | float
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p)
_lock = threading.Lock()
# A fork waits, or its child would find LLVM in the middle of another thread's work.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Compiler:
    def __init__(self, processor: str, features: Mapping[str, bool]) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        self.vector_bytes = 64 if features.get("avx512bw") else 32 if features.get("avx2") else 16
        flags = ",".join(("+" if is_present else "-") + name for name, is_present in features.items())
        target = binding.Target.from_triple(binding.get_process_triple())
        self._machine = target.create_target_machine(processor, flags, opt=2, jit=True)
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

    def address_of(self, name: str) -> int:
        with _lock:
            if self._waiting:
                # After a Ctrl-C they go on waiting, since their kernels are cached and will be asked for again.
                try:
                    self._compile("\n".join([*self._declarations, *self._waiting]))
                except RuntimeError:
                    self._waiting.clear()  # or every later kernel would fail with them
                    raise
                self._waiting.clear()
            address = self._engine.get_function_address(name)
        if not address:
            raise RuntimeError("LLVM could not compile a kernel")
        return address

    def _compile(self, source: str) -> None:
        module = binding.parse_assembly(source)
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()  # moves variables into registers
        passes.run(module, binding.create_pass_builder(self._machine, binding.create_pipeline_tuning_options()))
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
        try:
            return Compiler(binding.get_host_cpu_name(), binding.get_host_cpu_features())
        except RuntimeError:  # LLVM cannot tell the features of every processor
            return Compiler("generic", {})


class Kernel:
    def __init__(self, code: Code) -> None:
        self._compiler = compiler()
        self._name = self._compiler.add(code)
        self._arrays = [(place, *own) for place, own in enumerate(code.parameters) if own.dimensions]
        words = ["d" if own == (DOUBLE, 0) else "q" for own in code.parameters]
        self._pack = struct.Struct("".join(words)).pack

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
        for place, dtype, dimensions in self._arrays:
            array = words[place]
            assert isinstance(array, np.ndarray)
            if array.dtype != dtype or array.ndim != dimensions or not array.flags.c_contiguous:
                raise TypeError(f"a kernel needs a contiguous array of {dtype} with {dimensions} dimensions")
            words[place] = id(array)
        return self._pack(*words)


def kernel(write: Callable[Concatenate[Code, P], None]) -> Callable[P, Kernel]:
    """Turns `write(code, *settings)` into a function of the settings, which compiles once for each."""

    @functools.cache
    def compiled(*settings: P.args, **named: P.kwargs) -> Kernel:
        code = Code(compiler().vector_bytes)
        write(code, *settings, **named)
        return Kernel(code)

    return compiled  # type: ignore[return-value]


def in_sequence(calls: Sequence[tuple[Kernel, Sequence[float]]]) -> Callable[[], float]:
    """One call for all. It ends at the first kernel that returns other than 0, and returns that."""
    parts = []
    for called, arguments in calls:
        words = called.words(arguments)
        parts.append(struct.pack("qq", called.address, len(words) // LONG.itemsize) + words)
    return _sequence().bind(np.frombuffer(b"".join(parts), LONG))


@kernel
def _sequence(code: Code) -> None:
    words, length = code.array(LONG)
    place = Variable(code.constant(0))
    with code.repeat(lambda: place.value < length):
        call = words.offset(place.value)
        result = code.call(call[0], call.offset(2))
        with code.when(result.differs(0)):
            code.finish(result)
        place.value += call[1] + 2
