"""Any caller: scripts, `python -c`, notebooks, terminals, and callers that are killed."""

import contextlib
import fcntl
import os
import pty
import signal
import struct
import subprocess
import tempfile
import termios

import psutil
import pytest
import torch
from toys import REPOSITORY, Program, script, wait_until

DEFINITIONS = """
import torch, hogwild
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def forward(self):
        return (self.weight - TARGET) ** 2
def run(**options):
    model = Net()
    descent = lambda params: torch.optim.SGD(params, 0.1)
    hogwild.train(model, [0], lambda model, batch: model(), optimizer=descent, workers=2, steps=300, **options)
    print("reached", round(model.weight.item(), 2))
TARGET = 2
"""


@pytest.mark.parametrize("way", ["script", "-c"])
def test_no_main_guard_after_threads_and_autograd(way, tmp_path):
    code = f"print('top level'){DEFINITIONS}"
    code += "torch.randn(300, 300, requires_grad=True).mm(torch.eye(300)).sum().backward()\n"
    code += "run(progress=False)\nTARGET = 3\nrun(progress=False)"
    output = Program(*([script(tmp_path, code)] if way == "script" else ["-c", code])).finish()
    assert output == "top level\nreached 2.0\nreached 3.0\n"


def test_a_notebook_with_a_class_that_is_redefined(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.start_kernel(env={**os.environ, "IPYTHONDIR": str(tmp_path)})
    client = manager.blocking_client()

    def cell(code):
        parts = []

        def keep(message):
            parts.append(message["content"].get("text") or message["content"].get("evalue") or "")

        client.execute_interactive(code, output_hook=keep, timeout=60)
        return "".join(parts)

    try:
        client.start_channels()
        client.wait_for_ready(60)
        first = cell(DEFINITIONS + "run()")
        assert "reached 2.0" in first and "\r100%|" in first
        assert "reached -2.0" in cell(DEFINITIONS.replace("- TARGET", "+ TARGET") + "run()")
        assert "return self.weight / nothing" in cell(
            DEFINITIONS.replace("(self.weight - TARGET) ** 2", "self.weight / nothing") + "run()"
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


ENDLESS = """
    import pathlib, signal, torch, toys
    def data(worker):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for step, batch in enumerate(torch.utils.data.DataLoader(range(10**9), num_workers=1)):
            if step == 3:
                pathlib.Path(f"training-{worker.rank}").touch()
            yield toys.blobs()
    toys.train(toys.mlp(), data, run_dir="run", evaluate=lambda model: {"one": 1})
"""


def shared_files(process):
    """The path and inode of each piece of shared memory that a process has mapped."""
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/maps") as maps:
        lines = [line.split(maxsplit=5) for line in maps]
        return {(line[5].strip(), line[4]) for line in lines if line[1] == "rw-s" and len(line) == 6}
    return set()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, -2), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signalled_caller_leaves_nothing(number, code, tmp_path):
    program = Program(script(tmp_path, ENDLESS), cwd=tmp_path)
    started = wait_until(lambda: len(list(tmp_path.glob("training-*"))) == 2, 60)
    shared = {file for each in program.family() for file in shared_files(each)}
    os.killpg(program.process.pid, number)  # the whole group, as a terminal does
    program.finish(code, seconds=15)
    ours = "/memfd:hogwild" if hasattr(os, "memfd_create") else tempfile.gettempdir()
    assert started and any(path.startswith(ours) for path, _ in shared)
    assert wait_until(lambda: not [path for path, _ in shared if os.path.exists(path)], 5)
    assert not [each for each in psutil.process_iter() if shared & shared_files(each)]
    if number != signal.SIGKILL:
        assert torch.load(tmp_path / "run/checkpoint.pt")["ledgers"][0]["steps"] >= 6


NAMES_A_SEMAPHORE = """
    import multiprocessing, os, pathlib, toys, hogwild
    def data(worker):
        lock = multiprocessing.get_context("spawn").Lock()
        assert os.path.exists(path := f"/dev/shm/sem.{lock._semlock.name[1:]}")
        pathlib.Path("semaphore").write_text(path)
        yield toys.blobs()
        os._exit(3)
    try:
        toys.train(toys.mlp(), data, workers=1)
    except hogwild.WorkerError as error:
        print("exit code", error.exitcode)
"""


def test_the_semaphores_of_a_dead_worker_are_removed(tmp_path):
    output = Program(script(tmp_path, NAMES_A_SEMAPHORE), cwd=tmp_path).finish()
    assert "exit code 3" in output and "leak" not in output
    assert wait_until(lambda: not os.path.exists((tmp_path / "semaphore").read_text()), 5)


def test_a_scheduler_that_signals_every_process_still_gets_a_checkpoint(tmp_path):
    program = Program(
        script(tmp_path, ENDLESS.replace("SIG_IGN", "SIG_DFL").replace("workers=1", "workers=0")), cwd=tmp_path
    )
    wait_until(lambda: len(list(tmp_path.glob("training-*"))) == 2, 60)
    for process in program.family():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    program.finish(code=None, seconds=15)
    assert program.process.returncode and torch.load(tmp_path / "run/checkpoint.pt")["ledgers"][0]["steps"] >= 6


@pytest.mark.parametrize("columns", [40, 100])
def test_the_bar_fits_a_terminal(columns):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    arguments = ["-m", "hogwild", "train", "--seconds", "1", "--workers", "0"]
    program = Program(*arguments, cwd=REPOSITORY, stdout=subprocess.DEVNULL, stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # Linux's end of file on a terminal
        while piece := os.read(screen, 4096):
            shown += piece
    os.close(screen)
    program.finish()
    drawing = shown.decode().partition("\n")[2]
    frames = [frame for frame in drawing.split("\r") if "|" in frame]
    assert drawing.count("\n") == 1 and max(map(len, frames)) <= columns
    assert frames[-1].startswith("100%|") and "loss" in frames[-1]
    assert all((word in frames[-1]) == (columns == 100) for word in ("accuracy", "left", "samples/s"))


LEFT_AS_IT_WAS = """
    import multiprocessing, os, random, signal, threading, warnings, numpy, torch, toys, hogwild

    def state():
        return {
            "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
            "start method": multiprocessing.get_start_method(allow_none=True),
            "environment": dict(os.environ),
            "torch threads": torch.get_num_threads(),
            "threads": threading.active_count(),
            "draws": [torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()],
            "grad mode": torch.is_grad_enabled(),
        }

    torch.set_num_threads(3)
    model = toys.mlp(torch.nn.Dropout())
    toys.sgd(model.parameters())  # torch sets a variable when it builds its first optimizer
    weight, view = model[0].weight, model[0].weight.detach()[0]
    for options in ({"workers": 0}, {"workers": 2}, {"workers": 0, "compile": True}):
        with torch.no_grad():
            before, start = state(), weight.clone()
            toys.train(model, evaluate=hogwild.accuracy(toys.blobs()), progress=True, **options)
            assert not (changed := [name for name, value in state().items() if value != before[name]]), changed
        assert model[0].weight is weight and weight.grad is None
        assert torch.equal(view, weight[0]) and not torch.equal(weight, start)
"""


def test_the_caller_is_left_as_it_was(tmp_path):
    """In a fresh process, since an earlier test's run would already have made the change that is looked for."""
    assert Program(script(tmp_path, LEFT_AS_IT_WAS)).finish().count("Trained") == 3
