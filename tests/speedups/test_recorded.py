"""What the replayed and the compiled step share. The compiled one runs its graph as it is."""

import copy
import itertools
import random
import re

import numpy as np
import pytest
import torch
from hogwild.jit.replay.source import RecordedSource
from hogwild.speedups.inductor import mask_kernel
from torch import nn
from toys import assert_same, blobs, cheaply, classify, in_order, mlp, serial, sgd, train

import hogwild
from hogwild.jit.capture.recording import StepRecorder

pytestmark = pytest.mark.usefixtures("cheap_back_end")
COMPILED = {"workers": 0, "compile": True, "batch_size": 8, "shuffle": False, "optimizer": sgd}
REPLAYED = {**COMPILED, "compile": "replay"}
BOTH = pytest.mark.parametrize("back_end", [COMPILED, REPLAYED], ids=["compiled", "replayed"])
DATA = blobs(100, dtype=torch.float64)


@pytest.fixture
def graphs(monkeypatch):
    """Those that were recorded."""
    found, record = [], StepRecorder.record
    monkeypatch.setattr(StepRecorder, "record", lambda *arguments: found.append(record(*arguments)) or found[-1])
    return found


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
@BOTH
def test_it_equals_the_plain_loop(name, back_end, ran):
    model, options = mlp(nn.LayerNorm(16)).double(), {"optimizer": OPTIMIZERS[name], "schedule": lambda p: 1 - p}
    expected = serial(model, in_order(DATA, 8, 3), clip=0.5, **options)
    train(model, DATA, epochs=3, clip_grad_norm=0.5, **{**back_end, **options})
    assert_same(model, expected, 1e-7)
    assert ran.total() >= 35


@BOTH
def test_buffers_follow_the_plain_loop(back_end, ran):
    model = mlp(nn.BatchNorm1d(16)).double()
    expected = serial(model, in_order(DATA, 8, 3))
    train(model, DATA, epochs=3, **back_end)
    assert_same(model, expected, 1e-7)
    assert ran.total() >= 35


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
        (mlp, branching, r"needs a tensor's value.*test_recorded.py, line"),
        (mlp, lambda model, batch: classify(model, batch) * batch[0].abs().max().item(), "needs a tensor's value"),
        (mlp, lambda model, batch: classify(model, batch) * (1 + 0 * np.random.rand()), "from NumPy"),
        (mlp, lambda model, batch: classify(model, batch) * (1 + 0 * random.random()), "from random"),
    ],
)
def test_python_keeps_its_meaning(build, loss, reason, soon, ran, capsys):
    model = build().double()
    expected = serial(model, in_order(DATA, 8, 2), loss=loss)
    train(model, DATA, loss, epochs=2, progress=True, **{**COMPILED, "compile": None})
    assert_same(model, expected, 1e-7)
    assert not ran.total() and "No replayed step: " in capsys.readouterr().out
    with pytest.raises(ValueError, match=f"compile=True, but.*{reason}"):
        train(build().double(), DATA, loss, **COMPILED)
    with pytest.raises(ValueError, match=f'compile="replay", but.*{reason}'):
        train(build().double(), DATA, loss, **REPLAYED)


def halve(parameter):
    parameter.grad.mul_(0.5)


CHANGES = {
    "hook": lambda model: model[0].register_forward_hook(lambda module, inputs, output: output * 2),
    "gradient hook": lambda model: model[0].weight.register_hook(lambda gradient: gradient * 0),
    "backward hook": lambda model: model[3].register_full_backward_hook(lambda module, given, _: (given[0] * 2,)),
    "hook on the sum": lambda model: model[0].bias.register_post_accumulate_grad_hook(halve),
    "layer": lambda model: model.__setitem__(1, nn.Sigmoid()),
    "freeze": lambda model: model[0].requires_grad_(False),
    "setting": lambda model: setattr(model[1], "negative_slope", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
@BOTH
def test_a_later_change_takes_effect_at_the_next_step(change, back_end, ran):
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
    train(model, lambda worker: batches(model), workers=0, compile=back_end["compile"], optimizer=sgd)
    assert_same(model, expected, 1e-7)
    assert ran.total() >= 8


def test_common_shapes_are_replayed_and_rare_ones_run_eagerly(graphs, ran):
    draw, (inputs, labels) = random.Random(0), DATA
    sizes = [draw.randint(2, 4) if step % 8 else 8 + step // 10 for step in range(800)]
    batches = [(inputs[:size], labels[:size]) for size in sizes]
    model = mlp().double()
    expected = serial(model, batches)
    train(model, lambda worker: batches, workers=0, optimizer=sgd)
    assert_same(model, expected, 1e-6)
    assert len(graphs) == 3 and ran["replayed step"] > 350


def test_a_step_that_needs_much_memory_runs_eagerly(capsys):
    def loss(model, batch):
        return (model(batch[0]).sum() * torch.ones(20_000_000)).mean()

    with pytest.raises(ValueError, match="64 MB"):
        train(mlp(), blobs(16), loss, **REPLAYED)


def test_what_an_optimizer_keeps_of_a_gradient_is_its_own(ran):
    class Delayed(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.sub_(self.state[parameter].get("kept", 0), alpha=0.1)
                self.state[parameter]["kept"] = parameter.grad

    model = mlp().double()
    expected = serial(model, in_order(DATA, 8), Delayed)
    train(model, DATA, **{**REPLAYED, "optimizer": Delayed})
    assert_same(model, expected, 1e-9)
    assert ran["replayed step"] == 11


def test_each_replay_draws_what_the_eager_step_would(ran):
    def loss(model, batch):
        return classify(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))

    options = {"model": lambda: mlp(nn.Dropout(0.3)), "loss": loss, "workers": 0, "batch_size": 8, "steps": 60}
    assert_same(train(**options).model, train(tune=False, **options).model)
    assert ran["replayed step"] == 27


def test_a_wrong_gradient_never_reaches_the_weights(monkeypatch, soon, capsys):
    call, model = RecordedSource.__call__, mlp().double()

    def wrong(*arguments):
        gradients = call(*arguments)
        gradients.dense[-1].mul_(1.01)
        return gradients

    monkeypatch.setattr(RecordedSource, "__call__", wrong)
    expected = serial(model, in_order(DATA, 8, 2))
    train(model, DATA, epochs=2, progress=True, **{**COMPILED, "compile": None})
    assert_same(model, expected, 1e-7)
    output = capsys.readouterr().out
    assert all(f"No {name} step: the gradient of `2.bias` differs" in output for name in ("replayed", "compiled"))


@pytest.mark.parametrize("fault", ["nan", "label"])
@BOTH
def test_a_bad_batch_gets_the_eager_error_and_changes_nothing(fault, back_end):
    (inputs, labels), model = blobs(), mlp()
    expected = serial(model, in_order((inputs[:40], labels[:40]), 8))
    (inputs if fault == "nan" else labels)[41] = float("nan") if fault == "nan" else -2
    with pytest.raises((FloatingPointError, IndexError), match="at step 6|out of bounds"):
        train(model, (inputs, labels), **back_end)
    assert_same(model, expected)


@BOTH
def test_no_update_erases_another_workers(back_end, capsys):
    """Two workers race. Each step subtracts 1 from its worker's half of the weights, and the other half has gradient 0.

    A step that wrote back weights which it had read before its gradient would erase about half of the other's updates.
    Two writes to one number at the same instant may lose one too. On two real cores that has cost up to 5%.
    """
    model = nn.Linear(40_000, 1, bias=False).double()
    nn.init.zeros_(model.weight)

    def data(worker):
        own = (torch.arange(40_000)[None] // 20_000 == worker.rank).double()
        return itertools.repeat(own.repeat(16, 1) / 16, 1000)

    def loss(model, batch):
        return model(batch).sum()

    optimizer = cheaply(lambda params: torch.optim.SGD(params, 1.0))
    train(model, data, loss, compile=back_end["compile"], optimizer=optimizer, stabilize=False, progress=True)
    staleness = re.search(r"mean staleness (\S+), .*(replayed|compiled) step", capsys.readouterr().out)[1]
    assert float(staleness) > 0.05 and model.weight.min() >= -1000 and model.weight.max() < -750


@pytest.mark.parametrize("compiled", [True, "replay", None])
def test_a_run_with_dropout_repeats_across_a_resume(compiled, soon, ran, tmp_path):
    options = {**COMPILED, "compile": compiled, "model": lambda: mlp(nn.Dropout(0.2)), "shuffle": True}
    whole = train(steps=40, **options).model
    assert ran.total() >= 30
    for steps in (1, 7, 20, 40):
        resumed = train(steps=steps, run_dir=tmp_path, resume=True, **options).model
    assert_same(resumed, whole, 0)


def test_a_checkpoint_moves_between_compiled_and_eager_runs(tmp_path):
    model, options = mlp().double(), {**COMPILED, "optimizer": OPTIMIZERS["Adam"]}
    expected = serial(model, in_order(DATA, 8, 3), OPTIMIZERS["Adam"])
    for epochs, compiled in enumerate([True, False, "replay"], 1):
        train(model, DATA, epochs=epochs, run_dir=tmp_path, resume=True, **{**options, "compile": compiled})
    assert_same(model, expected, 1e-7)


@BOTH
def test_members_train_as_they_do_eagerly(back_end, ran):
    options = {**back_end, "model": lambda: mlp().double(), "data": DATA, "mode": "independent", "members": 3}
    compiled = train(**options).model
    assert ran.total() == 33
    assert_same(compiled, train(**{**options, "compile": False, "tune": False}).model, 1e-7)


def test_many_workers_are_stabilized_and_learn(capsys):
    options = {"workers": 6, "compile": True, "optimizer": cheaply(), "batch_size": 8, "epochs": 60, "progress": True}
    result = train(mlp(), evaluate=hogwild.accuracy(blobs()), **options)
    assert result.history[-1].metrics["accuracy"] > 0.8 and ", compiled step" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("steps", "compiled", "says"),
    [
        (9, False, "replayed step.\n"),
        (15, False, "too short to gain"),
        (60, False, "will pay"),
        (900, True, "compiled"),
    ],
)
def test_a_default_run_compiles_once_it_has_lasted_twenty_times_as_long(
    steps, compiled, says, soon, ran, monkeypatch, capsys
):
    monkeypatch.setattr("hogwild.speedups.inductor.speed_up.CALLS_TO_REPAY", 400)  # about 13 steps of this model
    train(mlp(), workers=0, batch_size=8, steps=steps, progress=True)
    assert says in capsys.readouterr().out and bool(ran["compiled step"]) == compiled


def test_dropout_masks_are_fair_and_unrelated():
    masks = np.empty((40, 5000), np.float32)
    for place, mask in enumerate(masks):
        mask_kernel.fill_mask(mask.dtype)(mask, 0.7, (5 << 31) + place // 2, place % 2)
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
