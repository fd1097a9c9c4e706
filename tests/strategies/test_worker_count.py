"""The number of workers that a run takes by default, on a machine that is said to have many CPUs."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from toys import Notes, blobs, classify, mlp, train

from hogwild.data.sources import source_of
from hogwild.strategies import worker_count
from hogwild.trainer import config_of

MNIST = (torch.zeros(60_000, 1),)


def chosen(model=None, data=MNIST, cpus=(64,), batch_size=64, **limits):
    source = source_of(data, batch_size, True, None)
    return worker_count.choose(config_of(limits), model or mlp(), source, cpus).workers


def endless(worker):
    while True:
        yield blobs(8)


@pytest.mark.parametrize(
    ("limits", "workers"),
    [
        ({"steps": 100}, 2),
        ({"epochs": 1}, 4),
        ({"epochs": 20}, 8),
        ({"epochs": 1000, "steps": 1000}, 4),
        ({"epochs": 1, "seconds": 3600}, 4),
        ({"epochs": 400}, 64),
        ({"seconds": 10}, 64),
    ],
)
def test_a_dense_model_gets_more_the_longer_it_trains(limits, workers):
    assert chosen(**limits) == [workers]
    assert chosen(cpus=[2], **limits) == [2] and chosen(cpus=[1], **limits) == [1]


def test_a_stream_counts_by_its_length_if_it_has_one():
    loader = DataLoader(TensorDataset(*MNIST), 64, sampler=SubsetRandomSampler(range(60_000)))
    assert chosen(data=loader, epochs=20) == [8]
    assert chosen(data=endless, epochs=500) == [4] and chosen(data=endless, steps=10**6) == [64]


def test_a_sparse_model_gets_all_unless_a_short_run_is_all_collisions():
    assert chosen(nn.Embedding(1000, 4, sparse=True), steps=50) == [64]
    assert chosen(nn.Embedding(1000, 4, sparse=True), batch_size=2048, steps=400) == [25]
    assert chosen(nn.Embedding(1000, 4, sparse=True), batch_size=2048, steps=4000) == [64]
    assert chosen(nn.Sequential(nn.Embedding(10, 4, sparse=True), nn.Linear(4, 64)), epochs=1) == [4]


def test_nodes_stay_idle_only_if_all_have_the_same_data():
    assert chosen(cpus=[8] * 4, epochs=2) == [4, 0, 0, 0]
    assert chosen(cpus=[8, 2, 8, 8], epochs=20) == [6, 2, 0, 0]
    assert chosen(cpus=[8] * 4, epochs=400) == [8] * 4
    assert chosen(data=endless, cpus=[8] * 4, steps=100) == [1] * 4


@pytest.mark.parametrize(
    ("options", "count", "line"),
    [
        ({}, 2, "Chose 2 workers for 5 CPUs, since in 24 steps a dense model would learn less with more."),
        ({"seconds": 1}, 5, "Chose 5 workers for 5 CPUs, since the run's limit is its time."),
        ({"mode": "independent"}, 5, "Chose 5 workers for 5 CPUs, since each member"),
        ({"workers": 3}, 3, None),
    ],
)
def test_the_summary_says_what_was_chosen_and_why(options, count, line, monkeypatch, capsys, tmp_path):
    def optimizer(params):
        notes.add(1)
        return torch.optim.SGD(params, 0.1)

    notes = Notes(tmp_path)
    monkeypatch.setattr("hogwild.distributed.cluster.available_cpus", lambda: 5)
    train(mlp, loss=classify, optimizer=optimizer, batch_size=4, progress=True, **{"workers": None, **options})
    output = capsys.readouterr().out
    assert len(notes.read()) == count and (line in output if line else "Chose" not in output)


def test_workers_that_compute_their_order_train_each_sample_once_across_a_resume(monkeypatch, tmp_path):
    monkeypatch.setattr("hogwild.strategies.base._LARGEST_STORED_ORDER", 10)
    notes = Notes(tmp_path)
    options = {"batch_size": 7, "run_dir": tmp_path / "run", "resume": True}
    train(mlp(), (torch.arange(103),), notes.loss, steps=6, **options)
    train(mlp(), (torch.arange(103),), notes.loss, workers=1, epochs=1, **options)
    assert sorted(notes.flat()) == list(range(103)) != notes.flat()
