"""Each sample once, and draws that differ between workers."""

import random

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from toys import Notes, mlp, train

from hogwild.data import cursors


class Stream(IterableDataset):
    def __init__(self, shuffled=False, noisy=False, count=600):
        self.shuffled, self.noisy, self.count = shuffled, noisy, count

    def __iter__(self):
        generator = np.random.default_rng()
        for number in generator.permutation(self.count) if self.shuffled else range(self.count):
            yield int(number), torch.tensor(generator.normal() * self.noisy), 0, 0


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, 64)], ids=["dataset", "loader"])
def test_a_stream_in_another_order_in_each_worker_is_refused(wrap, noisy, tmp_path):
    notes = Notes(tmp_path)
    assert train(mlp(), wrap(Stream(noisy=noisy)), lambda model, batch: notes.loss(model, batch)).samples == 600
    assert sorted(notes.flat()) == list(range(600))
    with pytest.raises(ValueError, match="another order in each worker"):
        train(mlp(), wrap(Stream(shuffled=True, noisy=noisy)), notes.loss)
    assert train(mlp(), wrap(Stream(shuffled=True)), notes.loss, workers=1).samples == 600


def test_an_endless_synthetic_stream_may_differ(tmp_path):
    class Synthetic(IterableDataset):
        def __iter__(self):
            generator = np.random.default_rng()
            while True:
                yield generator.integers(5), generator.normal()

    assert train(mlp(), Synthetic(), Notes(tmp_path).loss, steps=200).steps == 200


class Noise:
    def __init__(self):
        self.held = [np.random.RandomState(1), np.random.default_rng(1), random.Random(1)]
        self.torch = torch.Generator().manual_seed(1)

    def __call__(self):
        return [*(each.random() for each in self.held), torch.rand((), generator=self.torch, dtype=float).item()]


class Augmented(Dataset):
    def __init__(self):
        self.transforms = [Noise()]

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor(self.transforms[0](), dtype=float)


def draws(folder, data=None, **options):
    notes = Notes(folder)

    def loss(model, batch):
        notes.add(batch.flatten().tolist())
        return model[0].bias.sum()

    train(mlp(), data or Augmented(), loss, **({} if data else {"batch_size": 2}), **options)
    return notes.flat()


def per_worker(dataset):
    return lambda worker: DataLoader(dataset, 2)


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "sync"}, {"mode": "independent"}, {"data": per_worker(Augmented())}],
    ids=["shared", "sync", "independent", "function"],
)
def test_a_datasets_generators_differ_between_workers_and_repeat_between_runs(options, tmp_path, monkeypatch):
    monkeypatch.setattr("hogwild.driver.monitor._WORTH_REASSIGNING_SECONDS", 1e9)  # each keeps its own batches
    first = draws(tmp_path, **options)
    assert len(set(first)) == len(first) >= 96 and sorted(first) == sorted(draws(tmp_path, **options))


def test_one_worker_draws_as_the_plain_loop_does_across_a_resume(tmp_path):
    options, plain = {"workers": 1, "run_dir": tmp_path / "run", "resume": True}, Augmented()
    drawn = draws(tmp_path, steps=5, **options) + draws(tmp_path, **options)
    assert drawn == torch.cat([plain[index] for index in range(24)]).tolist()


def test_members_that_keep_a_window_of_their_order_see_the_same_order(tmp_path, monkeypatch):
    def orders():
        notes = Notes(tmp_path)
        train(mlp(), (torch.arange(53),), notes.loss, mode="independent", members=2, workers=0, batch_size=5, epochs=2)
        return sorted(notes.read())

    whole = orders()
    monkeypatch.setattr(cursors, "_ORDER_ENTRIES", 30)
    assert orders() == whole


def test_an_ensembles_memory_does_not_grow_with_members_times_samples():
    def megabytes(members):
        sizes, inputs = [], torch.zeros(2_000_000, 1)

        def measure(_):
            sizes.append(sum(each.memory_full_info().uss for each in psutil.Process().children(recursive=True)) >> 20)

        options = {"members": members, "workers": 1, "steps": 2, "evaluate": lambda model: {}, "callback": measure}
        train(lambda: torch.nn.Linear(1, 1), (inputs, inputs), torch.nn.MSELoss(), mode="independent", **options)
        return max(sizes)

    assert megabytes(40) - megabytes(10) < 100  # whole orders would take 480
