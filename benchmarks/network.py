"""Hosts as network namespaces on one switch, which reach nothing but each other. It needs root and iproute2."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
import uuid

import psutil

from benchmarks.measuring import REPOSITORY


def _ip(line):
    return subprocess.run(["ip", *line.split()], check=True, capture_output=True, text=True).stdout


def is_possible():
    if not shutil.which("ip"):
        return False
    try:
        with Network(1):
            return True
    except subprocess.CalledProcessError:
        return False


class Network(contextlib.ExitStack):
    """With `delay`, a packet takes that many milliseconds from host to host. That needs vdeplug and vde-wirefilter."""

    def __init__(self, count, delay=0):
        super().__init__()
        self._switch, self._delay = f"hogwild-{uuid.uuid4().hex[:8]}", delay
        self._hosts = [f"{self._switch}-{rank}" for rank in range(count)]

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            for name in (self._switch, *self._hosts):
                _ip(f"netns add {name}")
                self.callback(self._remove, name)
            _ip(f"-n {self._switch} link add bridge0 up type bridge")
            for rank in range(len(self._hosts)):
                self._plug_in(rank)
            undo.pop_all()
        return self

    def cut(self, rank):
        """Its packets vanish, and neither side is told."""
        _ip(f"-n {self._switch} link set port{rank} nomaster")

    def mend(self, rank):
        _ip(f"-n {self._switch} link set port{rank} master bridge0 up")

    def torchrun(self, rank, *arguments, output):
        """As the manual starts a node."""
        place = ["--nnodes", len(self._hosts), "--nproc-per-node", 1, "--node-rank", rank, "--master-addr", "10.77.0.1"]
        command = ["ip", "netns", "exec", self._hosts[rank], sys.executable, "-m", "torch.distributed.run", *place]
        env = {**os.environ, "GLOO_SOCKET_IFNAME": f"eth{rank}"}
        return self._start([*command, *arguments], cwd=REPOSITORY, env=env, stdout=output, stderr=subprocess.STDOUT)

    def processes(self, rank):
        return _processes(self._hosts[rank])

    def _plug_in(self, rank):
        switch, host = self._switch, self._hosts[rank]
        if self._delay:
            self._wire(f"eth{rank}", f"port{rank}")
        else:
            _ip(f"-n {switch} link add eth{rank} type veth peer name port{rank}")
        _ip(f"-n {switch} link set eth{rank} netns {host}")
        _ip(f"-n {host} address add 10.77.0.{rank + 1}/24 dev eth{rank}")
        _ip(f"-n {host} link set eth{rank} up")
        _ip(f"-n {host} link set lo up")
        self.mend(rank)

    def _wire(self, *ends):
        """Two tap devices, with a filter in each direction that holds packets back."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        plugs = [
            self._start(["ip", "netns", "exec", self._switch, "vde_plug", f"tap://{end}"], **pipes) for end in ends
        ]
        for source, target in (plugs, plugs[::-1]):
            self._start(
                ["wirefilter", "-d", self._delay / 2],
                stdin=source.stdout,
                stdout=target.stdin,
                stderr=subprocess.DEVNULL,
            )
        for plug, end in zip(plugs, ends, strict=True):
            while plug.poll() is None and f"{end}:" not in _ip(f"-n {self._switch} link"):
                time.sleep(0.02)

    def _start(self, command, **options):
        process = self.enter_context(subprocess.Popen(list(map(str, command)), **options))
        self.callback(process.kill)
        return process

    def _remove(self, name):
        for process in _processes(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        _ip(f"netns delete {name}")


def _processes(namespace):
    found = []
    for pid in _ip(f"netns pids {namespace}").split():
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(int(pid)))
    return found
