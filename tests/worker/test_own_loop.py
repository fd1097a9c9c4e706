"""Own steps, schedulers, logging and `current_worker`, each against a plain loop."""

import copy
import itertools
import time

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from toys import Notes, assert_same, blobs, classify, in_order, metrics_lines, mlp, serial, sgd, train

import hogwild

IN_ORDER = {"batch_size": 8, "shuffle": False, "optimizer": sgd}
BATCHES = in_order(blobs(), 8, 3)
MODES = [
    {"workers": 0},
    {"workers": 1},
    {"workers": 2, "mode": "sync"},
    {"workers": 1, "mode": "independent", "members": 2},
    {"workers": 0, "compile": True},
]


def first(result):
    return result.model[0] if isinstance(result.model, hogwild.Ensemble) else result.model


def two_players(model, batch, optimizers):
    losses = {}
    for name, optimizer in optimizers.items():
        optimizer.zero_grad()
        losses[name] = classify(model, batch)
        losses[name].backward()
        optimizer.step()
    return losses


def players(params):
    return {"body": sgd(params[:2]), "head": torch.optim.Adam(params[2:], 0.01)}


@pytest.mark.parametrize("options", [*MODES[:2], MODES[3]])
def test_an_own_step_with_schedule_and_clipping_across_a_resume(options, tmp_path):
    model = mlp()
    expected = copy.deepcopy(model)
    optimizers = players(list(expected.parameters()))
    for step, batch in enumerate(BATCHES):
        for optimizer, rate in zip(optimizers.values(), (0.1, 0.01), strict=True):
            optimizer.zero_grad()
            classify(expected, batch).backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)
            optimizer.param_groups[0]["lr"] = rate * (1 - step / 36)
            optimizer.step()
    options = {**IN_ORDER, **options, "optimizer": players, "clip_grad_norm": 0.2, "schedule": lambda p: 1 - p}
    options |= {
        "loss": None,
        "step": two_players,
        "epochs": 3,
        "run_dir": tmp_path,
        "resume": True,
        "eval_every": "epoch",
    }
    assert train(model, callback=lambda _: True, **options).steps == 12
    result = train(model, **options)
    assert_same(first(result), expected)
    assert {"body", "head"} <= result.history[-1].train.keys() and {
        line.get("train_loss") for line in metrics_lines(tmp_path)
    } == {None}


def test_lbfgs_works_through_step():
    def step(model, batch, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := classify(model, batch)).backward()
            return loss

        return optimizer.step(closure)

    model = mlp().double()
    expected, data = copy.deepcopy(model), blobs(dtype=torch.float64)
    optimizer = torch.optim.LBFGS(expected.parameters(), max_iter=3)
    losses = [step(expected, data, optimizer).item() for _ in range(3)]
    options = {"batch_size": 96, "shuffle": False, "epochs": 3, "workers": 1, "eval_every": "step"}
    result = train(model, data, None, step=step, optimizer=lambda p: torch.optim.LBFGS(p, max_iter=3), **options)
    assert_same(model, expected)
    assert [each.train["loss"] for each in result.history] == pytest.approx(losses)


def test_a_nan_in_an_own_step_never_reaches_the_weights():
    (inputs, labels), model = blobs(), mlp()
    inputs[50] = float("nan")
    with pytest.raises(hogwild.WorkerError, match="NaN or infinity in worker 0 at step 7"):
        train(model, (inputs, labels), None, step=two_players, workers=1, **{**IN_ORDER, "optimizer": players})
    assert all(each.isfinite().all() for each in model.parameters())


def test_an_own_step_is_stabilized(capsys):
    train(mlp(), loss=None, step=two_players, optimizer=players, workers=8, steps=16, progress=True)
    assert "Stabilizing made" in capsys.readouterr().out


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=36),
    "epoch": lambda optimizer: [lr_scheduler.ExponentialLR(optimizer, 0.5), lr_scheduler.StepLR(optimizer, 2)],
    "evaluation": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0, 0.05),
}


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("every", SCHEDULERS)
def test_a_scheduler_equals_the_plain_loop_across_a_resume(every, options, tmp_path, capsys):
    model, score = mlp(), hogwild.accuracy(blobs(200, 1))
    expected = copy.deepcopy(model)
    built = SCHEDULERS[every](optimizer := sgd(expected.parameters()))
    for step, batch in enumerate(BATCHES, 1):
        optimizer.zero_grad()
        classify(expected, batch).backward()
        optimizer.step()
        if step % {"step": 1, "epoch": 12, "evaluation": 4}[every] == 0:
            for each in built if isinstance(built, list) else [built]:
                each.step(*[score(expected)["accuracy"]] * (every == "evaluation"))
    assert optimizer.param_groups[0]["lr"] < 0.05
    options = {**IN_ORDER, **options, "scheduler": SCHEDULERS[every], "scheduler_every": every, "progress": True}
    options |= {"evaluate": score, "maximize": "accuracy", "eval_every": "4 steps", "run_dir": tmp_path, "resume": True}
    for steps in (22, 36):
        result = train(model, steps=steps, **options)
    assert_same(first(result), expected, 1e-4)
    assert not options.get("compile") or ", replayed step" in capsys.readouterr().out


def test_a_scheduler_follows_the_global_count(tmp_path):
    def step(model, batch, optimizer):
        notes.add([hogwild.current_worker().step, optimizer.param_groups[0]["lr"]])

    notes, options = (
        Notes(tmp_path),
        {"optimizer": lambda params: torch.optim.SGD(params, 1), "scheduler_every": "step"},
    )
    train(
        mlp(),
        loss=None,
        step=step,
        workers=3,
        steps=300,
        scheduler=lambda o: lr_scheduler.LambdaLR(o, float),
        **options,
    )
    steps, rates = torch.tensor(notes.read()).t()
    assert (rates <= steps).all() and rates.max() > 280 and (steps - rates).median() <= 2


@pytest.mark.parametrize("options", MODES)
def test_a_dict_loss_logs_and_progress(options, tmp_path, capsys):
    def loss(model, batch):
        worker = hogwild.current_worker()
        worker.log(step=worker.step)
        return {
            "loss": classify(model, batch) * (1 - worker.progress),
            "label": batch[1].float().mean(),
            "all": batch[0],
        }

    model, counts, values = mlp(), itertools.count(), []

    def plain(model, batch):
        values.append(classify(model, batch) * (1 - next(counts) / 36))
        return values[-1]

    expected = serial(model, BATCHES, loss=plain)
    result = train(
        model, loss=loss, epochs=3, eval_every="epoch", run_dir=tmp_path, progress=True, **IN_ORDER, **options
    )
    assert_same(first(result), expected, 1e-4)
    for epoch, evaluation in enumerate(result.history):
        means = {"loss": sum(values[12 * epoch : 12 * epoch + 12]).item() / 12, "step": 12 * epoch + 5.5}
        own = {name: value for name, value in evaluation.train.items() if "/" not in name}
        assert own == pytest.approx({**means, "label": blobs()[1].float().mean().item()}, rel=1e-4)
    assert [each.metrics for each in result.history] == [{}] * 3
    assert all("label" in line["train"] for line in metrics_lines(tmp_path) if "train_loss" in line)
    assert not options.get("compile") or ", replayed step" in capsys.readouterr().out


def test_logged_values_reach_the_bar_and_tensorboard(tmp_path, monkeypatch, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    options = {"run_dir": tmp_path, "tensorboard": True, "progress": True}
    train(mlp(), loss=lambda model, batch: {"loss": classify(model, batch), "kl": 0.25}, **options)
    assert "kl 0.25" in capsys.readouterr().err
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("train/kl")[0].value == 0.25


@pytest.mark.parametrize("options", MODES[:4])
def test_no_loss_is_a_step_that_changes_nothing(options):
    def loss(model, batch):
        return classify(model, batch) if hogwild.current_worker().step % 3 else None

    model = mlp()
    expected = serial(model, [batch for step, batch in enumerate(BATCHES) if step % 3])
    result = train(model, loss=loss, epochs=3, **IN_ORDER, **options)
    assert result.steps == 36
    assert_same(first(result), expected)


def test_outside_a_run_the_worker_is_alone_and_logs_nothing():
    worker = hogwild.current_worker()
    assert (worker.rank, worker.count, worker.step, worker.progress, worker.log(anything=1)) == (0, 1, 0, 0, None)


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(20))


@pytest.mark.parametrize("data", [(torch.arange(20),), list(range(20)), Numbers()])
def test_drop_last(data, tmp_path):
    notes = Notes(tmp_path)
    assert train(mlp(), data, notes.loss, batch_size=8, drop_last=True, epochs=2).samples == 32
    assert set(map(len, notes.read())) == {8}


@pytest.mark.parametrize("kind", ["while", "rollouts", "finite"])
def test_only_a_stream_that_can_be_replayed_is_replayed(kind, tmp_path):
    notes, model = Notes(tmp_path), mlp()

    def endless(worker):
        while True:
            notes.add(worker.seed)
            yield blobs()

    def counted(worker):
        for number in range(1000):
            notes.add(worker.seed)
            yield blobs(seed=number)[0] + (model[0].bias.sum().item() if kind == "rollouts" else 0), blobs()[1]

    for steps in (20, 25):
        train(
            model,
            endless if kind == "while" else counted,
            workers=1,
            steps=steps,
            run_dir=tmp_path / "run",
            resume=True,
        )
    seeds = notes.read()
    assert len(seeds) == {"while": 25, "rollouts": 26, "finite": 45}[kind] and (seeds[0] == seeds[-1]) == (
        kind == "finite"
    )


def test_staleness_includes_the_time_of_a_generator(tmp_path):
    def slow(worker):
        while True:
            time.sleep(0.01)
            yield blobs()

    train(mlp(), slow, workers=3, steps=90, run_dir=tmp_path)
    assert max(line["staleness"] for line in metrics_lines(tmp_path)) > 1.3


def test_a_schedule_that_cannot_follow_the_data_is_refused_before_the_first_step():
    model = mlp()
    before = model[0].weight.clone()
    with pytest.raises(hogwild.WorkerError, match="Pass `steps`"):
        train(model, lambda worker: iter(BATCHES[:4]), schedule=lambda progress: 1 - progress, epochs=3)
    assert torch.equal(model[0].weight, before)


class Halving:
    """Of timm's kind."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch, metric=None):
        self.optimizer.param_groups[0]["lr"] = 0.1 * 0.5**epoch


def test_a_scheduler_is_told_the_epoch_or_refused_before_the_first_step():
    model = mlp()
    expected = serial(model, in_order(blobs(), 8, 3), schedule=lambda progress: 0.5 ** int(3 * progress + 1e-9))
    train(model, epochs=3, workers=1, scheduler=Halving, scheduler_every="epoch", **IN_ORDER)
    assert_same(model, expected)
    strange = type("Strange", (Halving,), {"step": lambda self, first, second: None})
    too_short = lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)  # noqa: E731
    for scheduler, message in ((strange, "needs first, second"), (too_short, "ends after 5 steps")):
        with pytest.raises((TypeError, ValueError), match=message):
            train(model, workers=0, scheduler=scheduler, scheduler_every="step", **IN_ORDER)
    assert_same(model, expected)


def test_an_own_step_may_build_a_scheduler():
    def step(model, batch, optimizer):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.step()
        scheduler.step()
        return {"rate": optimizer.param_groups[0]["lr"]}

    result = train(mlp(), loss=None, step=step, workers=1, steps=1, eval_every="1 steps", optimizer=sgd)
    assert result.history[0].train["rate"] == 0.05
