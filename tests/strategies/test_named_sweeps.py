"""`members=[{...}]`, and the results that pick the winner."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import ParameterGrid
from torch import nn
from toys import FIXTURES, Program, assert_same, blobs, classify, in_order, mlp, script, serial, sgd, train

import hogwild
from hogwild.checkpoint.record import read_settings
from hogwild.cli import plot
from hogwild.reporting.metrics import read_metrics

MEMBERS = [{"lr": 1e-4, "scale": 1}, {"lr": 0.3, "scale": 2}, {"lr": 0.03, "scale": 1, "note": "$x$\x1b[0m"}]


def settings():
    return hogwild.current_worker().settings


def sweep(model=mlp, **options):
    defaults = {"members": MEMBERS, "optimizer": lambda params: torch.optim.SGD(params, settings()["lr"]), "workers": 0}
    return train(model, mode="independent", **defaults | options)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_member_trains_by_its_own_settings(workers, ran):
    def model():
        torch.manual_seed(0)
        return mlp(*[nn.ReLU()] * settings().pop("scale"))

    def loss(model, batch):
        return classify(model, batch) * settings()["scale"]

    options = {"batch_size": 8, "shuffle": False, "epochs": 4, "workers": workers}
    result = sweep(model, loss=loss, evaluate=lambda _: {"seen": settings().get("lr", -1)}, **options)
    for member, own in enumerate(MEMBERS):
        torch.manual_seed(0)
        start = mlp(*[nn.ReLU()] * own["scale"])
        rate = own["lr"] * own["scale"]
        assert_same(
            result.model[member],
            serial(start, in_order(blobs(), 8, 4), lambda params, rate=rate: torch.optim.SGD(params, rate)),
            1e-4,
        )
        assert result.history[-1].metrics[f"member{member}/seen"] == own["lr"]
    assert result.history[-1].metrics["seen"] == -1 and settings() == {}
    assert workers or ran["replayed step"] > 30


def test_the_summary_the_record_and_the_plot_show_the_settings(tmp_path, capsys):
    members = [{**own, "api_key": "0123456789abcdef", "clip": math.inf} for own in MEMBERS]
    sweep(members=members, evaluate=hogwild.validation_loss(blobs(), classify), run_dir=tmp_path, progress=True)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    table = lines[next(place for place, words in enumerate(lines) if words[0] == "member") :]
    assert table[0][:3] == ["member", "lr", "scale"] and ["1", "0.3", "2"] in [words[:3] for words in table]
    record = json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)
    assert [own["lr"] for own in record["options"]["members"]] == [1e-4, 0.3, 0.03]
    assert not any(b"0123456789abcdef" in path.read_bytes() for path in tmp_path.iterdir())
    figure = plot.draw({"run": plot.curves_of(read_metrics(tmp_path))}, "steps", read_settings(tmp_path))
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert "member1 lr=0.3 scale=2" in labels and "\x1b" not in "".join(labels) + str(lines)


@pytest.mark.parametrize("other", [3, None, MEMBERS[::-1], [*MEMBERS[:2], {"lr": 0.03}]])
def test_a_resume_with_other_settings_is_refused(other, tmp_path):
    sweep(run_dir=tmp_path)
    with pytest.raises(ValueError, match="other settings in `members`"):
        sweep(run_dir=tmp_path, resume=True, epochs=2, members=other)
    reordered = [dict(reversed(own.items())) | {"lr": np.float64(own["lr"])} for own in MEMBERS]
    assert sweep(run_dir=tmp_path, resume=True, epochs=2, members=reordered).steps == 4


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"lr": [1, 2]}, "ParameterGrid"),
        ([], "from 1 to"),
        ([0.1], r"`members\[0\]` must be a dict"),
        ([{"lr": 1}, {"act": nn.ReLU}], r"`members\[1\]\['act'\]` is"),
        ([{1: 2}], "must be text"),
        ([{"lr": math.nan}], "NaN"),
        ([{"lr": list(range(5000))}], "past that"),
    ],
)
def test_bad_settings_are_named(members, words):
    with pytest.raises((TypeError, ValueError), match=words):
        sweep(members=members)


@pytest.mark.parametrize(("patience", "winner"), [(None, 2), (5, 1)])
@pytest.mark.parametrize("goal", ["maximize", "minimize"])
def test_the_best_member_is_that_of_the_returned_weights(goal, patience, winner):
    def evaluate(model):
        member = hogwild.current_worker().member
        if member is None:
            return {}
        is_first = bool(model[0].bias.equal(firsts.setdefault(member, model[0].bias.clone())))
        merit = [math.nan, 9 if is_first else 1, 5][member]
        return {"merit": merit if goal == "maximize" else -merit}

    firsts = {}
    result = sweep(evaluate=evaluate, epochs=2, eval_every="epoch", patience=patience, **{goal: "merit"})
    assert result.best_member == winner


def test_there_is_no_best_member_without_a_goal_or_an_ensemble():
    evaluate = hogwild.accuracy(blobs())
    assert sweep(evaluate=evaluate).best_member is None
    assert train(mlp, workers=0, evaluate=evaluate, maximize="accuracy").best_member is None


def test_records_are_flat_rows():
    def evaluate(model):
        return {"step": 7, **hogwild.accuracy(blobs())(model)}

    members = ParameterGrid({"lr": np.array([0.1, 0.2]), "samples": [(4, 5)]})
    result = sweep(members=members, evaluate=evaluate, epochs=2, eval_every="epoch")
    frame = pd.DataFrame(result.records())
    assert frame[["member", "step", "lr"]].values.tolist() == [[0, 2, 0.1], [1, 2, 0.2], [0, 4, 0.1], [1, 4, 0.2]]
    assert set(frame["metrics/step"]) == {7} and set(frame["settings/samples"]) == {(4, 5)}
    last = result.history[-1]
    assert frame.iloc[-1][["accuracy", "train_loss"]].tolist() == [
        last.metrics["member1/accuracy"],
        last.train["member1/loss"],
    ]
    [single] = train(mlp, workers=0, evaluate=hogwild.accuracy(blobs())).records()
    assert list(single) == ["step", "samples", "seconds", "train_loss", "accuracy"]


@pytest.mark.parametrize("release", ["release-0.1.0", "release-0.2.0"])
def test_a_released_result_has_records(release):
    result = torch.load(FIXTURES / release / "objects.pt", weights_only=False)["result"]
    count = len(result.model) if isinstance(result.model, hogwild.Ensemble) else 1
    assert result.best_member is None and len(result.records()) == count * len(result.history)


def test_folds_stop_early_on_their_own_rows(tmp_path):
    inputs, labels = blobs(200)
    folds = torch.arange(200).chunk(2)
    scorers = [
        hogwild.validation_loss((inputs[fold], (labels[fold] + place) % 3), classify)
        for place, fold in enumerate(folds)
    ]

    def evaluate(model):
        return scorers[settings()["fold"]](model) if settings() else {}

    members = [{"fold": fold, "lr": 0.3} for fold in range(2)]
    options = {"evaluate": evaluate, "minimize": "val_loss", "patience": 2, "epochs": 8, "run_dir": tmp_path}
    result = sweep(data=(inputs, labels), members=members, subsets=folds[::-1], **options)
    assert result.best_member == 0 and result.steps == 16
    assert scorers[1](result.model[1])["val_loss"] == pytest.approx(result.history[0].metrics["member1/val_loss"])
    assert "val_loss" in [panel.get_title() for panel in plot.draw({"": plot.curves_of(read_metrics(tmp_path))}).axes]


def test_the_commands_know_the_settings(tmp_path):
    job = """
        import hogwild, toys, torch
        def job():
            width = lambda: hogwild.current_worker().settings["width"]
            model = lambda: torch.nn.Sequential(torch.nn.Linear(6, width()), torch.nn.Linear(width(), 3))
            evaluate = lambda model: {"width": hogwild.current_worker().settings.get("width", 0)}
            options = {"mode": "independent", "members": [{"width": 4}, {"width": 5}], "workers": 0}
            return {"model": model, "data": toys.blobs(), "loss": toys.classify, "evaluate": evaluate, **options}
    """
    code = f"""if True:
        from hogwild.cli import main
        job = {str(script(tmp_path, job))!r}
        commands = [["train", job, "--run-dir", "run"], ["evaluate", "run"], ["train", job, "--members", "3"]]
        commands.append(["scale", job, "--seconds", "1", "--workers", "1", "--no-compile"])
        assert list(map(main, commands)) == [0, 0, 2, 0]
    """
    output = Program("-c", code, cwd=tmp_path).finish()
    assert "member 1: width 5.0000" in output and "Leave --members out" in output


@pytest.mark.parametrize("workers", [0, 2])
def test_a_setting_that_names_an_option_takes_effect(workers):
    members = [{"batch_size": 8}, {"batch_size": 40, "drop_last": True, "clip_grad_norm": 0.1}, {"shuffle": True}]
    model = mlp()
    result = train(model, mode="independent", members=members, shuffle=False, optimizer=sgd, workers=workers)
    assert_same(result.model[0], serial(model, in_order(blobs(), 8)))
    assert_same(result.model[1], serial(model, in_order(blobs(), 40)[:2], clip=0.1))
    assert not torch.allclose(result.model[2][0].weight, serial(model, in_order(blobs(), 64))[0].weight)


@pytest.mark.parametrize(
    ("setting", "data", "text"),
    [
        ({"epochs": 3}, None, "'epochs' in `members` would have no effect"),
        ({"optimizer": "adam"}, None, "'optimizer' in `members` would have no effect"),
        ({"batch_size": 0}, None, r"in `members\[0\]`, `batch_size` must be at least 1"),
        ({"batch_size": 4}, lambda worker: [blobs()], "makes its own batches"),
    ],
)
def test_a_setting_that_names_an_option_and_cannot_take_effect_is_refused(setting, data, text):
    with pytest.raises(ValueError, match=text):
        train(mlp, data, mode="independent", members=[setting], workers=0)


def test_a_setting_that_the_users_code_reads_may_have_any_name():
    def network(steps, **_):
        return mlp(*[nn.ReLU()] * steps)

    def optimizer(params):
        return getattr(torch.optim, settings()["optimizer"])(params)

    result = sweep(lambda: network(**settings()), members=[{"steps": 2, "optimizer": "Adam"}], optimizer=optimizer)
    assert len(result.model[0]) == 5
