"""`hogwild.jit`: a function that is replayed where that is known to be right, and runs eagerly otherwise."""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch

from hogwild.jit import exclusion, seams
from hogwild.jit.refusal import SlowStepWarning, explained
from hogwild.jit.replayer import NOT_REPLAYED, Replayer
from hogwild.jit.schedule import FIRST_CALL, Schedule
from hogwild.runtime import dispatch


class JitFunction:
    def __init__(self, function: Callable, strict: bool = False) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"hogwild.jit takes a function or a method, not {function!r:.80}.")
        if strict not in (True, False):
            raise TypeError(f"`strict` must be True or False, not {strict!r}.")
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._is_strict = strict
        self._thread = threading.local()
        self._schedules: list[Schedule] = []
        self._reason: str | None = None
        self._has_warned = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = seams.this_thread
        if state.rehearsal or state.is_replaying or torch.compiler.is_compiling() or dispatch.is_intercepted():
            return self.__wrapped__(*args, **kwargs)  # it is a part of something larger
        replayer = getattr(self._thread, "replayer", None) or self._new_replayer()
        exclusion.threads.enter()
        try:
            result = replayer(args, kwargs)
            if result is not NOT_REPLAYED:
                return result
            if replayer.causes:
                self._tell_why(replayer)
            return self.__wrapped__(*args, **kwargs)
        finally:
            exclusion.threads.leave()

    @property
    def replayed_share(self) -> float:
        """Of the calls so far, from 0 to 1."""
        calls = sum(schedule.calls for schedule in self._schedules)
        return sum(schedule.replayed for schedule in self._schedules) / max(1, calls)

    @property
    def reason(self) -> str | None:
        """Why calls were not replayed, other than for being the first of their kind."""
        return self._reason

    def statements(self) -> str:
        """What the last replay in this thread ran."""
        replayer = getattr(self._thread, "replayer", None)
        return str(replayer.latest.plan) if replayer and replayer.latest else ""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple | str:
        """A copy starts without recordings. Where it has taken its function's name, that name stands for it."""
        found: object = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "<>").split("."):
            found = getattr(found, name, None)
        function = self.__wrapped__
        if found is self and isinstance(function, FunctionType):
            function = _under_another_name(function)
            vars(self)["unjitted"] = function
        return JitFunction, (function, self._is_strict)

    def __getattr__(self, name: str) -> Any:
        """Another process looks for this when it unpickles."""
        if name == "unjitted":
            return self.__wrapped__
        raise AttributeError(name)

    def _new_replayer(self) -> Replayer:
        """Each thread has its own recordings, and so its own buffers."""
        schedule = Schedule(1 if self._is_strict else FIRST_CALL, self._is_strict)
        self._schedules.append(schedule)
        self._thread.replayer = Replayer(self.__wrapped__, schedule)
        return self._thread.replayer

    def _tell_why(self, replayer: Replayer) -> None:
        if replayer.has_given_up and self._has_warned and self._reason:
            return
        if replayer.has_given_up or not replayer.is_only_new:
            self._reason = "; ".join(replayer.causes)
        if replayer.has_given_up:
            name = f"`{getattr(self, '__name__', type(self.__wrapped__).__name__)}`"
            if self._is_strict:
                raise ValueError(f"strict=True, but {name} cannot be replayed: {self._reason}.")
            self._has_warned = True
            warnings.warn(explained(name, replayer.causes), SlowStepWarning, stacklevel=3)


def _under_another_name(function: FunctionType) -> FunctionType:
    copy = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__module__ = function.__module__
    copy.__qualname__ = function.__qualname__.removesuffix(".unjitted") + ".unjitted"
    return copy
