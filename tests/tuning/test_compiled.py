"""The logic of the compiled step, on a back end that runs its graph as it is."""

import copy
import fcntl
import itertools
import random
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from toys import assert_same, blobs, cheaply, classify, in_order, mlp, serial, sgd, train

import hogwild
from hogwild.tuning.compiled import cost, kernels, program, runner, timing
from hogwild.tuning.compiled.cost import StepCost
from hogwild.tuning.compiled.update import CompiledUpdate
from hogwild.worker.step import EagerStep

pytestmark = pytest.mark.usefixtures("cheap_back_end")
COMPILED = {"workers": 0, "compile": True, "batch_size": 8, "shuffle": False, "optimizer": sgd}
DATA = blobs(100, dtype=torch.float64)


@pytest.fixture
def counts(monkeypatch):
    """How many graphs were traced, and how many steps they took."""
    counts, trace, run = {"graphs": 0, "steps": 0}, program.trace, runner.Runner.__call__

    def counting(name, function):
        def counted(*arguments):
            counts[name] += 1
            return function(*arguments)

        return counted

    monkeypatch.setattr(program, "trace", counting("graphs", trace))
    monkeypatch.setattr(runner.Runner, "__call__", counting("steps", run))
    return counts


@pytest.fixture
def soon(monkeypatch):
    """With compile=None, a run that repeats switches at about step 10."""
    monkeypatch.setattr(timing, "FIRST_LOOK", 2)
    monkeypatch.setattr(timing.AtFixedStep, "_switch", lambda self, cost: 10)


def groups(params):
    return [{"params": params[:2], "lr": 0.03}, {"params": params[2:], "weight_decay": 0.01}]


OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(groups(p), 0.1, 0.9, nesterov=True),
    "Adam": lambda p: torch.optim.Adam(groups(p), 0.01, amsgrad=True),
    "AdamW": lambda p: torch.optim.AdamW(groups(p), 0.01),
    "RMSprop": lambda p: torch.optim.RMSprop(groups(p), 0.01, momentum=0.5, centered=True),
    "Adagrad": lambda p: torch.optim.Adagrad(groups(p), 0.1, lr_decay=0.01),
    "ours": lambda p: [hogwild.optim.Adam(p[:2], 0.01), hogwild.optim.RowAdagrad(p[2:], 0.1)],
    "another": lambda p: torch.optim.NAdam(p, 0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_equals_the_plain_loop_with_one_graph(name, counts):
    model, options = mlp(nn.LayerNorm(16)).double(), {"optimizer": OPTIMIZERS[name], "schedule": lambda p: 1 - p}
    expected = serial(model, in_order(DATA, 8, 3), clip=0.5, **options)
    train(model, DATA, epochs=3, clip_grad_norm=0.5, **{**COMPILED, **options})
    assert_same(model, expected, 1e-7)
    assert counts == {"graphs": 1, "steps": 35}  # all but the first, and the short batch of each epoch


def test_buffers_follow_the_plain_loop(counts):
    model = mlp(nn.BatchNorm1d(16)).double()
    expected = serial(model, in_order(DATA, 8, 3))
    train(model, DATA, epochs=3, **COMPILED)
    assert_same(model, expected, 1e-7)
    assert counts["steps"] == 35


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.calls = mlp(), 0

    def forward(self, inputs):
        self.calls += 1
        return self.net(inputs) * min(1, self.calls / 20)


def branching(model, batch):
    return classify(model, batch) * (2 if batch[0].sum() > 0 else 1)


@pytest.mark.parametrize(
    ("build", "loss", "reason"),
    [
        (Counting, classify, "changes `model.calls`"),
        (mlp, branching, r"needs a tensor's value.*test_compiled.py, line"),
        (mlp, lambda model, batch: classify(model, batch) * batch[0].abs().max().item(), "needs a tensor's value"),
        (mlp, lambda model, batch: classify(model, batch) * (1 + 0 * np.random.rand()), "from NumPy"),
        (mlp, lambda model, batch: classify(model, batch) * (1 + 0 * random.random()), "from random"),
    ],
)
def test_python_keeps_its_meaning(build, loss, reason, soon, counts, capsys):
    model = build().double()
    expected = serial(model, in_order(DATA, 8, 2), loss=loss)
    train(model, DATA, loss, epochs=2, progress=True, **{**COMPILED, "compile": None})
    assert_same(model, expected, 1e-7)
    assert not counts["steps"] and "No compiled step: " in capsys.readouterr().out
    with pytest.raises(ValueError, match=f"compile=True, but.*{reason}"):
        train(build().double(), DATA, loss, **COMPILED)


CHANGES = {
    "hook": lambda model: model[0].register_forward_hook(lambda module, inputs, output: output * 2),
    "gradient hook": lambda model: model[0].weight.register_hook(lambda gradient: gradient * 0),
    "freeze": lambda model: model[0].requires_grad_(False),
    "setting": lambda model: setattr(model[1], "negative_slope", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_takes_effect_at_the_next_step(change, counts):
    def batches(model):
        for step, batch in enumerate(in_order(blobs(dtype=torch.float64), 8, 2)):
            if step == 9:
                CHANGES[change](model)
            yield batch

    model, expected = mlp(nn.LeakyReLU()).double(), mlp(nn.LeakyReLU()).double()
    expected.load_state_dict(model.state_dict())
    optimizer = sgd(expected.parameters())
    for batch in batches(expected):
        optimizer.zero_grad()
        classify(expected, batch).backward()
        optimizer.step()
    train(model, lambda worker: batches(model), workers=0, compile=True, optimizer=sgd)
    assert_same(model, expected, 1e-7)
    assert counts["steps"] >= 8


def test_changing_shapes_need_few_graphs(counts):
    sizes, (inputs, labels) = itertools.cycle(range(3, 40)), DATA
    batches = [(inputs[:size], labels[:size]) for size in itertools.islice(sizes, 80)]
    model = mlp().double()
    expected = serial(model, batches)
    train(model, lambda worker: batches, workers=0, compile=True, optimizer=sgd)
    assert_same(model, expected, 1e-7)
    assert counts["graphs"] <= 2


def test_a_wrong_gradient_never_reaches_the_weights(monkeypatch, soon, capsys):
    call, model = program.Program.__call__, mlp().double()

    def wrong(*arguments):
        numbers, gradients = call(*arguments)
        gradients.dense[-1].mul_(1.01)
        return numbers, gradients

    monkeypatch.setattr(program.Program, "__call__", wrong)
    expected = serial(model, in_order(DATA, 8, 2))
    train(model, DATA, epochs=2, progress=True, **{**COMPILED, "compile": None})
    assert_same(model, expected, 1e-7)
    assert "No compiled step: the gradient of `2.bias` differs" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["nan", "label"])
def test_a_bad_batch_gets_the_eager_error_and_changes_nothing(fault):
    (inputs, labels), model = blobs(), mlp()
    expected = serial(model, in_order((inputs[:40], labels[:40]), 8))
    (inputs if fault == "nan" else labels)[41] = float("nan") if fault == "nan" else -2
    with pytest.raises((FloatingPointError, IndexError), match="at step 6|out of bounds"):
        train(model, (inputs, labels), **COMPILED)
    assert_same(model, expected)


def test_no_update_erases_another_workers(tmp_path):
    """Each step subtracts exactly 1 from the entries that its sample names, and must leave all others alone.

    Two writes to one number at the same instant may lose one, so here the writes take turns and the count is exact.
    """

    def in_turn(write, mark):
        def locked(*arguments):
            time.sleep(0.001)  # the other worker writes between this one's gradient and its update
            with (tmp_path / "writes").open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(mark)
                return write(*arguments)

        return locked

    def optimizer(params):
        CompiledUpdate.__call__ = in_turn(CompiledUpdate.__call__, "c")
        EagerStep.finish = in_turn(EagerStep.finish, "e")
        return torch.optim.SGD(params, 1.0)

    model = nn.Linear(40_000, 1, bias=False).double()
    nn.init.zeros_(model.weight)

    def data(worker):
        return itertools.repeat((torch.arange(40_000).double()[None] // 20_000 == worker.rank).double(), 400)

    def loss(model, batch):
        return model(batch).sum()

    train(model, data, loss, compile=True, optimizer=cheaply(optimizer))
    assert model.weight.unique().tolist() == [-400] and (tmp_path / "writes").read_text().count("c") > 700


@pytest.mark.parametrize("compiled", [True, None])
def test_a_run_with_dropout_repeats_across_a_resume(compiled, soon, counts, tmp_path):
    options = {**COMPILED, "compile": compiled, "model": lambda: mlp(nn.Dropout(0.2)), "shuffle": True}
    whole = train(steps=40, **options).model
    assert counts["steps"] >= 30
    for steps in (1, 7, 20, 40):
        resumed = train(steps=steps, run_dir=tmp_path, resume=True, **options).model
    assert_same(resumed, whole, 0)


def test_a_checkpoint_moves_between_compiled_and_eager_runs(tmp_path):
    model, options = mlp().double(), {**COMPILED, "optimizer": OPTIMIZERS["Adam"]}
    expected = serial(model, in_order(DATA, 8, 3), OPTIMIZERS["Adam"])
    for epochs, compiled in enumerate([True, False, True], 1):
        train(model, DATA, epochs=epochs, run_dir=tmp_path, resume=True, **{**options, "compile": compiled})
    assert_same(model, expected, 1e-7)


def test_members_share_one_graph(counts):
    options = {**COMPILED, "model": lambda: mlp().double(), "data": DATA, "mode": "independent", "members": 3}
    compiled = train(**options).model
    assert counts == {"graphs": 1, "steps": 33}
    assert_same(compiled, train(**{**options, "compile": False, "tune": False}).model, 1e-7)


def test_many_workers_are_stabilized_and_learn(capsys):
    options = {"workers": 6, "compile": True, "optimizer": cheaply(), "batch_size": 8, "epochs": 60, "progress": True}
    result = train(mlp(), evaluate=hogwild.accuracy(blobs()), **options)
    assert result.history[-1].metrics["accuracy"] > 0.8 and ", compiled step" in capsys.readouterr().out


def test_short_runs_and_convolutions_are_not_compiled(counts, soon, monkeypatch, capsys):
    pictures = torch.randn(128, 8, 16, 16), torch.zeros(128, dtype=torch.int64)
    model = nn.Sequential(nn.Conv2d(8, 32, 5), nn.Flatten())
    train(model, pictures, workers=0, steps=12, progress=True)
    assert "No compiled step: most of its time goes into convolutions" in capsys.readouterr().out
    monkeypatch.setattr(timing.AtFixedStep, "_switch", lambda self, cost: 10_000)
    train(mlp(), workers=0, steps=12, progress=True)
    assert "compile=True will pay" in capsys.readouterr().out and not counts["graphs"]


def test_racing_workers_compile_once_enough_time_is_left(monkeypatch, counts):
    monkeypatch.setattr(cost.StepCost, "tracing_seconds", 0.01)
    monkeypatch.setattr(timing, "_MEASURED_SECONDS", 0.01)
    monkeypatch.setattr(timing, "FIRST_LOOK", 8)
    train(mlp(), workers=0, batch_size=8, seconds=60, evaluate=lambda _: {}, callback=lambda _: counts["steps"] > 10)
    assert counts["steps"] > 10


def test_dropout_masks_are_fair_and_unrelated():
    masks = np.empty((40, 5000), np.float32)
    for place, mask in enumerate(masks):
        kernels.fill_mask(mask, 0.7, (5 << 31) + place // 2, place % 2)
    assert abs(masks.mean() - 0.7) < 0.005 and np.abs(np.corrcoef(masks) - np.eye(40)).max() < 0.06


SCRIPT = """
import torch
from torch.nn import functional as F

SCALE = 1.0

class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, value: 2 * value)
    backward = staticmethod(lambda context, gradient: 2 * gradient)

class Net(torch.nn.Linear):
    def forward(self, inputs):
        return Doubled.apply(F.gelu(super().forward(inputs)))

def loss(model, batch):
    return SCALE * F.cross_entropy(model(batch[0]), batch[1])

def schedule(progress):
    global SCALE
    SCALE = 1.0 if progress < 0.5 else 0.25
    return 1
"""


@pytest.mark.parametrize("module", ["__main__", "a_job_file"])
def test_code_from_a_script_is_compiled_and_its_globals_stay_live(module, capsys):
    exec(SCRIPT, code := {"__name__": module})
    start, options = code["Net"](6, 3).double(), {"workers": 1, "epochs": 3, "schedule": code["schedule"]}
    options = {**COMPILED, **options, "optimizer": cheaply(), "progress": True}
    models = [
        train(copy.deepcopy(start), DATA, code["loss"], **options | {"compile": on}).model for on in (True, False)
    ]
    assert_same(*models, 1e-7)
    assert ", compiled step" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("may_stop_early", "elapsed", "pays"), [(False, 1, True), (True, 1, False), (True, 15, False), (True, 30, True)]
)
def test_a_limit_that_a_callback_may_cut_short_is_not_believed(may_stop_early, elapsed, pays, monkeypatch):
    now = [0]
    monkeypatch.setattr(timing, "clock", lambda: now[0])
    decider = timing.ByTimeLeft(types.SimpleNamespace(fraction=lambda: now[0] / 300), may_stop_early)
    decider.next_look(cost := StepCost(), 0)
    now[0] = elapsed
    assert decider.compiling_pays(cost) == pays
