"""A new run from the weights and optimizer state of an earlier one."""

import pytest
import torch
from torch import nn
from toys import assert_same, blobs, classify, in_order, mlp, train

import hogwild

OPTIMIZERS = {
    "ours": lambda params: hogwild.optim.RowAdagrad(params, 0.1, initial_accumulator_value=0.5),
    "Adagrad": lambda params: torch.optim.Adagrad(params, 0.1, initial_accumulator_value=0.5),
    "momentum": lambda params: torch.optim.SGD(params, 0.1, 0.9),
}


def network(rows, width=6):
    return nn.Sequential(nn.Embedding(rows, width, sparse=True), nn.Linear(width, 3))


def ratings(rows):
    return torch.arange(96) % rows, blobs()[1]


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("mode", ["shared", "sync"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_equals_a_loop_whose_table_had_the_new_rows_all_along(name, mode, tmp_path):
    whole, old, new = network(12), network(8), network(12)
    old.load_state_dict({**whole.state_dict(), "0.weight": whole[0].weight[:8]})
    new[0].weight.data[8:] = whole[0].weight[8:]
    optimizer = OPTIMIZERS[name](whole.parameters())
    for batch in in_order(ratings(8), 8) + in_order(ratings(12), 16):
        optimizer.zero_grad()
        classify(whole, batch).backward()
        optimizer.step()
    options = {"optimizer": OPTIMIZERS[name], "shuffle": False, "workers": 1, "mode": mode}
    train(old, ratings(8), batch_size=8, run_dir=tmp_path / "old", **options)
    before = {path: path.read_bytes() for path in (tmp_path / "old").iterdir()}
    options |= {"batch_size": 16, "warm_start": tmp_path / "old", "run_dir": tmp_path / "new", "resume": True}
    assert train(new, ratings(12), steps=2, **options).steps == 2
    assert train(new, ratings(12), **options).steps == 6
    assert_same(new, whole, 1e-4)
    assert before == {path: path.read_bytes() for path in (tmp_path / "old").iterdir()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": network(7)}, "`0.weight` is"),
        ({"model": network(9, 5)}, "`0.weight` is"),
        ({"model": nn.Sequential(network(8)[0], nn.Linear(6, 4))}, "`1.weight` is"),
        ({"optimizer": torch.optim.Adagrad}, "`warm_start` with other `optimizer`"),
        ({"mode": "sync"}, "other `mode`"),
        ({"run_dir": "old", "resume": True}, "another `run_dir`"),
        ({"warm_start": "old/model.pt"}, "no optimizer state"),
        ({"warm_start": "none"}, "is absent"),
    ],
)
def test_any_other_mismatch_is_refused_by_name(change, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(network(8), ratings(7), workers=0, run_dir="old")
    options = {"model": network(8), "data": ratings(7), "workers": 0, "warm_start": "old", **change}
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(**options)


def test_an_ensemble_starts_warm(tmp_path):
    options = {"mode": "independent", "batch_size": 8, "shuffle": False}
    train(mlp, members=3, run_dir=tmp_path, **options)
    assert_same(train(mlp, warm_start=tmp_path, **options).model, train(mlp, members=3, epochs=2, **options).model)
