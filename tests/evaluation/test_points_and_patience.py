"""Evaluations at fixed steps, and early stopping."""

import os
import signal
import time

import pytest
import torch
from torch import nn
from toys import assert_same, blobs, classify, first_time, in_order, mlp, serial, sgd, train, wait_until

import hogwild

IN_ORDER = {"batch_size": 8, "shuffle": False, "optimizer": sgd}


@pytest.mark.parametrize(
    ("every", "steps"), [("epoch", [12, 24, 36, 48, 60]), ("2 Epochs", [24, 48, 60]), ("25 steps", [25, 50, 60])]
)
@pytest.mark.parametrize("stream", [False, True])
def test_racing_workers_are_scored_at_exactly_that_step_by_a_slow_evaluator(every, steps, stream):
    def data(worker):
        return iter(torch.arange(96).split(8)[worker.rank * 5 : 5 + worker.rank * 7])

    def evaluate(model):
        time.sleep(0.05)
        return {"visits": model.weight.sum().neg(), "step": hogwild.current_worker().step}

    model = nn.Embedding(96, 1, sparse=True, _weight=torch.zeros(96, 1))
    options = {"optimizer": lambda params: torch.optim.SGD(params, 1), "evaluate": evaluate, "eval_every": every}
    if not stream:
        options |= {"batch_size": 8, "shuffle": False}
    result = train(
        model, data if stream else torch.arange(96), lambda model, batch: model(batch).sum(), epochs=5, **options
    )
    assert [each.step for each in result.history] == steps
    assert [each.metrics for each in result.history] == [{"visits": 8 * step, "step": step} for step in steps]


def test_a_callback_stops_at_the_same_step_every_time():
    def callback(evaluation):
        return evaluation.step == 10

    result = train(mlp(), batch_size=8, epochs=99, eval_every="5 steps", evaluate=lambda _: {}, callback=callback)
    assert (result.steps, result.stopped, len(result.history)) == (10, "callback", 2)


def test_a_callback_needs_no_evaluate():
    result = train(mlp(), seconds=60, eval_every=0.05, callback=lambda evaluation: evaluation.train["loss"] < 0.5)
    assert result.stopped == "callback" and result.history[0].metrics == {}


def best_at(*steps):
    """Member 0 is best at the first of these steps, and so on."""

    def evaluate(model):
        worker = hogwild.current_worker()
        return {"error": abs(worker.step - steps[worker.member or 0])}

    return {**IN_ORDER, "evaluate": evaluate, "minimize": "error", "eval_every": "4 steps", "patience": 2}


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1}, {"mode": "sync"}])
def test_patience_stops_and_restores_across_a_resume(options, tmp_path):
    model, options = mlp(), {**best_at(12), **options, "run_dir": tmp_path, "resume": True}
    expected = {steps: serial(model, in_order(blobs(), 8, 3)[:steps]) for steps in (10, 12, 20)}
    for limit, stopped, best in ((10, "steps", 10), (18, "steps", 12), (99, "patience", 12), (99, "patience", 12)):
        result = train(model, steps=limit, **options)
        assert (result.stopped, result.steps) == (stopped, min(limit, 20))
        assert_same(model, expected[best])
        torch.testing.assert_close(torch.load(tmp_path / "model.pt"), model.state_dict())
    torch.testing.assert_close(torch.load(tmp_path / "checkpoint.pt")["model"], expected[20].state_dict())


def test_patience_with_racing_workers_goes_by_epochs():
    def evaluate(model):
        return {"step": hogwild.current_worker().step, "bias": model[0].bias[0]}

    result = train(mlp(), seconds=60, evaluate=evaluate, minimize="step", patience=2)
    assert [evaluation.step for evaluation in result.history] == [2, 4, 6] and result.best == result.history[0]
    with pytest.raises(ValueError, match="not by the clock"):
        train(mlp(), evaluate=evaluate, minimize="step", eval_every=0.05, patience=2)
    assert result.stopped == "patience" and result.model[0].bias[0] == result.history[0].metrics["bias"]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_member_stops_and_is_restored_by_its_own_score(workers, capsys):
    model, best = mlp(), (8, 20, 4, 12)
    result = train(model, mode="independent", members=4, workers=workers, epochs=9, progress=True, **best_at(*best))
    assert (result.stopped, result.steps) == ("patience", 28)
    for member, steps in zip(result.model, best, strict=True):
        assert_same(member, serial(model, in_order(blobs(), 8, 3)[:steps]), 1e-4)
    assert capsys.readouterr().out.count("stopped by patience, best at step") == 4


@pytest.mark.parametrize("fault", ["Ctrl-C between two points", "an evaluation that fails at a point"])
def test_the_means_of_an_unrecorded_evaluation_go_to_the_next_one(fault, tmp_path):
    def loss(model, batch):
        if "Ctrl-C" in fault and hogwild.current_worker().step == 7 and first_time(tmp_path / "struck"):
            os.kill(caller, signal.SIGINT)
            time.sleep(0.5)
        return classify(model, batch)

    def evaluate(model):
        if "fails" in fault and hogwild.current_worker().step == 10 and first_time(tmp_path / "struck"):
            raise OSError("the disk is busy")
        return {"score": 1}

    caller = os.getpid()
    options = {"workers": 1, "batch_size": 8, "steps": 10, "eval_every": "5 steps", "maximize": "score", "tune": False}
    with pytest.raises((KeyboardInterrupt, hogwild.WorkerError)):
        train(mlp, loss=loss, evaluate=evaluate, run_dir=tmp_path / "run", **options)
    resumed = train(mlp, loss=loss, evaluate=evaluate, run_dir=tmp_path / "run", resume=True, **options)
    unbroken = train(mlp, loss=loss, evaluate=evaluate, **options)
    assert [own.train for own in resumed.history] == [pytest.approx(own.train) for own in unbroken.history]


class Clocked(nn.Sequential):
    """It knows the step of its weights, as an attribute and as extra state."""

    seen = 0

    def forward(self, inputs):
        if self.training:
            self.seen = hogwild.current_worker().step
        return super().forward(inputs)

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


@pytest.mark.parametrize("mode", ["shared", "independent"])
@pytest.mark.parametrize("fault", ["kill", "exception", "Ctrl-C"])
@pytest.mark.parametrize("older_keys", [{}, {"channels_last": True}], ids=["this version", "0.3.0"])
def test_a_resumed_run_scores_a_snapshot_that_training_had_passed(older_keys, fault, mode, monkeypatch, tmp_path):
    def loss(model, batch):
        if hogwild.current_worker().step == 12:
            (tmp_path / "passed").touch()
        return classify(model, batch)

    def evaluate(model):
        if hogwild.current_worker().step == 10 and first_time(tmp_path / "struck"):
            assert wait_until((tmp_path / "passed").exists, 30)
            if fault == "exception":
                raise OSError("the disk is busy")
            os.kill(*((os.getpid(), signal.SIGKILL) if fault == "kill" else (caller, signal.SIGINT)))
            time.sleep(60)
        seen = max(module.seen for module in model.modules() if isinstance(module, Clocked))
        return {"score": -abs(seen - 9), "loss": classify(model, blobs())}

    def run(folder, **more):
        options = {
            "workers": 1,
            "batch_size": 8,
            "steps": 20,
            "eval_every": "5 steps",
            "maximize": "score",
            "tune": False,
        }
        options |= {"mode": mode, "members": 2} if mode == "independent" else {}
        return train(
            lambda: Clocked(*mlp()), loss=loss, evaluate=evaluate, run_dir=tmp_path / folder, **options, **more
        )

    caller = os.getpid()
    monkeypatch.setattr("hogwild.driver.monitor.INTERRUPT_GRACE_SECONDS", 0.5)
    with pytest.raises((KeyboardInterrupt, hogwild.WorkerError)):
        run("broken")
    assert torch.load(tmp_path / "broken/checkpoint.pt")["unscored"]["evaluation"]["step"] == 10
    saved = torch.load(tmp_path / "broken/checkpoint.pt")
    saved["unscored"]["moment"] |= older_keys
    torch.save(saved, tmp_path / "broken/checkpoint.pt")
    resumed = run("broken", resume=True)
    unbroken = run("unbroken")
    assert [(own.step, own.metrics) for own in resumed.history] == [(own.step, own.metrics) for own in unbroken.history]
    assert [own.train for own in resumed.history] == [pytest.approx(own.train) for own in unbroken.history]
    torch.testing.assert_close(*(torch.load(tmp_path / folder / "best.pt") for folder in ("broken", "unbroken")))
    assert torch.load(tmp_path / "broken/checkpoint.pt")["unscored"] is None


@pytest.mark.parametrize("patience", [None, 1])
@pytest.mark.parametrize("workers", [0, 1])
def test_the_best_weights_have_the_extra_state_of_their_step(workers, patience, tmp_path):
    options = {"batch_size": 8, "steps": 20, "eval_every": "5 steps", "maximize": "score", "patience": patience}
    model = Clocked(*mlp())
    train(model, workers=workers, evaluate=lambda own: {"score": -abs(own.seen - 9)}, run_dir=tmp_path, **options)
    assert torch.load(tmp_path / "best.pt")["_extra_state"] == {"seen": 9}
    assert model.seen == (9 if patience else 19)
