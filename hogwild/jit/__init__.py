"""Replays a function: its kernels are recorded once, and then run as machine code without its Python.

This package is also the decorator `hogwild.jit`, since the two share their name.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Decorator(ModuleType):
    def __call__(self, function: Callable | None = None, *, strict: bool = False) -> Any:
        """Gives a function that has the effect of `function`, and is faster from its third call on.

        One that cannot be replayed runs eagerly, with one `SlowStepWarning`. With `strict` that is an error.
        """
        from hogwild.jit.function import JitFunction

        if function is None:
            return lambda decorated: JitFunction(decorated, strict)
        return JitFunction(function, strict)


sys.modules[__name__].__class__ = _Decorator
