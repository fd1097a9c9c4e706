"""A failure of any kind, in any phase, surfaces soon and leaves nothing."""

import ctypes
import os
import signal
import sys
import time
import weakref

import pytest
import torch
from toys import Notes, blobs, first_time, mlp, train

import hogwild
from hogwild.driver import monitor, saving, supervisor
from hogwild.runtime.process import handles


def raise_error():
    raise LookupError("the user's own words")


def raise_huge_error():
    raise LookupError("x" * 1_000_000)


KINDS = {
    "raise": (raise_error, r"(?s)LookupError: the user's own words.*in raise_error", 1),
    "huge": (raise_huge_error, "characters left out", 1),
    "sys.exit": (lambda: sys.exit(0), "SystemExit", 0),
    "os._exit": (lambda: os._exit(3), "exited with code 3", 3),
    "early 0": (lambda: os._exit(0), "exited with code 0 before its work was done", 0),
    "segfault": (lambda: ctypes.string_at(0), r"(?s)SIGSEGV.*test_failures.py", -signal.SIGSEGV),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL.*out of memory", -signal.SIGKILL),
}


class Bomb:
    def __init__(self, fail):
        self.fail = fail

    def __reduce__(self):
        return self.fail, ()


def arguments_for(phase, fail):
    def data(worker):
        yield blobs()
        if worker.rank == 1:
            fail()
        while True:
            yield blobs()

    def at_exit(worker):
        try:
            while True:
                yield blobs()
        finally:
            import atexit

            atexit.register(fail)

    bomb = Bomb(fail)
    return {
        "unpickling": {"loss": lambda model, batch: bomb},
        "start": {"optimizer": lambda params: fail()},
        "data": {"data": data},
        "step": {"loss": lambda model, batch: fail()},
        "evaluation": {"evaluate": lambda model: fail(), "eval_every": 0.01},
        "last evaluation": {"evaluate": lambda model: fail(), "eval_every": 99, "steps": 3},
        "exit": {"data": at_exit, "steps": 4},
    }[phase]


PHASES = ["unpickling", "start", "data", "step", "evaluation", "last evaluation"]
TABLE = [(kind, phase) for kind in KINDS for phase in PHASES] + [
    (kind, "exit") for kind in ("os._exit", "segfault", "kill")
]


@pytest.mark.parametrize(("kind", "phase"), TABLE)
def test_failure_kinds_by_phase(kind, phase, tmp_path):
    (action, message, exitcode), notes = KINDS[kind], Notes(tmp_path)
    with pytest.raises(hogwild.WorkerError, match=message) as caught:
        train(mlp(), seconds=60, **arguments_for(phase, lambda: notes.add(time.monotonic()) or action()))
    assert time.monotonic() - notes.read()[0] < 5
    error = caught.value
    assert error.exitcode == exitcode and len(str(error)) < 30_000
    assert error.rank in ([None] if "evaluation" in phase else [1] if phase == "data" else [0, 1])
    assert str(error).startswith("the evaluator" if error.rank is None else f"worker {error.rank}")


def test_a_child_that_dies_with_a_large_job_unread():
    bomb, ballast = Bomb(lambda: os._exit(1)), "x" * 5_000_000
    with pytest.raises(hogwild.WorkerError, match="exited with code 1"):
        train(mlp(), loss=lambda model, batch: (ballast, bomb))


def test_a_worker_runs_its_own_finalizers_at_exit_and_not_those_of_the_fork_server(tmp_path):
    notes = Notes(tmp_path)

    def optimizer(params):
        inherited = [each for each in weakref.finalize._registry if "_del_library" in repr(each.peek()[1])]
        weakref.finalize(torch, notes.add, [len(inherited), sum(each.atexit for each in inherited)])
        return torch.optim.SGD(params, 0.1)

    train(mlp(), optimizer=optimizer, workers=1)
    [(inherited, due_at_exit)] = notes.read()
    assert inherited > 0 and due_at_exit == 0


def stuck_forever():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1000)


def stuck_data(worker):
    while True:
        yield blobs()
        if worker.rank == 1:
            stuck_forever()


def test_a_stuck_worker_is_named_with_its_stack_and_holds_up_nobody(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(handles, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(monitor, "GRACE_SECONDS", 0.3)
    monkeypatch.setattr(saving, "FIRST_CHECKPOINT_SECONDS", 0.2)
    monkeypatch.setattr(supervisor, "PAUSE_PATIENCE_SECONDS", 0.4)
    result = train(mlp(), stuck_data, seconds=2, run_dir=tmp_path, evaluate=lambda model: {"one": 1}, eval_every=0.1)
    told = capsys.readouterr().err
    assert "worker 1 has made no progress" in told and "in stuck_forever" in told
    assert "worker 1 did not stop and is killed" in told
    assert len({each.step for each in result.history if each.seconds > 1}) > 1


def test_a_failure_ends_a_run_whose_other_worker_ignores_sigterm():
    def data(worker):
        yield from stuck_data(worker) if worker.rank else [blobs()] * 50
        raise_error()

    with pytest.raises(hogwild.WorkerError, match="worker 0"):
        train(mlp(), data)


@pytest.mark.parametrize("culprit", ["callback", "evaluate"])
def test_a_failure_beside_training_loses_no_step(culprit, tmp_path):
    model, options = mlp(), {"evaluate": lambda model: {"one": 1}, culprit: lambda _: raise_error()}
    with pytest.raises((LookupError, hogwild.WorkerError), match="own words"):
        train(model, seconds=60, eval_every=0.05, run_dir=tmp_path, **options)
    torch.testing.assert_close(torch.load(tmp_path / "checkpoint.pt")["model"], model.state_dict())


def killing_loss(notes, marker, at):
    def loss(model, batch):
        if at in batch[0] and first_time(marker):
            os.kill(os.getpid(), signal.SIGKILL)
        return notes.loss(model, batch)

    return loss


@pytest.mark.parametrize("form", ["tensors", "function", "independent"])
def test_a_killed_worker_is_replaced_and_its_share_trained(form, tmp_path, capsys):
    notes, numbers = Notes(tmp_path), torch.arange(200)

    def function(worker):
        return in_fives(numbers[worker.rank :: worker.count])

    def in_fives(share):
        return [(part,) for part in share.split(5)]

    options = {"data": function} if form == "function" else {"data": (numbers,), "batch_size": 5}
    mode = form if form == "independent" else "shared"
    loss = killing_loss(notes, tmp_path / "killed", 101)
    result = train(mlp(), loss=loss, mode=mode, restarts=1, optimizer=hogwild.optim.Adam, **options)
    seen = sorted(notes.flat())
    assert seen == sorted(list(range(200)) * (2 if mode == "independent" else 1))
    assert result.steps == 40 and "It is replaced; 0 restarts are left" in capsys.readouterr().err


def test_the_others_do_not_wait_for_a_replacement(tmp_path):
    steps, starts = Notes(tmp_path), Notes(tmp_path)

    def optimizer(params):
        if (tmp_path / "killed").exists():
            starts.add(len(steps.read()))
            time.sleep(0.5)
            starts.add(len(steps.read()))
        return torch.optim.Adam(params)

    train(
        mlp(),
        (torch.arange(500),),
        killing_loss(steps, tmp_path / "killed", 7),
        optimizer=optimizer,
        restarts=1,
        seconds=1.5,
    )
    assert starts.read()[1] > starts.read()[0] + 5


def test_restarts_run_out_and_exceptions_are_not_retried(tmp_path):
    for action, attempts in ((KINDS["kill"][0], 3), (raise_error, 1)):
        notes = Notes(tmp_path)
        with pytest.raises(hogwild.WorkerError):
            train(mlp(), loss=lambda *_, n=notes, a=action: n.add(1) or a(), workers=1, restarts=2)
        assert len(notes.read()) == attempts


def test_a_killed_worker_leaves_a_checkpoint_that_skips_no_sample(tmp_path):
    notes = Notes(tmp_path)
    options = {"batch_size": 5, "run_dir": tmp_path / "run", "resume": True}
    arguments = (torch.arange(300),), killing_loss(notes, tmp_path / "killed", 150)
    with pytest.raises(hogwild.WorkerError, match="SIGKILL"):
        train(mlp(), *arguments, **options)
    assert train(mlp(), *arguments, workers=3, **options).steps == 60
    assert sorted(notes.flat()) == list(range(300))
