"""A run gets along with the rest of the caller's process, and is refused only if it cannot fit."""

import contextlib
import os
import random
import re
import threading
import time

import numpy as np
import optuna
import pytest
import torch
from torch import nn
from toys import Program, assert_same, blobs, classify, mlp, script, train

import hogwild
from hogwild.runtime.process.cpus import available_memory
from hogwild.sklearn import Classifier


def test_without_workers_it_learns_under_autocast_as_with_one():
    with torch.autocast("cpu"):
        inline, child = (train(mlp, workers=workers, steps=20, tune=False).model for workers in (0, 1))
        assert torch.is_autocast_cache_enabled()
    assert_same(inline, child)


@pytest.mark.filterwarnings("ignore:Maximum iterations")
@pytest.mark.parametrize("is_estimator", [False, True])
def test_a_run_in_one_thread_repeats_no_draw_of_another(is_estimator):
    def fit():
        if is_estimator:
            Classifier(max_iter=40, batch_size=8, early_stopping=True, n_iter_no_change=99).fit(
                *map(np.asarray, blobs())
            )
        else:
            train(mlp, workers=0, batch_size=8, epochs=40, eval_every="epoch", evaluate=hogwild.accuracy(blobs()))

    thread = threading.Thread(target=fit)
    thread.start()
    drawn = []
    while thread.is_alive():
        drawn += [random.random(), np.random.rand(), *torch.rand(int(is_estimator), dtype=torch.float64).tolist()]
        time.sleep(0.0005)
    assert len(set(drawn)) == len(drawn) > 100


def test_a_child_that_is_forked_during_another_threads_run_can_train(tmp_path):
    text = """
        import os, signal, threading, torch, toys
        torch.set_num_threads(1)
        has_begun, has_forked = threading.Event(), threading.Event()

        def waiting(model, batch):
            has_begun.set()
            has_forked.wait()
            return toys.classify(model, batch)

        thread = threading.Thread(target=lambda: toys.train(toys.mlp, loss=waiting, workers=0, tune=False))
        thread.start()
        has_begun.wait()
        if not os.fork():
            signal.alarm(30)
            os._exit(toys.train(toys.mlp, workers=0).steps)
        has_forked.set()
        thread.join()
        print("steps", os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert "steps 2" in Program(script(tmp_path, text)).finish()


def test_workers_get_the_present_umask(tmp_path):
    earlier = os.umask(0o027)
    try:
        train(mlp, lambda worker: (tmp_path / "file").touch() or [blobs()], workers=1)
    finally:
        os.umask(earlier)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640


def test_a_trial_is_refused_only_where_a_copy_of_it_would_be_changed():
    trial = optuna.create_study().ask()
    with pytest.raises(ValueError, match="`evaluate` changes an Optuna trial.*in `callback`"):
        train(mlp, evaluate=lambda model: trial.report(1.0, 1) or {})
    with pytest.raises(ValueError, match="`optimizer` changes an Optuna trial"):
        train(mlp, optimizer=lambda params: torch.optim.SGD(params, trial.suggest_float("lr", 0, 1)))
    train(
        lambda: nn.Sequential(nn.Dropout(trial.suggest_float("dropout", 0, 0.5)), mlp()),
        loss=lambda model, batch: classify(model, batch) + trial.number,
        callback=lambda evaluation: trial.report(0.5, evaluation.step),
    )
    [recorded] = trial.study.trials
    assert list(recorded.params) == ["dropout"] and recorded.intermediate_values == {2: 0.5}


def test_the_summarys_loss_is_that_of_the_last_steps(capsys):
    def loss(model, batch):
        return 0 * classify(model, batch) + (9 if hogwild.current_worker().step < 100 else 1)

    train(mlp, loss=loss, workers=0, steps=200, progress=True)
    assert 1 <= float(re.findall(r"samples/s, loss ([\d.]+)", capsys.readouterr().out)[-1]) < 1.1


def test_a_missing_loss_is_named():
    with pytest.raises(TypeError, match="`loss` is missing"):
        train(mlp, loss=None)


def test_a_pool_has_the_limit_of_train():
    with pytest.raises(ValueError, match="`workers` must be at most 2,048"):
        hogwild.Pool(workers=100_000)


def test_cached_files_leave_room(tmp_path):
    files = {"max": 4000, "current": 3900, "stat": "anon 300\nactive_file 3500\ninactive_file 100"}
    for name, content in files.items():
        (tmp_path / f"memory.{name}").write_text(f"{content}\n")
    (tmp_path / "membership").write_text("0::/\n")
    assert available_memory(tmp_path, tmp_path / "membership") == 3700


@pytest.mark.parametrize(
    ("widths", "fits"), [([100] * 5 + [1] * 35, True), ([1] + [100] * 39, False), ([1, 100] * 20, False)]
)
def test_a_sweep_is_refused_by_all_its_members_and_early(widths, fits, monkeypatch):
    def network():
        built.append(1)
        width = hogwild.current_worker().settings["width"]
        return nn.Sequential(nn.Linear(6, width), nn.Linear(width, 3))

    built = []
    monkeypatch.setattr("hogwild.strategies.limits.available_memory", lambda: 40_000)
    members = [{"width": width, "lr": index} for index, width in enumerate(widths)]
    with contextlib.nullcontext() if fits else pytest.raises(ValueError, match="40 `members` need at least"):
        train(network, mode="independent", members=members, workers=0, tune=False, steps=1)
    assert len(built) == 40 if fits else len(built) <= 8
