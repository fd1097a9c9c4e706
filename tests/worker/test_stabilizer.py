"""Many workers, emulated by a sleep between a worker's read and its write."""

import re
import statistics
import time

import pytest
import torch
from torch import nn
from toys import Notes, assert_same, metrics_lines, mlp, sgd, train

from hogwild.worker.stabilizer import Stabilizer


def delayed(build, seconds, watch=lambda optimizer: None):
    def optimizer(params):
        built = build(params)
        built.register_step_pre_hook(lambda each, *_: watch(each) or time.sleep(seconds))
        return built

    return optimizer


def bowl(model, batch):
    return (model.bias - 1).square().sum()


def test_twelve_workers_converge_where_textbook_hogwild_diverges(tmp_path, capsys):
    def distances(stabilize):
        model, notes = nn.Linear(1, 4), Notes(tmp_path)

        def watch(optimizer):
            notes.add((model.bias - 1).abs().max().item())

        optimizer = delayed(lambda params: torch.optim.SGD(params, 0.02, 0.9), 0.01, watch)
        options = {"steps": 2400, "run_dir": tmp_path / str(stabilize), "progress": True}
        train(model, loss=bowl, workers=12, optimizer=optimizer, stabilize=stabilize, **options)
        return notes.read(), capsys.readouterr()

    (stable, told), (textbook, untold) = distances(True), distances(False)
    # Not the textbook's last distance: on a busy machine the slowest workers end alone, and then they converge.
    assert stable[-1] < 0.1 and max(stable) < 5 and max(textbook) > 10
    assert re.search("Stabilizing made dense steps [5-8].% shorter", told.out) and "Stabilizing" not in untold.out
    assert "mean staleness" in told.out
    assert 7 < statistics.median(line["staleness"] for line in metrics_lines(tmp_path / "True")) < 14


def test_one_worker_has_no_staleness_and_no_change(tmp_path):
    assert_same(*(train(mlp, workers=1, stabilize=on, run_dir=tmp_path / str(on)).model for on in (True, False)), 0)
    assert [line["staleness"] for line in metrics_lines(tmp_path / "True")] == [0]


@pytest.mark.parametrize("workers", [4, 10])
def test_only_dense_steps_of_many_workers_shrink_and_the_schedule_composes(workers, tmp_path):
    notes, model = Notes(tmp_path), nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Linear(2, 1))

    def watch(optimizer):
        notes.add(
            {str(each.grad.is_sparse): group["lr"] for group in optimizer.param_groups for each in group["params"]}
        )

    options = {"optimizer": delayed(sgd, 0.01, watch), "schedule": lambda progress: 0.5, "steps": 50}
    train(model, torch.arange(5), lambda model, batch: model(batch).square().mean(), workers=workers, **options)
    assert {rates["True"] for rates in notes.read()} == {0.05}
    assert all(rates["False"] == 0.05 if workers == 4 else 0.005 < rates["False"] < 0.05 for rates in notes.read())


@pytest.mark.parametrize("name", ["Adadelta", "Adafactor", "Adamax", "ASGD", "Rprop", "RMSprop", "AdamW"])
def test_any_torch_optimizer(name):
    model = nn.Linear(1, 4)
    before = bowl(model, None)
    train(model, loss=bowl, workers=5, optimizer=getattr(torch.optim, name), steps=40)
    assert bowl(model, None) < before


@pytest.mark.parametrize(
    ("group", "half"), [({"eps": 1e-8}, 8), ({"momentum": 0.9}, 3), ({"momentum": 0.5}, 2), ({}, 2)]
)
def test_the_step_is_halved_at_the_stated_excess_staleness(group, half):
    assert [Stabilizer(writers).damping(group) for writers in (1, 4)] == [1, 1]
    assert Stabilizer(4 + half).damping(group) == pytest.approx(1 / 2)
    assert Stabilizer(4 + 3 * half).damping(group) == pytest.approx(1 / 4)


def test_measured_staleness_outweighs_the_guess():
    stabilizer = Stabilizer(21)
    for _ in range(90):
        stabilizer.observe(10)
    assert stabilizer.damping({"eps": 1e-8}) == pytest.approx(8 / (8 + (10 * 20 + 90 * 10) / 100 - 3))


def test_gradients_are_extrapolated_from_the_last_raw_gradient():
    stabilizer, weight, seen = Stabilizer(9), nn.Parameter(torch.zeros(1)), []
    for gradient in (1.0, 3.0, 2.0):
        weight.grad = torch.tensor([gradient])
        stabilizer.extrapolate([weight], 0.25)
        seen.append(weight.grad.item())
    assert seen == [1, 3 + 0.75 * 2, 2 - 0.75 * 1]
