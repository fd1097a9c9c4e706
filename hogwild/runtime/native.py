"""Building blocks for Numba kernels. Importing this loads the compiler, which takes half a second."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import carray, config, njit, types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from hogwild.runtime.permissions import writable_by_others

IS_ENABLED = not config.DISABLE_JIT
LANES = 16
# Reordered sums let a norm be vectorised; infinities and NaN keep their meaning.
_SETTINGS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}}


class _ForgivingCache(FunctionCache):
    """A damaged file is compiled again, and a full disk costs only the next run's time."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, data)


def compiled(function: Callable) -> Any:
    kernel = njit(**_SETTINGS)(function)
    with suppress(RuntimeError, OSError):  # neither the package nor the home folder is writable
        cache = _ForgivingCache(function)
        is_beside_source = Path(cache.cache_path).parent == Path(function.__code__.co_filename).parent
        # Whoever can write there can change the source as well.
        if is_beside_source or not writable_by_others(Path(cache.cache_path)):
            kernel._cache = cache
    return kernel


def expanded(function: Callable) -> Any:
    """For a helper that becomes a part of its caller before types are known, and so may be given a kernel."""
    return njit(inline="always", **_SETTINGS)(function)


def inlined(function: Callable) -> Any:
    """For a helper that allocates nothing. Counting references to its arrays would cost more than a row does."""
    return njit(forceinline=True, _nrt=False, **_SETTINGS)(function)


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Ask for a cache line that is about to be written."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), number(1), number(3), number(1)])

    return types.void(types.intp), generate


@intrinsic
def add_lanes(typing_context: Any, target: Any, at: Any, scale: Any, source: Any, start: Any) -> Any:
    """`target[at:at + LANES] += scale * source[start:start + LANES]` on flat float32 arrays, unchecked.

    A loop this short would spend more on its set-up than on its work.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), LANES)

        def pointer(array: int, index: int) -> Any:
            data = context.make_array(signature.args[array])(context, builder, arguments[array]).data
            return builder.bitcast(builder.gep(data, [arguments[index]]), vector.as_pointer())

        scales = vector(ir.Undefined)
        for lane in range(LANES):
            scales = builder.insert_element(scales, arguments[2], ir.IntType(32)(lane))
        product = builder.fmul(scales, builder.load(pointer(3, 4), align=4), flags=["contract"])
        total = builder.fadd(builder.load(pointer(0, 1), align=4), product, flags=["contract"])
        builder.store(total, pointer(0, 1), align=4)

    return types.void(target, types.intp, types.float32, source, types.intp), generate


@intrinsic
def _pointer(typing_context: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.intp, like), generate


@njit(inline="always")
def array_at(address: int, size: int, like: Any) -> Any:
    """A flat view of the memory at an address, with the type of the array `like`. Unchecked."""
    return carray(_pointer(address, like), size)
