"""The fork server. It runs no tensor operation, so it has no thread pool that a fork could break."""

import gc
import importlib
import math
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress

from hogwild.runtime import channel

_PATIENCE = 0.2


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[2]))
    caller = int(sys.argv[3])
    # A scheduler may signal every process of a job; the caller still needs the exit codes to save.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    with suppress(ValueError, OSError):  # a child holds each shared tensor's file twice while it unpacks them
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    _import_while_caller_lives([*sys.argv[4:], "hogwild.runtime.process.child"], caller)
    children: dict[int, socket.socket] = {}
    try:
        _serve(control, caller, children)
    finally:
        signal.set_wakeup_fd(-1)  # its socket has closed, and each child's end would print an error
        for pid in children:
            _kill_group(pid)
        for pid in children:
            os.waitpid(pid, 0)
    os._exit(0)


def _import_while_caller_lives(modules: list[str], caller: int) -> None:
    if all(name in sys.modules for name in modules):
        return
    imported = threading.Event()

    def watch() -> None:
        while not imported.wait(_PATIENCE):
            if os.getppid() != caller:
                os._exit(0)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    gc.disable()
    for name in modules:
        with suppress(Exception):  # a child that needs it meets the same error, and can say what it costs
            importlib.import_module(name)
    gc.freeze()  # a child's collector would otherwise write to, and so copy, every page of objects
    gc.enable()
    imported.set()
    watcher.join()


def _serve(control: socket.socket, caller: int, children: dict[int, socket.socket]) -> None:
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    idle_until = math.inf
    # End of file is not enough: a process that the caller forked keeps the control socket open.
    while os.getppid() == caller and time.monotonic() < idle_until:
        poll = select.poll()
        poll.register(control, select.POLLIN)
        poll.register(woken, select.POLLIN)
        ready = dict(poll.poll(_PATIENCE * 1000))
        if woken.fileno() in ready:
            woken.recv(4096)
        _reap(children)
        if control.fileno() in ready:
            try:
                kind, payload, files = channel.receive(control)
            except EOFError:
                return
            idle_until = time.monotonic() + float(payload) if kind == channel.IDLE else math.inf
            if kind == channel.IDLE:
                continue
            if kind == channel.NOTICE:
                _import_while_caller_lives(payload.decode().split(), caller)
                continue
            log = files.pop()
            connection = socket.socket(fileno=os.dup(files[0].number))
            del files
            pid = _fork(connection, log, [control, woken, waker, *children.values()])
            children[pid] = connection
            channel.send(connection, channel.STARTED, str(pid).encode())


def _fork(connection: socket.socket, log: channel.Descriptor, foreign: list[socket.socket]) -> int:
    from hogwild.runtime.process import child

    connection.setblocking(True)
    server = os.getpid()
    pid = os.fork()
    if pid:
        # Both sides make the group, so that it exists before anyone can try to kill it.
        with suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    exitcode = 1
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for other in foreign:
            other.close()
        exitcode = child.main(connection, log, server)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exitcode)


def _reap(children: dict[int, socket.socket]) -> None:
    while children:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            return
        _kill_group(pid)  # its own children, such as a DataLoader's
        with children.pop(pid) as connection:
            channel.send(connection, channel.EXITED, str(os.waitstatus_to_exitcode(status)).encode())


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
