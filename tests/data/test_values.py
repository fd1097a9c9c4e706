"""No value changes on its way to the loss, no target is broadcast, and every option holds or is refused."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from toys import Notes, assert_same, blobs, mlp, train

import hogwild
from hogwild.data.permutation import permuted

INPUTS, LABELS = blobs()


@pytest.mark.parametrize(
    "column",
    [
        pd.DataFrame({"big": 2**24 + 1 + np.arange(96), "amount": 0.5}),
        pd.DataFrame({"big": np.full(96, 1e39)}),
        pd.DataFrame({"big": np.full(96, 2**63, np.uint64)}),
    ],
)
def test_a_value_that_would_change_is_refused_by_its_column(column):
    with pytest.raises(ValueError, match="column 'big'"):
        train(mlp(), (column, LABELS))


def test_features_as_other_libraries_give_them():
    expected = train(mlp, (INPUTS.gt(0).float(), LABELS), workers=0).model
    for features in (INPUTS.gt(0).double().numpy(), pd.DataFrame(INPUTS.gt(0).numpy())):
        assert_same(train(mlp, (features, LABELS), workers=0).model, expected)
    with pytest.raises(TypeError, match="columns of `data` are float64, int64"):
        train(mlp, (INPUTS.double(), LABELS), workers=0)
    with pytest.raises(ValueError, match="holds 16,777,217"):
        train(mlp, (sparse.csr_array(np.full((96, 1), 2**24 + 1)), LABELS))


def test_a_loss_module_gets_targets_in_the_shape_of_the_outputs():
    def run(targets):
        return train(lambda: nn.Linear(6, 1), (INPUTS, targets), nn.MSELoss(), workers=0).model

    assert_same(run(INPUTS[:, 0]), run(INPUTS[:, :1]), 0)
    with pytest.raises(ValueError, match=r"outputs have shape \(64, 1\) and the targets \(64, 2\)"):
        run(INPUTS[:, :2])


@pytest.mark.parametrize("compare", [F.mse_loss, F.l1_loss, lambda outputs, targets: (targets - outputs).abs().mean()])
def test_a_function_that_broadcasts_its_targets_is_refused_unless_it_says_so(compare):
    data, model = (INPUTS, INPUTS[:, 0]), nn.Linear(6, 1)
    with pytest.raises(ValueError, match="every output meets every target"):
        train(model, data, lambda model, batch: compare(model(batch[0]), batch[1]), workers=0)
    assert train(model, data, lambda model, batch: (model(batch[0]) - batch[1][None]).mean(), workers=0).steps == 2


def test_an_option_beside_a_loader_holds_and_is_recorded_or_is_refused(tmp_path):
    numbers, notes = TensorDataset(torch.arange(128)), Notes(tmp_path)
    train(mlp(), DataLoader(numbers, 32), notes.loss, batch_size=64, shuffle=True, workers=1)
    assert [len(batch) for batch in notes.read()] == [64, 64] and notes.flat() != sorted(notes.flat())
    train(mlp(), DataLoader(numbers, 32), notes.loss, run_dir=tmp_path / "run")
    options = json.loads((tmp_path / "run/run.json").read_text())["options"]
    assert (options["batch_size"], options["shuffle"]) == (32, False)
    weighted = DataLoader(numbers, 32, sampler=WeightedRandomSampler([1] * 128, 64))
    for data in (weighted, lambda worker: weighted):
        with pytest.raises(ValueError, match="`batch_size` cannot take effect"):
            train(mlp(), data, notes.loss, batch_size=64)


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000, 4097, 300_000])
def test_a_computed_order_is_a_shuffle(size):
    order = permuted(np.arange(size), size, seed=size)
    assert np.array_equal(np.sort(order), np.arange(size))
    assert np.array_equal(permuted(np.arange(size // 2, size), size, seed=size), order[size // 2 :])
    if size >= 1000:
        assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.1 > abs(np.corrcoef(order[1:], order[:-1])[0, 1])


def test_members_on_much_data_see_each_sample_once():
    size = 2**17 + 5
    table = nn.Embedding(size, 1, sparse=True, _weight=torch.zeros(size, 1))
    options = {"mode": "independent", "batch_size": 10_000, "optimizer": lambda params: torch.optim.SGD(params, 1)}
    result = train(table, (torch.arange(size),), lambda model, batch: model(batch[0]).sum(), **options)
    assert all(member.weight.eq(-1).all() for member in result.model)


def test_accuracy_takes_a_loader_whose_processes_are_running():
    loader = DataLoader(TensorDataset(INPUTS, LABELS), 32, num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 3
    result = train(mlp(), evaluate=hogwild.accuracy(loader))
    assert result.history[-1].metrics == hogwild.accuracy(blobs())(result.model)
    loader._iterator._shutdown_workers()
