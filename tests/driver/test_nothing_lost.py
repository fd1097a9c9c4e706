"""Work is neither lost nor mixed up, whatever happens around the run."""

import io
import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset
from toys import Notes, assert_same, blobs, classify, in_order, mlp, serial, sgd, train

import hogwild
from hogwild.driver import monitor
from hogwild.reporting.metrics import MetricsLog


def test_the_weights_are_saved_before_the_last_evaluation(tmp_path):
    def evaluate(model):
        saved = torch.load(tmp_path / "model.pt")["0.weight"]
        return {
            "saved": torch.equal(saved, model[0].weight),
            "steps": torch.load(tmp_path / "checkpoint.pt")["ledgers"][0]["steps"],
        }

    assert train(mlp(), evaluate=evaluate, eval_every=99, run_dir=tmp_path).history[0].metrics == {
        "saved": 1,
        "steps": 2,
    }


def test_a_failed_evaluation_in_the_caller_saves_the_run(tmp_path):
    model = mlp()
    with pytest.raises(ZeroDivisionError):
        train(model, workers=0, seconds=60, evaluate=lambda model: 1 / 0, eval_every=0.05, run_dir=tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), model.state_dict())


class BrokenTerminal(io.StringIO):
    def isatty(self):
        return True

    def write(self, text):
        raise BrokenPipeError


@pytest.mark.parametrize("kind", ["closed", "none", "ascii", "broken terminal"])
def test_no_failure_to_print_ends_a_run(kind, monkeypatch, tmp_path):
    closed, only_ascii = io.StringIO(), io.TextIOWrapper(io.BytesIO(), "ascii")
    closed.close()
    with monkeypatch.context() as patch:
        for name in ("stdout", "stderr"):
            patch.setattr(sys, name, {"closed": closed, "none": None, "ascii": only_ascii}.get(kind, BrokenTerminal()))
        result = train(mlp(), evaluate=lambda model: {"naïve": 1}, progress=True, run_dir=tmp_path, resume=True)
    assert result.steps == 2 and (tmp_path / "model.pt").exists()
    assert (b"na\\xefve 1" in only_ascii.buffer.getvalue()) == (kind == "ascii")


def test_metrics_that_cannot_be_written_end_no_run(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(MetricsLog, "_write", lambda self, line: os.write(-1, b""))
    assert train(mlp(), evaluate=lambda model: {"one": 1}, run_dir=tmp_path).history
    assert capsys.readouterr().err.count("Training goes on") == 1 and (tmp_path / "model.pt").exists()


@pytest.mark.parametrize("ignored", [False, True])
def test_a_hangup_saves_unless_it_is_ignored(ignored, tmp_path):
    options = {
        "evaluate": lambda model: {},
        "eval_every": 0.05,
        "callback": lambda _: signal.raise_signal(signal.SIGHUP),
    }
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if ignored else signal.SIG_DFL)
    try:
        if ignored:
            assert train(mlp(), seconds=0.4, run_dir=tmp_path, **options).stopped == "seconds"
        else:
            with pytest.raises(SystemExit, match="129"):
                train(mlp(), seconds=60, run_dir=tmp_path, **options)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert torch.load(tmp_path / "checkpoint.pt")["ledgers"][0]["steps"]


def test_seconds_end_a_sync_run_whose_loss_hangs(monkeypatch):
    monkeypatch.setattr(monitor, "GRACE_SECONDS", 0.3)
    calls = []

    def loss(model, batch):
        calls.append(time.sleep(1000 * (len(calls) == 3)))
        return classify(model, batch)

    result = train(mlp(), loss=loss, mode="sync", seconds=1)
    assert (result.stopped, result.steps) == ("seconds", 3)


def test_seeded_runs_in_two_threads_do_not_mix():
    def build():
        return nn.Sequential(nn.Linear(6, 8), time.sleep(0.1) or nn.Dropout(), nn.Linear(8, 3))

    def run(seed):
        return train(build, workers=0, steps=300, seed=seed).model

    in_turn, draws, threads = [run(1), run(2)], torch.get_rng_state(), torch.get_num_threads()
    with ThreadPoolExecutor(2) as pool:
        for expected, got in zip(in_turn, pool.map(run, [1, 2]), strict=True):
            assert_same(got, expected, 0)
        assert pool.submit(torch.get_num_threads).result() == threads
    assert torch.equal(torch.get_rng_state(), draws)


def test_optimizer_state_is_matched_by_name(tmp_path):
    options = {"workers": 1, "run_dir": tmp_path, "resume": True}
    train(mlp, optimizer=lambda params: sgd(params[:3]), **options)
    resumed = train(mlp, optimizer=lambda params: sgd(params[2::-1]), epochs=3, **options)
    assert_same(resumed.model, train(mlp, optimizer=lambda params: sgd(params[:3]), workers=1, epochs=3).model, 0)
    with pytest.raises(ValueError, match="its SGD also trained `0.weight`"):
        train(mlp, optimizer=lambda params: sgd(params[1:]), epochs=4, **options)


@pytest.mark.parametrize(
    ("kind", "settings", "key"),
    [
        (torch.optim.RMSprop, {"momentum": 0.9, "centered": True}, "grad_avg"),
        (torch.optim.Adam, {"amsgrad": True}, "max_exp_avg_sq"),
        (torch.optim.SGD, {"momentum": 0.9}, "momentum_buffer"),
    ],
)
def test_settings_that_need_more_state_hold_on_resuming(kind, settings, key, tmp_path):
    for epochs, given in ((1, {}), (2, settings)):
        train(
            mlp,
            optimizer=lambda p, given=given: kind(p, **given),
            workers=0,
            epochs=epochs,
            run_dir=tmp_path,
            resume=True,
        )
    assert torch.load(tmp_path / "checkpoint.pt")["learners"][0]["optimizers"][0]["state"][0][key].any()


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(100))


def test_a_stream_that_resumes_with_other_batches_skips_no_sample(tmp_path):
    notes, options = Notes(tmp_path), {"workers": 1, "epochs": 1, "run_dir": tmp_path / "run", "resume": True}
    train(mlp(), Numbers(), notes.loss, batch_size=5, steps=4, **options)
    train(mlp(), Numbers(), notes.loss, batch_size=20, **options)
    assert notes.flat() == [*range(20), *range(100)]


@pytest.mark.parametrize("model", [mlp, lambda: nn.Linear(6, 3)], ids=["same model", "another model"])
def test_another_runs_best_is_refused(model, tmp_path):
    options = {"workers": 0, "evaluate": hogwild.accuracy(blobs()), "maximize": "accuracy", "resume": True}
    train(mlp, run_dir=tmp_path / "old", **options)
    (tmp_path / "new").mkdir()
    shutil.copy(tmp_path / "old/best.pt", tmp_path / "new")
    with pytest.raises((FileExistsError, ValueError), match="best.pt is (from|for) another"):
        train(model, run_dir=tmp_path / "new", **options)
    shutil.copy(tmp_path / "old/metrics.jsonl", tmp_path / "new")  # as a run leaves it that is killed early
    assert train(mlp, run_dir=tmp_path / "new", **options).steps == 2


class ShiftedSGD(torch.optim.SGD):
    """Trains on weights that are larger by 1 than those that it gives for evaluation."""

    def __init__(self, params):
        super().__init__(params, 0.1)
        self.param_groups[0]["training"] = False

    def train(self, mode=True):
        group = self.param_groups[0]
        for parameter in group["params"]:
            parameter.data += mode - group["training"]
        group["training"] = mode

    def eval(self):
        self.train(False)


@pytest.mark.parametrize("options", [{"workers": 1}, {"mode": "sync"}], ids=str)
def test_an_optimizers_train_and_eval_are_called(options, tmp_path):
    def build():
        return nn.Linear(6, 3).apply(lambda layer: [each.data.zero_() for each in layer.parameters()])

    def loss(model, batch):
        time.sleep(0.01)
        return classify(model, batch)

    options = {
        **options,
        "optimizer": ShiftedSGD,
        "batch_size": 8,
        "shuffle": False,
        "run_dir": tmp_path,
        "resume": True,
    }
    for epochs in (1, 4):
        result = train(
            build,
            loss=loss,
            epochs=epochs,
            evaluate=lambda each: {"mean": each.bias.mean()},
            eval_every=0.05,
            **options,
        )
    assert_same(result.model, serial(build(), in_order(blobs(), 8, 4), lambda p: torch.optim.SGD(p, 0.1)), 1e-4)
    assert len(result.history) > 2 and all(abs(each.metrics["mean"]) < 0.01 for each in result.history)
    with pytest.raises(ValueError, match=r"ShiftedSGD has train\(\) and eval\(\)"):
        train(build, optimizer=ShiftedSGD)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 100_000}, "`workers` must be at most 2,048"),
        ({"mode": "independent", "members": 10**6}, "`members` must be at most 20,000"),
        ({"workers": 2000}, "2,000 `workers` need at least 29.3 GB, but 1.0 GB are free"),
        (
            {"mode": "independent", "members": 500, "model": lambda: nn.Linear(1024, 1024)},
            "500 `members` need at least 2.0",
        ),
    ],
)
def test_a_run_that_cannot_fit_is_refused_at_once(options, message, monkeypatch):
    monkeypatch.setattr("hogwild.strategies.limits.available_memory", lambda: 2**30)
    monkeypatch.setattr("hogwild.runtime.process.limits.available_memory", lambda: 2**30)
    with pytest.raises(ValueError, match=message):
        train(**{"model": mlp, **options})
