"""Nothing is lost: saving, resuming, and refusing what does not fit."""

import collections
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import FIXTURES, Notes, assert_same, blobs, classify, first_time, metrics_lines, mlp, sgd, train

import hogwild
from hogwild.checkpoint.folder import RunFolder
from hogwild.driver import saving

FIXTURE = FIXTURES / "format-1"


class Annealed(nn.Module):
    """Has every kind of state: weights, statistics, draws, a counter, an unsaved buffer and extra state."""

    def __init__(self):
        super().__init__()
        self.net, self.calls, self.seen = mlp(nn.BatchNorm1d(16), nn.Dropout(0.2)), 0, []
        self.register_buffer("drift", torch.zeros(3), persistent=False)

    def forward(self, inputs):
        if self.training:
            self.calls += 1
            self.drift += 0.01 * np.random.rand()
            self.seen.append(len(inputs))
        return self.net(inputs) * (1 + 1 / (1 + self.calls) + 1e-3 * len(self.seen)) + self.drift * inputs[:, :3]

    def get_extra_state(self):
        return torch.tensor(self.seen, dtype=torch.int64).sum()

    def set_extra_state(self, state):
        self.seen = [16] * (int(state) // 16)


def interrupting(marker, after, number=signal.SIGINT):
    caller, calls = os.getpid(), []

    def loss(model, batch):
        calls.append(1)
        if len(calls) >= after and first_time(marker):
            os.kill(caller, number)
        if len(calls) >= after and not Path(f"{marker}-resumed").exists():
            time.sleep(0.05)
        return classify(model, batch)

    return loss


def shuffled_loader(worker):
    return DataLoader(TensorDataset(*blobs()), 16, shuffle=True)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": sgd},
        {"workers": 0},
        {"optimizer": hogwild.optim.Adam},
        {"data": shuffled_loader},
        {"mode": "independent", "members": 2},
        {"mode": "sync", "optimizer": hogwild.optim.RMSprop, "model": lambda: mlp(nn.Dropout())},
    ],
    ids=["sgd", "no workers", "shared state", "function", "independent", "sync"],
)
def test_an_interrupted_and_resumed_run_equals_one_that_never_stopped(options, tmp_path):
    options = {"model": Annealed, "workers": 1, "batch_size": 16, "epochs": 8, "schedule": lambda at: 1 - at, **options}
    if "data" in options:
        del options["batch_size"]
    expected = train(**options)
    loss = interrupting(tmp_path / "signalled", 9)
    if options.get("mode") == "sync":  # a loss with side effects would be computed whole, and draw other masks
        signalling, loss = loss, classify
        options["schedule"] = lambda at: signalling(lambda inputs: inputs, blobs()) is None or 1 - at
    with pytest.raises(KeyboardInterrupt):
        train(loss=loss, run_dir=tmp_path / "run", **options)
    assert min(each["steps"] for each in torch.load(tmp_path / "run/checkpoint.pt")["ledgers"]) < 48
    (tmp_path / "signalled-resumed").touch()
    resumed = train(loss=loss, run_dir=tmp_path / "run", resume=True, seed=None, **options)
    assert_same(resumed.model, expected.model, 0)
    assert (resumed.steps, resumed.samples) == (expected.steps, expected.samples)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_and_leaves_the_trained_weights(number, raised, tmp_path):
    model = mlp()
    before = model[0].weight.clone()
    with pytest.raises(raised):
        train(model, loss=interrupting(tmp_path / "signalled", 5, number), seconds=60, run_dir=tmp_path / "run")
    assert not torch.equal(model[0].weight, before)
    torch.testing.assert_close(torch.load(tmp_path / "run/model.pt"), model.state_dict())


@pytest.mark.parametrize("form", ["tensors", "loader"])
def test_other_worker_counts_skip_no_sample(form, tmp_path):
    notes, numbers = Notes(tmp_path), torch.arange(103)
    data = (numbers,) if form == "tensors" else DataLoader(numbers, 5, sampler=range(103))
    for workers, steps in ((3, 8), (2, 25), (4, None)):
        options = {"workers": workers, "steps": steps, "epochs": 2, "batch_size": 5, "optimizer": sgd}
        train(mlp(), data, notes.loss, run_dir=tmp_path / "run", resume=True, **options)
    counts = collections.Counter(notes.flat())
    assert len(counts) == 103 and min(counts.values()) == 2
    assert form == "loader" or max(counts.values()) == 2


def test_a_finished_run_is_extended_with_its_history(tmp_path):
    options = {
        "workers": 1,
        "run_dir": tmp_path,
        "resume": True,
        "evaluate": hogwild.accuracy(blobs()),
        "eval_every": 99,
    }
    first, again, longer = (train(mlp, epochs=epochs, **options) for epochs in (2, 2, 5))
    assert (again.steps, again.seconds, again.history) == (first.steps, pytest.approx(first.seconds), first.history)
    assert [each.step for each in longer.history] == [4, 10] and longer.seconds > first.seconds
    assert [line["step"] for line in metrics_lines(tmp_path) if "metrics" in line] == [4, 10]
    assert_same(longer.model, train(mlp, workers=1, epochs=5).model, 0)


def test_a_resumed_run_takes_a_new_learning_rate(tmp_path):
    first = train(mlp, optimizer=sgd, run_dir=tmp_path)
    frozen = train(
        mlp, optimizer=lambda params: torch.optim.SGD(params, 0, 0.9), run_dir=tmp_path, resume=True, epochs=3
    )
    assert_same(first.model, frozen.model, 0)


def test_checkpoints_are_regular_and_best_outlives_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "FIRST_CHECKPOINT_SECONDS", 0.1)
    run_dir, scored = tmp_path / "run", []

    def copy_after_a_checkpoint(evaluation):
        scored.extend([evaluation] * (run_dir / "checkpoint.pt").exists())
        return len(scored) == 3 and shutil.copytree(run_dir, tmp_path / "crashed")

    options = {"evaluate": lambda model: {"time": time.monotonic()}, "maximize": "time"}
    train(mlp(), seconds=60, run_dir=run_dir, eval_every=0.05, callback=copy_after_a_checkpoint, **options)
    saved = torch.load(tmp_path / "crashed/checkpoint.pt")["ledgers"][0]["steps"]
    assert 0 < saved < scored[2].step
    options["evaluate"], best = lambda model: {"time": 0}, (tmp_path / "crashed/best.pt").read_bytes()
    resumed = train(mlp(), steps=saved + 1, run_dir=tmp_path / "crashed", resume=True, **options)
    assert scored[2] in resumed.history and (tmp_path / "crashed/best.pt").read_bytes() == best


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flip_a_weight(path):
    content, weight = bytearray(path.read_bytes()), torch.load(path)["model"]["0.weight"].numpy().tobytes()
    content[content.index(weight) + 9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("harm", "options", "message"),
    [
        (None, {"resume": False}, "already holds a run"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), {}, "damaged"),
        (lambda path: path.write_bytes(b""), {}, "damaged"),
        (flip_a_weight, {}, "checksum"),
        (lambda path: torch.save(mlp().state_dict(), path), {}, "not a hogwild checkpoint"),
        (lambda path: torch.save(mlp(), path), {}, "not hogwild's"),
        (lambda path: torch.save({**torch.load(path), "version": 2}, path), {}, "version 2, newer"),
        (Path.unlink, {}, "would overwrite its model.pt"),
        (None, {"model": nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))}, "another model: `2.weight`"),
        (None, {"optimizer": sgd}, "other `optimizer`"),
        (None, {"batch_size": 5}, "other `data`"),
        (None, {"mode": "sync"}, "other `mode`"),
        (None, {"seed": 4}, "other `seed`"),
    ],
)
def test_what_does_not_fit_is_refused_and_left_as_it_is(harm, options, message, tmp_path):
    train(mlp(), workers=0, run_dir=tmp_path)
    if harm:
        harm(tmp_path / "checkpoint.pt")
    before = contents(tmp_path)
    with pytest.raises((ValueError, OSError), match=message):
        train(**{"model": mlp(), "run_dir": tmp_path, "resume": True, "epochs": 2, **options})
    assert contents(tmp_path) == before


def test_a_folder_serves_one_run_at_a_time(tmp_path):
    folder = RunFolder(tmp_path, resume=False)
    with pytest.raises(FileExistsError, match="in use by another run"):
        train(mlp(), run_dir=tmp_path, resume=True)
    folder.close()
    assert train(mlp(), run_dir=tmp_path).steps == 2


def test_a_run_that_fails_at_once_does_not_claim_its_folder(tmp_path):
    with pytest.raises(hogwild.WorkerError):
        train(mlp(), loss=lambda model, batch: 1 / 0, run_dir=tmp_path)
    assert train(mlp(), run_dir=tmp_path).steps == 2


def test_a_full_disk_keeps_the_earlier_checkpoint(tmp_path):
    train(mlp(), workers=0, run_dir=tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not write.*checkpoint.pt"):
            train(mlp(), workers=0, run_dir=tmp_path, resume=True, epochs=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path).keys() == before.keys() and contents(tmp_path)["checkpoint.pt"] == before["checkpoint.pt"]
    assert train(mlp(), run_dir=tmp_path, resume=True, epochs=2).steps == 4


def test_state_that_could_not_be_opened_again_is_refused_and_the_weights_kept(tmp_path):
    def optimizer(params):
        built = sgd(params)
        built.state[params[0]]["window"] = collections.deque([1])
        return built

    with pytest.raises(TypeError, match="collections.deque"):
        train(mlp(), optimizer=optimizer, run_dir=tmp_path)
    assert (tmp_path / "model.pt").exists() and not (tmp_path / "checkpoint.pt").exists()


def fixture_run(steps, **options):
    def model():
        built = mlp(nn.BatchNorm1d(16))
        for place, parameter in enumerate(built.parameters()):  # no draws: torch may change its generator
            parameter.data.copy_(torch.arange(parameter.numel()).add(place).sin().view_as(parameter) / 3)
        return built

    inputs = torch.arange(240.0).square().sin().view(40, 6)
    data = inputs, inputs[:, :3].argmax(1)
    options |= {"optimizer": lambda params: [sgd(params[:2]), hogwild.optim.Adam(params[2:], 0.01)], "batch_size": 8}
    return train(model, data, workers=1, steps=steps, evaluate=hogwild.accuracy(data), maximize="accuracy", **options)


def test_format_1_still_opens(tmp_path):
    """The fixture is `fixture_run(7, run_dir=...)` as the first release wrote it. Never write it again."""
    resumed = fixture_run(15, run_dir=shutil.copytree(FIXTURE, tmp_path / "run"), resume=True)
    assert_same(resumed.model, fixture_run(15).model, 1e-4)
    assert [resumed.history[0].step, resumed.history[-1].step] == [7, 15]
