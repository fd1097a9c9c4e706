import collections
import os
import signal

import psutil
import pytest
import torch
from toys import wait_until

from hogwild.jit.recording import Recording
from hogwild.runtime.process.launcher import fork_server
from hogwild.speedups.stacking import turns
from hogwild.speedups.step import GatedStep
from hogwild.worker import WORKER_MODULES

# A shell starts background jobs with Ctrl-C ignored, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def server():
    """One fork server for all tests in this process spares each the import of torch."""
    with fork_server(1, [*WORKER_MODULES, "pytest", "psutil", "torch._dynamo"]) as running:
        yield running.process.pid


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def no_child_is_left(server):
    torch.manual_seed(0)
    yield

    def others():
        return [child for child in psutil.Process().children(recursive=True) if child.pid != server]

    assert wait_until(lambda: not others(), 3), [child.cmdline() for child in others()]


@pytest.fixture
def ran(monkeypatch):
    """For workers=0: how many real steps each speed-up took."""
    counts = collections.Counter()

    def counting(method):
        def counted(self, gate, *arguments):
            result = method(self, gate, *arguments)
            counts[gate.name] += gate.reason is None
            return result

        return counted

    def replay(*arguments, run=Recording.run):
        result = run(*arguments)
        counts["replayed step"] += 1
        return result

    monkeypatch.setattr(Recording, "run", replay)
    monkeypatch.setattr(GatedStep, "_run", counting(GatedStep._run))
    monkeypatch.setattr(turns._Group, "_step_together", counting(turns._Group._step_together))
    return counts


@pytest.fixture
def soon(monkeypatch):
    """For workers=0: a default run replays from its second step."""
    monkeypatch.setattr("hogwild.worker.replayed.FIRST_REPLAY", 1)


@pytest.fixture
def stacks(monkeypatch):
    """For workers=0: members are stacked on the CPU, as they are on a GPU."""
    monkeypatch.setattr("hogwild.speedups.build.STACKING_DEVICES", ("cpu",))


@pytest.fixture
def four_cpus(monkeypatch):
    monkeypatch.setattr("hogwild.distributed.cluster.available_cpus", lambda: 4)
