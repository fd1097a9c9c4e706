import os
import signal

import psutil
import pytest
import torch
from toys import use_cheap_back_end, wait_until

from hogwild.runtime.process.launcher import fork_server
from hogwild.worker import WORKER_MODULES

# A shell starts background jobs with Ctrl-C ignored, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def server():
    """One fork server for all tests in this process spares each the import of torch."""
    with fork_server(1, [*WORKER_MODULES, "pytest", "psutil", "hogwild.tuning.compiled.runner"]) as running:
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
def cheap_back_end(monkeypatch):
    """For workers=0."""
    use_cheap_back_end(monkeypatch.setattr)
