"""The life of a child: build one object, answer calls of its methods, exit."""

import ctypes
import faulthandler
import os
import select
import signal
import socket
import sys
import time
import traceback
import warnings
from contextlib import suppress
from types import GeneratorType

from hogwild.runtime import channel, internals, randomness
from hogwild.runtime.process import hashing
from hogwild.runtime.process.failures import describe_exception
from hogwild.runtime.process.imports import ImportWatch
from hogwild.runtime.process.tracker import start_trackers_outside_group
from hogwild.runtime.serialization.payload import Payload, pack

STACK_SIGNAL = "SIGUSR2"
_PR_SET_PDEATHSIG = 1
_AWAKE_SECONDS = 0.002
_caller: socket.socket | None = None


def notify_caller(notice: object) -> None:
    """A `Warning` is issued in the caller. Outside a child, nothing happens."""
    if _caller is not None and os.getpgrp() == os.getpid():  # a DataLoader's process inherits the socket
        pack(notice).send(_caller, channel.NOTICE)


def warn_caller(text: str, category: type[Warning] = UserWarning) -> None:
    """Once for all children, or here if this is the caller."""
    notify_caller(category(text)) if _caller else warnings.warn(text, category, stacklevel=2)


def refuse_nested_run() -> None:
    """A child that imports the user's script would otherwise start children that import it too."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())] if _caller else []
    scripts = [frame for frame in frames if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__")]
    if scripts:
        raise RuntimeError(
            f"a worker imported {scripts[0].f_code.co_filename}, whose top level starts a run again. "
            'Put that call under a main guard: if __name__ == "__main__":'
        )


def main(connection: socket.socket, log: channel.Descriptor, server: int) -> int:
    global _caller
    _caller = connection
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server:  # it died before the line above took effect
        return 1
    faulthandler.enable(log.number)
    faulthandler.register(signal.Signals[STACK_SIGNAL], log.number)
    internals.forget_exit_handlers()
    start_trackers_outside_group()
    randomness.seed_all(int.from_bytes(os.urandom(4)))  # a fork repeats the server's draws
    try:
        _answer_calls(connection)
        internals.run_exit_handlers()
        return 0
    except BaseException as error:
        exitcode = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
        _flush()
        pack((describe_exception(error), exitcode)).send(connection, channel.FAILED)
        return exitcode
    finally:
        _flush()


def _answer_calls(connection: socket.socket) -> None:
    settings, startup = Payload.receive(connection).open()
    settings.apply()
    imports = ImportWatch()
    constructor, module_globals, named_values = startup.open()
    module_globals.apply()
    named_values.apply()
    if named_values.names_hash:
        hashing.refuse_hash_of_text(settings.hash_fingerprint)
    service = constructor.build()
    pack(None).send(connection)
    while True:
        _stay_awake(connection)
        kind, content, files = channel.receive(connection)
        request: Payload[tuple[str, tuple, dict]] = Payload(content, files)
        method, args, kwargs = request.open()
        reply = getattr(service, method)(*args, **kwargs)
        if method == "close":
            notify_caller(imports.libraries())
            return
        if isinstance(reply, GeneratorType):
            for notice in filter(None, reply):
                notify_caller(notice)
            reply = None
        if kind != channel.NOTICE:
            service.pack_reply(reply).send(connection)


def _stay_awake(connection: socket.socket) -> None:
    """Waking a sleeping core costs more than a short call does, and a pool's calls come close together."""
    poll = select.poll()
    deadline = time.monotonic() + _AWAKE_SECONDS
    poll.register(connection, select.POLLIN)
    while not poll.poll(0) and time.monotonic() < deadline:
        os.sched_yield()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
