"""The replayed step in `train`."""

import copy
import functools
import itertools
import random
import re
import time

import numpy as np
import pytest
import torch
from torch import nn
from toys import assert_same, blobs, classify, in_order, mlp, serial, sgd, train

import hogwild
from hogwild.jit.capture.effects import GradientReader
from hogwild.jit.codegen import threads as kernel_threads

REPLAYED = {"workers": 0, "compile": True, "batch_size": 8, "shuffle": False, "optimizer": sgd}
DATA = blobs(100)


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
def test_it_equals_the_plain_loop(name, ran):
    model, options = mlp(nn.LayerNorm(16)), {"optimizer": OPTIMIZERS[name], "schedule": lambda p: 1 - p}
    expected = serial(model, in_order(DATA, 8, 3), clip=0.5, **options)
    train(model, DATA, epochs=3, clip_grad_norm=0.5, **{**REPLAYED, **options})
    assert_same(model, expected, 1e-4)
    assert ran.total() >= 35


def test_buffers_follow_the_plain_loop(ran):
    model = mlp(nn.BatchNorm1d(16))
    expected = serial(model, in_order(DATA, 8, 3))
    train(model, DATA, epochs=3, **REPLAYED)
    assert_same(model, expected, 1e-4)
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
    ("build", "loss"),
    [
        (Counting, classify),
        (mlp, lambda model, batch: classify(model, batch) * batch[0].abs().max().item()),
        (mlp, lambda model, batch: classify(model, batch) * (1 + 0 * np.random.rand())),
        (mlp, lambda model, batch: classify(model, batch) * (1 + 0 * random.random())),
        (mlp, branching),
    ],
)
def test_python_keeps_its_meaning(build, loss):
    model = build()
    expected = serial(model, in_order(DATA, 8, 8), loss=loss)
    assert train(model, DATA, loss, epochs=8, **REPLAYED).replayed_share > 0.7
    assert_same(model, expected, 1e-3)
    assert getattr(model, "calls", None) == getattr(expected, "calls", None)


def talkative(model, batch):
    scores = model(batch[0])
    print(scores.detach().numpy().max())
    return nn.functional.cross_entropy(scores, batch[1])


def test_one_early_warning_names_all_causes_with_their_lines_and_cures():
    with pytest.warns(hogwild.SlowStepWarning) as caught:
        result = train(mlp(), DATA, talkative, workers=1, batch_size=8, steps=300)
    [text] = [str(warning.message) for warning in caught]
    line = talkative.__code__.co_firstlineno + 2
    assert f"numpy() on a tensor at {__file__}, line {line} (do that outside" in text
    assert f"print() at {__file__}, line {line} (return the values" in text
    assert result.replayed_share == 0 and "print()" in result.reason
    with pytest.raises(ValueError, match=r"`compile` is set, but.*print\(\)"):
        train(mlp(), DATA, talkative, **REPLAYED)


@pytest.mark.filterwarnings("error::hogwild.SlowStepWarning")
@pytest.mark.parametrize(("width", "steps"), [(16, 50), (1024, 140)])
def test_no_warning_where_little_would_be_gained(width, steps):
    model = nn.Sequential(nn.Linear(6, width), nn.Linear(width, width), nn.Linear(width, 3))
    assert "print()" in train(model, blobs(128), talkative, workers=0, batch_size=128, steps=steps).reason


def test_slow_loading_is_named(monkeypatch):
    def collate(samples):
        time.sleep(0.005)
        return torch.utils.data.default_collate(samples)

    monkeypatch.setattr("hogwild.worker.slowness._SECONDS_OF_LOADING", 0.3)
    with pytest.warns(hogwild.SlowStepWarning, match="Loading the data takes most of the time"):
        train(mlp(), workers=0, collate=collate, batch_size=8, steps=400)


def test_the_result_says_how_much_was_replayed(capsys):
    result = train(mlp(), workers=0, batch_size=8, steps=120, progress=True)
    assert (result.replayed_share, result.reason) == (0.75, None)
    assert not re.search("workers|staleness", capsys.readouterr().out)
    assert train(mlp(), workers=0, steps=3).reason == "the run was too short"
    assert train(mlp(), workers=0, steps=3, tune=False).reason == "tune=False"


def two_updates(model, batch, optimizers):
    for optimizer in optimizers:
        model.zero_grad()
        loss = classify(model, batch)
        loss.backward()
        optimizer.step()
    return {"loss": loss, "size": model[0].weight.grad.norm().item()}


@pytest.mark.parametrize("workers", [0, 1])
def test_an_own_step_is_replayed(workers):
    options = {**REPLAYED, "workers": workers, "optimizer": OPTIMIZERS["ours"], "clip_grad_norm": 0.3, "epochs": 4}
    options |= {"schedule": lambda progress: 1 - progress, "eval_every": "epoch", "step": two_updates}
    ours, eager = (train(mlp, DATA, None, **options | {"compile": on}) for on in (True, False))
    assert ours.replayed_share > 0.85 and eager.replayed_share == 0
    assert_same(ours.model, eager.model, 1e-4)
    assert ours.history[-1].train == pytest.approx(eager.history[-1].train, rel=1e-3)


@pytest.mark.parametrize("sampler", ["generator", "weighted"])
def test_a_loader_with_a_sampler_is_cut_from_the_columns(sampler, monkeypatch):
    rows = torch.utils.data.TensorDataset(*blobs())
    weighted = torch.utils.data.WeightedRandomSampler(1.0 + rows.tensors[1], 96)
    monkeypatch.setattr(torch.utils.data.TensorDataset, "__getitem__", None)

    def loader():
        settings = {"sampler": weighted} if sampler == "weighted" else {"shuffle": True, "generator": torch.Generator()}
        return torch.utils.data.DataLoader(rows, 8, **settings)

    ours, eager = (train(mlp, loader(), workers=0, epochs=4, compile=on) for on in (True, False))
    assert ours.replayed_share > 0.9
    assert_same(ours.model, eager.model, 1e-4)


@pytest.mark.parametrize("threads", [None, 1, 3])
def test_spare_cpus_go_to_the_threads_of_a_large_step(threads, four_cpus, monkeypatch):
    def model():
        return nn.Sequential(nn.Linear(6, 512), nn.Linear(512, 512), nn.Linear(512, 3))

    options = {**REPLAYED, "batch_size": 96, "steps": 4, "optimizer": torch.optim.Adam}
    alone = train(model, threads=1, **options).model
    monkeypatch.setattr(kernel_threads._team, "helpers", [])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert_same(train(model, threads=threads, **options).model, alone, 1e-5 if threads == 3 else 0)
    assert len(kernel_threads._team.helpers) == (threads or 4) - 1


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
def test_a_later_change_takes_effect_at_the_next_step(change, ran):
    def batches(model):
        for step, batch in enumerate(in_order(blobs(), 8, 2)):
            if step == 9:
                CHANGES[change](model)
            yield batch

    model, expected = mlp(nn.LeakyReLU()), mlp(nn.LeakyReLU())
    expected.load_state_dict(model.state_dict())
    optimizer = sgd(expected.parameters())
    for batch in batches(expected):
        optimizer.zero_grad()
        classify(expected, batch).backward()
        optimizer.step()
    train(model, lambda worker: batches(model), workers=0, compile=True, optimizer=sgd)
    assert_same(model, expected, 1e-4)
    assert ran.total() >= 8


def test_common_shapes_are_replayed_and_rare_ones_run_eagerly(ran):
    draw, (inputs, labels) = random.Random(0), DATA
    sizes = [draw.randint(2, 4) if step % 8 else 8 + step // 10 for step in range(800)]
    batches = [(inputs[:size], labels[:size]) for size in sizes]
    model = mlp()
    expected = serial(model, batches)
    train(model, lambda worker: batches, workers=0, optimizer=sgd)
    assert_same(model, expected, 1e-4)
    assert 600 < ran["replayed step"] <= 700


def test_what_an_optimizer_keeps_of_a_gradient_is_its_own(ran):
    class Delayed(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.sub_(self.state[parameter].get("kept", 0), alpha=0.1)
                self.state[parameter]["kept"] = parameter.grad

    model = mlp()
    expected = serial(model, in_order(DATA, 8), Delayed)
    train(model, DATA, **{**REPLAYED, "optimizer": Delayed})
    assert_same(model, expected, 1e-4)
    assert ran["replayed step"] == 11


def test_each_replay_draws_what_the_eager_step_would(ran):
    def loss(model, batch):
        return classify(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))

    options = {"model": lambda: mlp(nn.Dropout(0.3)), "loss": loss, "workers": 0, "batch_size": 8, "steps": 60}
    assert_same(train(**options).model, train(tune=False, **options).model)
    assert ran["replayed step"] == 30


def test_a_wrong_gradient_never_reaches_the_weights(monkeypatch, soon, capsys):
    call, model = GradientReader.__call__, mlp()

    def wrong(*arguments):
        gradients = call(*arguments)
        gradients.dense[-1].mul_(1.01)
        return gradients

    monkeypatch.setattr(GradientReader, "__call__", wrong)
    expected = serial(model, in_order(DATA, 8, 2))
    train(model, DATA, epochs=2, progress=True, **{**REPLAYED, "compile": None})
    assert_same(model, expected, 1e-4)
    output = capsys.readouterr().out
    assert "No replayed step: the gradient of `model.2.bias` differs" in output


@pytest.mark.parametrize("fault", ["nan", "label"])
def test_a_bad_batch_gets_the_eager_error_and_changes_nothing(fault):
    (inputs, labels), model = blobs(), mlp()
    expected = serial(model, in_order((inputs[:40], labels[:40]), 8))
    (inputs if fault == "nan" else labels)[41] = float("nan") if fault == "nan" else -2
    with pytest.raises((FloatingPointError, IndexError), match="at step 6|out of bounds"):
        train(model, (inputs, labels), **REPLAYED)
    assert_same(model, expected)


def test_no_update_erases_another_workers(capsys):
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

    optimizer = functools.partial(torch.optim.SGD, lr=1.0)
    train(model, data, loss, compile=True, optimizer=optimizer, stabilize=False, progress=True)
    staleness = re.search(r"mean staleness (\S+), .*replayed step", capsys.readouterr().out)[1]
    assert float(staleness) > 0.05 and model.weight.min() >= -1000 and model.weight.max() < -750


@pytest.mark.parametrize("compiled", [True, None])
def test_a_run_with_dropout_repeats_across_a_resume(compiled, soon, ran, tmp_path):
    options = {**REPLAYED, "compile": compiled, "model": lambda: mlp(nn.Dropout(0.2)), "shuffle": True}
    whole = train(steps=40, **options).model
    assert ran.total() >= 30
    for steps in (1, 7, 20, 40):
        resumed = train(steps=steps, run_dir=tmp_path, resume=True, **options).model
    assert_same(resumed, whole, 0)


def test_a_checkpoint_moves_between_replayed_and_eager_runs(tmp_path):
    model, options = mlp(), {**REPLAYED, "optimizer": OPTIMIZERS["Adam"]}
    expected = serial(model, in_order(DATA, 8, 3), OPTIMIZERS["Adam"])
    for epochs, compiled in enumerate([True, False, "replay"], 1):
        train(model, DATA, epochs=epochs, run_dir=tmp_path, resume=True, **{**options, "compile": compiled})
    assert_same(model, expected, 1e-4)


def test_members_train_as_they_do_eagerly(ran):
    options = {**REPLAYED, "model": lambda: mlp(), "data": DATA, "mode": "independent", "members": 3}
    compiled = train(**options).model
    assert ran.total() == 33
    assert_same(compiled, train(**{**options, "compile": False, "tune": False}).model, 1e-4)


def test_many_workers_are_stabilized_and_learn(capsys):
    options = {"workers": 6, "compile": True, "optimizer": sgd, "batch_size": 8, "epochs": 60, "progress": True}
    result = train(mlp(), evaluate=hogwild.accuracy(blobs()), **options)
    assert result.history[-1].metrics["accuracy"] > 0.8 and ", replayed step" in capsys.readouterr().out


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
def test_code_from_a_script_is_replayed_and_its_globals_stay_live(module, capsys):
    exec(SCRIPT, code := {"__name__": module})
    start, options = code["Net"](6, 3), {"workers": 1, "epochs": 3, "schedule": code["schedule"]}
    options = {**REPLAYED, **options, "optimizer": sgd, "progress": True}
    models = [
        train(copy.deepcopy(start), DATA, code["loss"], **options | {"compile": on}).model for on in (True, False)
    ]
    assert_same(*models, 1e-4)
    assert ", replayed step" in capsys.readouterr().out
