"""Shared mode against the serial loop, and the effect of each option."""

import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from toys import Notes, assert_same, blobs, classify, in_order, metrics_lines, mlp, serial, sgd, train, wait_until

import hogwild
from hogwild.runtime.process import cpus

OPTIMIZERS = {
    "default": None,
    "sgd": sgd,
    "nesterov": lambda params: torch.optim.SGD(params, 0.1, 0.9, nesterov=True, weight_decay=0.01),
    "dampened": lambda params: torch.optim.SGD(params, 0.1, 0.9, dampening=0.5),
    "adamw": lambda params: torch.optim.AdamW(params, 0.01, amsgrad=True),
    "two": lambda params: [torch.optim.RMSprop(params[:2], 0.001), sgd(params[2:])],
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_worker_equals_the_serial_loop(name, workers):
    model = mlp()
    expected = serial(model, in_order(blobs(), 20, 3), OPTIMIZERS[name] or torch.optim.Adam)
    result = train(model, optimizer=OPTIMIZERS[name], workers=workers, batch_size=20, shuffle=False, epochs=3)
    assert_same(model, expected)
    assert (result.model, result.steps, result.samples, result.stopped) == (model, 15, 288, "epochs")


def test_clipping_and_schedule_equal_the_serial_loop():
    model, options = mlp(), {"optimizer": sgd, "schedule": lambda progress: 1 - progress}
    expected = serial(model, in_order(blobs(), 16, 2), clip=0.2, **options)
    train(model, workers=1, batch_size=16, shuffle=False, epochs=2, clip_grad_norm=0.2, **options)
    assert_same(model, expected)


def test_workers_are_other_processes_that_write_one_model(tmp_path):
    notes, model = Notes(tmp_path), mlp()

    def loss(model, batch):
        notes.add(os.getpid())
        return classify(model, batch)

    result = train(model, blobs(2000), loss, optimizer=sgd, epochs=3, evaluate=hogwild.accuracy(blobs(500, 1)))
    assert len(set(notes.read()) - {os.getpid()}) == 2
    assert result.history[-1].metrics == hogwild.accuracy(blobs(500, 1))(model)
    assert result.history[-1].metrics["accuracy"] > 0.9


def test_steps_are_exact_on_an_endless_iterator(tmp_path):
    notes = Notes(tmp_path)

    def endless(worker):
        while True:
            yield torch.tensor([worker.rank])

    result = train(mlp(), endless, notes.loss, workers=3, steps=101, evaluate=lambda model: {"one": 1})
    assert len(notes.read()) == result.steps == result.history[-1].step == 101
    assert result.stopped == "steps" and set(notes.flat()) == {0, 1, 2}


@pytest.mark.parametrize(
    ("limits", "stopped"),
    [({"epochs": 2, "steps": 99}, "epochs"), ({"epochs": 99, "steps": 7}, "steps"), ({"seconds": 0.3}, "seconds")],
)
def test_the_first_limit_ends_the_run(limits, stopped):
    result = train(mlp(), **limits)
    assert result.stopped == stopped
    assert result.seconds >= 0.3 if stopped == "seconds" else result.steps == {"epochs": 4, "steps": 7}[stopped]


def test_a_fast_worker_takes_over_from_a_slow_one(tmp_path):
    notes = Notes(tmp_path)

    def endless(worker):
        while True:
            time.sleep(0.05 * worker.rank)
            yield torch.tensor([worker.rank])

    train(mlp(), endless, notes.loss, steps=200)
    assert len(notes.flat()) == 200 and notes.flat().count(1) < 50


@pytest.mark.parametrize("workers", [1, 3])
def test_the_rate_falls_at_the_same_global_step(workers, tmp_path):
    notes = Notes(tmp_path)

    def optimizer(params):
        built = sgd(params)
        built.register_step_pre_hook(lambda each, *_: notes.add(each.param_groups[0]["lr"]))
        return built

    train(mlp(), optimizer=optimizer, workers=workers, steps=60, schedule=lambda progress: 1 if progress < 0.5 else 0.5)
    assert 30 <= notes.read().count(0.1) < 30 + workers and set(notes.read()) == {0.1, 0.05}


@pytest.mark.parametrize("form", ["seconds", "sized"])
def test_progress_runs_from_0_to_1(form, tmp_path):
    notes, batches = Notes(tmp_path), in_order(blobs(), 24)
    data = {"seconds": blobs(), "sized": lambda worker: batches}[form]
    limit = {"seconds": 0.5} if form == "seconds" else {"epochs": 2}
    train(mlp(), data, workers=1, schedule=lambda progress: notes.add(progress) or 1, **limit)
    seen = notes.read()
    expected = {"seconds": sorted(seen), "sized": [step / 8 for step in range(8)]}
    assert seen == expected[form] and 0.5 <= seen[-1] <= 1


def test_a_seed_repeats_a_run_and_covers_the_weights_of_a_factory():
    def run(seed):
        return train(lambda: mlp(nn.Dropout()), workers=1, seed=seed, epochs=2).model

    assert_same(run(1), run(1), 0)
    assert not torch.equal(run(1)[0].weight, run(2)[0].weight)
    torch.manual_seed(5)
    first = run(None)
    torch.manual_seed(5)
    assert_same(first, run(None), 0)


def test_draws_differ_between_workers_and_seeds_and_repeat_between_runs(tmp_path):
    def draws(seed):
        notes = Notes(tmp_path)

        def data(worker):
            notes.add([worker.rank, random.random(), np.random.rand(), torch.rand(()).item(), worker.seed])
            return [blobs()]

        train(mlp(), data, seed=seed)
        return [line[1:] for line in sorted(notes.read())]

    zero, one = draws(0), draws(1)
    assert zero == draws(0)
    assert len({value for line in zero + one for value in line}) == 16


def test_the_callback_runs_in_the_caller_and_stops_the_run():
    seen = []

    def callback(evaluation):
        seen.append(evaluation)
        return len(seen) == 2

    result = train(mlp(), seconds=60, evaluate=lambda model: {"pid": os.getpid()}, eval_every=0.05, callback=callback)
    assert result.stopped == "callback" and result.history[:2] == seen
    assert seen[0].metrics["pid"] != os.getpid() and result.history[-1].step == result.steps


def test_eval_every_paces_evaluations():
    def count(every):
        return len(train(mlp(), workers=1, seconds=1, evaluate=lambda model: {"one": 1}, eval_every=every).history)

    assert count(100) == 1 and count(0.05) > 2


def test_the_evaluator_scores_a_still_private_copy_in_eval_mode():
    model = mlp(nn.Dropout())

    def evaluate(snapshot):
        before = model[0].weight.clone()  # the closure sees the snapshot too
        time.sleep(0.1)
        scores = {"moved": (snapshot[0].weight - before).abs().sum(), "sum": before.sum()}
        snapshot.double()[0].weight.fill_(float("nan"))
        return {**scores, "training": snapshot.training, "grad": torch.is_grad_enabled()}

    history = train(model, seconds=0.6, evaluate=evaluate, eval_every=0.01).history
    assert 2 <= len(history) <= 9
    assert all(each.metrics["moved"] == each.metrics["training"] == each.metrics["grad"] == 0 for each in history)
    assert history[-1].metrics["sum"] == pytest.approx(model[0].weight.sum().item()) and model.training


@pytest.mark.parametrize("goal", ["maximize", "minimize"])
def test_best_is_the_very_snapshot_that_was_scored(goal, tmp_path):
    def evaluate(snapshot):
        time.sleep(0.05)
        return {"wave": snapshot[0].weight.sum().mul(100).sin()}

    result = train(mlp(), seconds=0.6, evaluate=evaluate, eval_every=0.01, run_dir=tmp_path, **{goal: "wave"})
    best = mlp()
    best.load_state_dict(torch.load(tmp_path / "best.pt", weights_only=True))
    pick = max if goal == "maximize" else min
    assert evaluate(best)["wave"].item() == pick(each.metrics["wave"] for each in result.history)


def test_the_run_folder(tmp_path):
    result = train(mlp(), epochs=3, evaluate=lambda model: {"nan": float("nan"), "naïve": 2}, run_dir=tmp_path / "a/b")
    assert sorted(os.listdir(tmp_path / "a/b")) == ["checkpoint.pt", "metrics.jsonl", "model.pt", "run.json"]
    torch.testing.assert_close(torch.load(tmp_path / "a/b/model.pt", weights_only=True), result.model.state_dict())
    *_, progress, evaluation = metrics_lines(tmp_path / "a/b")
    assert progress.keys() == {"step", "samples", "seconds", "train_loss", "staleness"} and progress["train_loss"] > 0
    assert evaluation == {"step": 6, "samples": 288, "seconds": result.seconds, "metrics": {"nan": None, "naïve": 2}}


def test_tensorboard_events(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    threads = threading.active_count()
    result = train(mlp(), evaluate=lambda model: {"score": 0.5}, run_dir=tmp_path, tensorboard=True)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(each.step, each.value) for each in events.Scalars("score")] == [(result.steps, 0.5)]
    assert events.Scalars("train_loss") and wait_until(lambda: threading.active_count() == threads)


@pytest.mark.parametrize("threads", [1, 2])
def test_threads(threads, tmp_path):
    notes = Notes(tmp_path)

    def data(worker):
        notes.add([torch.get_num_threads(), os.environ["OPENBLAS_NUM_THREADS"]])
        return [blobs()]

    train(mlp(), data, workers=1, threads=threads)
    assert notes.read() == [[threads, str(threads)]]


def test_no_workers_raises_the_users_own_exception():
    with pytest.raises(ZeroDivisionError):
        train(mlp(), loss=lambda model, batch: 1 / 0, workers=0)


def test_training_from_a_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(train(mlp(), steps=5)))
    thread.start()
    thread.join()
    assert results[0].steps == 5


def test_the_default_is_one_worker_for_each_cpu_allowed(monkeypatch, tmp_path):
    notes = Notes(tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr(cpus, "cgroup_quota", lambda: 3)
    train(mlp(), lambda worker: notes.add(worker.count) or [blobs()], workers=None)
    assert notes.read() == [3, 3, 3]
