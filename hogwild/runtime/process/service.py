"""What a child process is: one object, whose methods the caller calls."""

from collections.abc import Callable
from typing import Concatenate, Generic, ParamSpec, TypeVar

from hogwild.runtime.serialization.module_state import ModuleGlobals, NamedValues
from hogwild.runtime.serialization.payload import CopyOnWriteArena, Payload, pack


class Service:
    """A method that is a generator is run to its end, and what it yields, unless None, is a notice to the caller.

    In the caller's own process it may pause at each yield.
    """

    def pack_reply(self, reply: object) -> Payload:
        return pack(reply)

    def close(self) -> None:
        """The last call before the child exits."""

    def release(self) -> None:
        """For one that runs in the caller, in place of a kill: end whatever processes it has started."""


S = TypeVar("S", bound=Service)
R = TypeVar("R")
P = ParamSpec("P")


class Constructor(Generic[S]):
    """Tells any number of children which service to build."""

    def __init__(self, build: Callable[P, S], *args: P.args, **kwargs: P.kwargs) -> None:
        self._call = build, args, kwargs

    def build(self) -> S:
        build, args, kwargs = self._call
        return build(*args, **kwargs)

    def pack(self, arena: CopyOnWriteArena | None = None) -> "Payload[Startup[S]]":
        return pack((self, ModuleGlobals.capture(), NamedValues([])), arena)


Startup = tuple[Constructor[S], ModuleGlobals, NamedValues]


class Request(Generic[S, R]):
    """A call of a service's method, such as `Request(WorkerService.train, ...)`. It is pickled only once."""

    def __init__(self, method: Callable[Concatenate[S, P], R], *args: P.args, **kwargs: P.kwargs) -> None:
        self.call = method.__name__, args, kwargs
        self._payload: Payload | None = None

    def packed(self, packer: Callable[[object], Payload]) -> "Request[S, R]":
        self._payload = packer(self.call)
        return self

    @property
    def payload(self) -> Payload:
        self._payload = self._payload or pack(self.call)
        return self._payload


class Future(Generic[R]):
    """`value` exists once `done` is true. That of a child that dies is never done."""

    value: R
    done = False

    def set(self, value: R) -> None:
        self.value = value
        self.done = True
