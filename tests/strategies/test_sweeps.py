"""Ensembles whose members differ: in rate, samples or kind."""

import collections
import dataclasses
import re

import numpy as np
import pytest
import torch
from torch import nn
from toys import Notes, assert_same, blobs, classify, in_order, mlp, serial, sgd, train

import hogwild

DATA = blobs(100, dtype=torch.float64)


def ensemble(model, *arguments, **options):
    return train(model, *arguments, mode="independent", **options)


def member():
    return hogwild.current_worker().member


def network():
    return mlp(nn.BatchNorm1d(16), nn.Dropout(0.2)).double()


def own_batches(worker):
    for _ in range(9 + worker.member):
        rows = torch.randperm(100)[:8]
        yield DATA[0][rows], DATA[1][rows]


STACKED = {
    "dropout": {},
    "rates": {
        "optimizer": lambda params: torch.optim.AdamW(params, 0.01 * (1 + member()), eps=1e-4, weight_decay=member())
    },
    "subsets": {"subsets": [range(90), range(10, 93), range(20, 100), [1, 2, 3, 4] * 21], "schedule": lambda p: 1 - p},
    "scheduler": {
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3 + member(), 0.7),
        "scheduler_every": "step",
    },
    "function": {"data": own_batches},
    "dataset": {"data": list(zip(*DATA, strict=True))},
}


@pytest.mark.parametrize("name", STACKED)
def test_a_stack_gives_each_member_its_own_result(name, capsys, tmp_path, ran, stacks):
    options = {"data": DATA, "members": 4, "batch_size": 8, "optimizer": sgd, "epochs": 3, **STACKED[name]}
    if name == "function":
        del options["batch_size"]
    alone = ensemble(network, workers=0, tune=False, **options).model
    stacked = ensemble(network, workers=0, progress=True, **options).model
    assert "4 members stacked" in capsys.readouterr().out and ran["stacking"] >= 24
    assert_same(stacked, alone, 1e-7)
    options |= {"run_dir": tmp_path, "resume": True, "eval_every": "7 steps"}
    ensemble(network, workers=2, callback=lambda _: True, **options)
    assert_same(ensemble(network, workers=1, **options).model, alone, 1e-7)


def test_subsets_name_each_members_samples(tmp_path):
    notes, subsets = Notes(tmp_path), [np.arange(5), torch.tensor([7, 7, 9]), [0, 11]]
    result = ensemble(mlp(), (torch.arange(12),), notes.loss, subsets=subsets, run_dir=tmp_path / "run")
    assert len(result.model) == 3 and sorted(map(sorted, notes.read())) == [[0, 1, 2, 3, 4], [0, 11], [7, 7, 9]]
    with pytest.raises(ValueError, match="other `data`"):
        ensemble(mlp(), (torch.arange(12),), notes.loss, subsets=subsets[::-1], run_dir=tmp_path / "run", resume=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_list_of_mixed_members_is_trained_in_place_and_grouped(workers, capsys, stacks):
    models = [mlp(), mlp(), nn.Linear(6, 3), mlp(), mlp(), nn.Linear(6, 3), mlp(nn.ReLU())]
    expected = [serial(each, in_order(blobs(), 8)) for each in models]
    options = {"optimizer": lambda _: sgd(models[member()].parameters()), "batch_size": 8, "shuffle": False}
    result = ensemble(models, workers=workers, progress=True, **options)
    for trained, given, right in zip(result.model, models, expected, strict=True):
        assert trained is given
        assert_same(given, right)
    assert ("6 members stacked" in capsys.readouterr().out) == (workers == 0)


def test_factories_and_evaluate_know_their_member_and_the_table_is_best_first(capsys):
    def evaluate(model):
        return {"merit": -1 if member() is None else [3, 9, 5][member()]}

    result = ensemble(
        lambda: mlp(*[nn.ReLU()] * member()), members=3, evaluate=evaluate, maximize="merit", progress=True
    )
    assert list(map(len, result.model)) == [3, 4, 5] and result.history[-1].metrics["merit"] == -1
    assert re.findall(r"^ +(\d) +(\S+) +2  in turn$", capsys.readouterr().out, re.MULTILINE) == [
        ("1", "9.0000"),
        ("2", "5.0000"),
        ("0", "3.0000"),
    ]


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"workers": 1, "tune": False}])
@pytest.mark.parametrize("rate", [1e12, 1e38])
def test_a_member_that_diverges_costs_no_other(rate, options, tmp_path):
    def evaluate(model):
        return {"loss": classify(model, blobs())}

    def loss(model, batch):
        return model(batch[0]).square().mean() * 100

    model = mlp(nn.BatchNorm1d(16))
    expected = serial(model, in_order(blobs(), 8, 4), lambda params: torch.optim.SGD(params, 1e-4), loss)
    options = {**options, "batch_size": 8, "shuffle": False, "epochs": 4, "run_dir": tmp_path, "evaluate": evaluate}
    with pytest.raises(hogwild.WorkerError, match=r"1 of 4 members diverged \(2\)") as caught:
        ensemble(
            model,
            loss=loss,
            members=4,
            optimizer=lambda p: torch.optim.SGD(p, rate if member() == 2 else 1e-4),
            **options,
        )
    result = caught.value.result
    for place in (0, 1, 3):
        assert_same(result.model[place], expected, 1e-4)
    assert all(each.isfinite().all() for each in result.model[2].state_dict().values())
    assert result.steps == 48 and result.history[-1].metrics["loss"] == pytest.approx(
        evaluate(expected.eval())["loss"].item(), rel=1e-3
    )
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), result.model.state_dict())
    assert hogwild.WorkerError("other").result is None


@dataclasses.dataclass
class Pair:
    scores: torch.Tensor
    extra: None = None


class Wrapping(nn.Linear):
    def forward(self, inputs, wrap):
        return wrap(super().forward(inputs))


def test_outputs_keep_their_type():
    from transformers.modeling_outputs import SequenceClassifierOutput

    members, inputs = hogwild.Ensemble(Wrapping(6, 3) for _ in range(4)), blobs()[0]
    each = members.outputs(inputs, lambda x: x)
    torch.testing.assert_close(each[2], members[2](inputs, lambda x: x))
    for wrap in (Pair, lambda x: collections.OrderedDict(x=x), lambda x: SequenceClassifierOutput(logits=x)):
        for got, right in ((members(inputs, wrap), wrap(each.mean(0))), (members.outputs(inputs, wrap), wrap(each))):
            assert type(got) is type(right)
            torch.testing.assert_close(vars(got) or got, vars(right) or right)
