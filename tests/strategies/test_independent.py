"""Independent mode."""

import copy

import pytest
import torch
from torch import nn
from toys import Notes, assert_same, blobs, classify, in_order, mlp, serial, sgd, train

import hogwild


def ensemble(model, *arguments, **options):
    return train(model, *arguments, mode="independent", **options)


def normed():
    return mlp(nn.BatchNorm1d(16))


def test_each_member_equals_its_own_serial_run(tmp_path):
    def data(worker):
        assert (worker.rank, worker.count) == (0, 1)
        return in_order(blobs(seed=worker.member), 16)

    template = normed()
    before = copy.deepcopy(template)
    result = ensemble(template, data, optimizer=sgd, members=3, epochs=2)
    assert isinstance(result.model, hogwild.Ensemble) and (len(result.model), result.steps) == (3, 12)
    for number, member in enumerate(result.model):
        assert_same(member, serial(template, in_order(blobs(seed=number), 16, 2)), 1e-4)
    assert_same(template, before, 0)


def test_each_member_sees_all_data_in_its_own_order(tmp_path):
    notes = Notes(tmp_path)
    ensemble(mlp(), (torch.arange(50),), notes.loss, members=3)
    assert [sorted(order) for order in notes.read()] == [list(range(50))] * 3
    assert len(set(map(tuple, notes.read()))) == 3


def test_a_member_depends_on_seed_and_number_alone():
    runs = [
        ensemble(lambda: mlp(nn.Dropout()), workers=workers, members=members, batch_size=8, epochs=2).model
        for workers, members in ((0, 3), (1, 3), (2, 4), (3, None))
    ]
    for other in runs[1:]:
        assert_same(runs[0], other[:3], 1e-5)


def test_starting_weights_and_private_memory():
    common = nn.Linear(16, 3)

    def factory():
        model = nn.Sequential(nn.Linear(6, 16), common)
        model.note = torch.zeros(1)
        return model

    def loss(model, batch):
        model.note += 1
        return classify(model, batch)

    still = {"loss": loss, "optimizer": lambda params: torch.optim.SGD(params, 0)}
    built, copied = ensemble(factory, **still).model, ensemble(factory(), **still).model
    assert not torch.equal(built[0][0].weight, built[1][0].weight)
    assert torch.equal(copied[0][0].weight, copied[1][0].weight)
    assert len({member[1].weight.data_ptr() for member in [*built, *copied]} - {common.weight.data_ptr()}) == 4
    assert [member.note.item() for member in [*built, *copied]] == [2] * 4


def test_closures_get_their_own_member():
    template = mlp()
    result = ensemble(
        template,
        loss=lambda _, batch: classify(template, batch),
        optimizer=lambda params: sgd(template.parameters()),
        members=3,
        batch_size=4,
        shuffle=False,
    )
    for member in result.model:
        assert_same(member, serial(template, in_order(blobs(), 4)), 1e-4)
    with pytest.raises(ValueError, match="closes over the template"):
        ensemble(template, evaluate=lambda _: {"x": template[0].bias.sum()})


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": sgd, "clip_grad_norm": 0.3, "schedule": lambda progress: 1 - progress},
        {"optimizer": lambda params: torch.optim.AdamW(params, 0.01, eps=1e-4)},
        {"optimizer": lambda params: [torch.optim.NAdam(params[:2], eps=1e-4), torch.optim.Adagrad(params[2:])]},
    ],
)
def test_stacked_equals_unstacked(options, capsys, tmp_path, stacks):
    options = {"data": blobs(100, dtype=torch.float64), "members": 3, "batch_size": 8, "workers": 0, **options}
    alone = ensemble(lambda: normed().double(), epochs=3, tune=False, progress=True, **options)
    assert "stacked" not in capsys.readouterr().out
    stacked = ensemble(lambda: normed().double(), epochs=3, progress=True, **options)
    assert "3 members stacked" in capsys.readouterr().out
    assert_same(stacked.model, alone.model, 1e-6)
    assert (stacked.steps, stacked.samples) == (39, 300)
    if "schedule" not in options:
        for steps in (20, 39):
            resumed = ensemble(lambda: normed().double(), steps=steps, run_dir=tmp_path, resume=True, **options)
        assert_same(resumed.model, alone.model, 1e-6)


def scaled_differently():
    model = mlp()
    model.scale = torch.rand(())
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"model": lambda: mlp(nn.AlphaDropout())},
        {"model": scaled_differently, "loss": lambda model, batch: classify(model, batch) * model.scale},
        {"loss": lambda model, batch: classify(model, batch) * (2 if batch[0][0, 0] > 0 else 1)},
    ],
)
def test_what_cannot_be_stacked_trains_alone(options, capsys, stacks):
    options = {"model": mlp, "members": 3, "batch_size": 8, "workers": 0, "epochs": 2, **options}
    tuned = ensemble(progress=True, **options)
    assert "stacked" not in capsys.readouterr().out
    assert_same(tuned.model, ensemble(tune=False, **options).model, 1e-4)


def test_a_nan_in_a_stack_names_its_member(stacks):
    inputs, labels = blobs(160)
    inputs[155] = float("nan")
    with pytest.raises(FloatingPointError, match="member 0 at step 20"):
        ensemble(mlp, (inputs, labels), members=3, batch_size=8, shuffle=False, workers=0)


def test_evaluation_and_best_cover_the_ensemble_and_each_member(tmp_path):
    score = hogwild.accuracy(blobs(300, 1))
    result = ensemble(mlp, members=3, evaluate=score, maximize="accuracy", run_dir=tmp_path, eval_every=99)
    best = hogwild.Ensemble(mlp() for _ in range(3))
    best.load_state_dict(torch.load(tmp_path / "best.pt"))
    members = {f"member{number}/accuracy": score(member)["accuracy"] for number, member in enumerate(best)}
    assert result.history[-1].metrics == {**score(best), **members}
    assert len(ensemble(mlp, workers=1, run_dir=tmp_path, resume=True, epochs=2).model) == 3
    with pytest.raises(ValueError, match="other `members`"):
        ensemble(mlp, members=4, run_dir=tmp_path, resume=True)


def test_all_members_get_time_under_a_limit_on_seconds():
    result = ensemble(lambda: mlp(nn.Dropout()), members=12, workers=1, seconds=0.6)
    assert result.stopped == "seconds" and result.steps > 0


def test_an_ensemble_averages_outputs():
    members, inputs = [nn.LSTM(6, 2), nn.LSTM(6, 2)], blobs()[0]
    outputs, (hidden, _) = hogwild.Ensemble(members)(inputs)
    torch.testing.assert_close(outputs, (members[0](inputs)[0] + members[1](inputs)[0]) / 2)
    assert hidden.shape == (1, 2)
