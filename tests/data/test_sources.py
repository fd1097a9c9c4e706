"""Every form of `data`."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data as torchdata
from torch.utils.data import DataLoader, TensorDataset
from toys import Notes, assert_same, blobs, mlp, train

import hogwild


class Numbers(torchdata.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index


class Shuffling(torchdata.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        pool = list(range(self.count))
        while pool:
            yield pool.pop(random.randrange(len(pool)))


FORMS = {
    "tensors": lambda n: (torch.arange(n), torch.zeros(n, 2)),
    "arrays": lambda n: (np.arange(n)[::-1], np.zeros((n, 2))),
    "tensor": torch.arange,
    "list": lambda n: list(range(n)),
    "dataset": Numbers,
    "iterable": Shuffling,
    "loader": lambda n: DataLoader(TensorDataset(torch.arange(n)), 10, shuffle=True),
    "seeded loader": lambda n: DataLoader(Numbers(n), 10, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "sampler": lambda n: DataLoader(Numbers(2 * n), 10, sampler=torchdata.SubsetRandomSampler(range(n))),
    "iterable loader": lambda n: DataLoader(Shuffling(n), 10),
}


@pytest.mark.parametrize("count", [103, 2])
@pytest.mark.parametrize("form", FORMS)
def test_each_sample_once_an_epoch(form, count, tmp_path):
    notes = Notes(tmp_path)
    result = train(mlp(), FORMS[form](count), notes.loss, workers=3, batch_size=10, epochs=2)
    assert sorted(notes.flat()) == sorted(2 * list(range(count)))
    assert (result.samples, result.steps) == (2 * count, 2 * -(-count // 10))
    assert count == 2 or len({tuple(batch) for batch in notes.read()}) == result.steps  # a new order


def test_no_shuffle_and_collate(tmp_path):
    notes = Notes(tmp_path)

    def loss(model, batch):
        notes.add(batch)
        return model[0].bias.sum()

    train(mlp(), ["a", {"b": 1}, ["c"]], loss, workers=1, batch_size=2, shuffle=False, collate=list)
    train(mlp(), (np.array(["x", "y"]),), loss, workers=1, shuffle=False, collate=lambda rows: rows[1][0] + rows[0][0])
    assert notes.read() == [["a", {"b": 1}], [["c"]], "yx"]


def test_a_loaders_settings_are_honoured(tmp_path):
    notes = Notes(tmp_path)
    loader = DataLoader(Numbers(7), 3, drop_last=True, collate_fn=lambda samples: [-each for each in samples])
    train(mlp(), loader, notes.loss, workers=1)
    weighted = torchdata.WeightedRandomSampler([0, 0, 1], num_samples=4)
    train(mlp(), DataLoader(Numbers(3), 2, sampler=weighted), notes.loss)
    train(mlp(), DataLoader(Numbers(9), batch_sampler=[[8], [1, 5, 7]]), notes.loss, workers=1)
    assert notes.read() == [[0, -1, -2], [-3, -4, -5], [2, 2], [2, 2], [8], [1, 5, 7]]
    train(mlp(), loader, notes.loss, batch_size=5)
    assert notes.read()[-1] == [0, -1, -2, -3, -4]


def test_a_function_is_called_in_each_worker_once_an_epoch(tmp_path):
    notes = Notes(tmp_path)

    def data(worker):
        notes.add([worker.epoch, worker.rank, worker.count, worker.member])
        return [blobs(5)] * (worker.rank + 1)

    result = train(mlp(), data, epochs=2)
    assert sorted(notes.read()) == [[0, 0, 2, 0], [0, 1, 2, 0], [1, 0, 2, 0], [1, 1, 2, 0]]
    assert (result.steps, result.samples) == (6, 30)


def test_a_worker_without_data_leaves_its_steps_to_the_others():
    assert train(mlp(), lambda worker: [blobs()] * worker.rank, steps=9).steps == 9


@pytest.mark.filterwarnings("ignore:This DataLoader")
def test_a_loader_with_processes_of_its_own_leaves_none():
    result = train(mlp(), lambda worker: DataLoader(TensorDataset(*blobs()), 8, num_workers=2), steps=30)
    assert result.samples == 240


class Holder(torchdata.Dataset):
    def __init__(self):
        self.rows = np.ones((50, 1_000_000), np.float32)

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return float(self.rows[index].sum())


def test_no_worker_copies_a_large_array(tmp_path):
    notes = Notes(tmp_path)

    def loss(model, batch):
        status = open("/proc/self/smaps_rollup").read()  # noqa: SIM115
        notes.add(int(status.split("Anonymous:")[1].split()[0]) * 1024)
        return model[0].bias.sum()

    train(mlp(), [0.0] * 50, loss, batch_size=25)
    train(mlp(), Holder(), loss, batch_size=25)
    assert max(notes.read()[2:]) < max(notes.read()[:2]) + 50e6


def test_a_sample_changed_in_place_stays_private():
    data = list(torch.zeros(8, 100))
    train(mlp(), data, lambda model, batch: model[0].bias.sum() + batch[0].add_(1).sum(), collate=list)
    assert not torch.stack(data).any()


def test_the_forms_of_accuracy():
    inputs, labels = blobs(600)
    labels[:150] = (labels[:150] + 1) % 3
    dataset, arrays = TensorDataset(inputs, labels), (inputs.numpy(), labels.numpy())
    for data in ((inputs, labels), arrays, dataset, list(dataset), DataLoader(dataset, 7)):
        assert hogwild.accuracy(data)(torch.nn.ConstantPad1d((0, -3), 0)) == {"accuracy": 0.75}
    with pytest.raises(ValueError, match="a score for each class"):
        hogwild.accuracy((inputs, labels))(torch.nn.Linear(6, 1))


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_memory_mapped_file_trains_as_the_array_does(mode, tmp_path):
    inputs, labels = blobs()
    np.save(tmp_path / "inputs.npy", inputs.numpy())
    mapped = np.load(tmp_path / "inputs.npy", mmap_mode=mode)
    if mode == "c":  # the change is in the caller's memory only
        mapped[3], inputs[3] = 7, 7
    assert_same(*(train(mlp, (each, labels), workers=1, epochs=2).model for each in (mapped, inputs)), 0)


def test_a_worker_maps_the_users_own_file(tmp_path):
    np.save(tmp_path / "inputs.npy", blobs()[0].numpy())
    notes, mapped = Notes(tmp_path), np.load(tmp_path / "inputs.npy", mmap_mode="r")

    def loss(model, batch):
        notes.add("inputs.npy" in Path("/proc/self/maps").read_text())
        return model(batch[0]).sum()

    train(mlp(), (mapped,), loss, steps=2)
    assert notes.read() == [True, True]
