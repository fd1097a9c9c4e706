"""What trains in a plain loop trains the same here, or is refused by name."""

import copy
import resource

import psutil
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from toys import Notes, assert_same, blobs, classify, in_order, mlp, serial, sgd, train

import hogwild


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.second.weight = self.first.weight
        self.register_buffer("row", self.out.weight.data[0])

    def forward(self, inputs):
        return self.out(self.second(self.first(inputs).tanh()) + self.row.clone())


class Stateful(nn.Module):
    """Rebinds a buffer, a parameter's data, a tensor attribute and a number."""

    def __init__(self, rebind_weight=True):
        super().__init__()
        self.net, self.rebind_weight = mlp(), rebind_weight
        self.register_buffer("mean", torch.zeros(6))
        self.calls, self.carry = 0, torch.zeros(3)

    def forward(self, inputs):
        self.calls += 1
        self.mean = 0.9 * self.mean + 0.1 * inputs.mean(0)
        if self.rebind_weight:
            self.net[0].weight.data = self.net[0].weight.data.clamp(-0.2, 0.2)
        outputs = self.net(inputs - self.mean) + self.carry / self.calls
        self.carry = outputs.detach().mean(0)
        return outputs


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.nets = nn.ModuleList([mlp(), mlp(), mlp()])

    def forward(self, inputs):
        return self.nets[int(inputs[0, 0] > 0)](inputs)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, batch_first=True)

    def forward(self, inputs):
        return self.lstm(inputs.view(-1, 3, 2))[0][:, -1]


def with_hooks():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient * 3)
    model[0].bias.register_post_accumulate_grad_hook(lambda parameter: parameter.grad.zero_() is None or None)
    model[2].register_forward_hook(lambda module, inputs, outputs: outputs * 2)
    return model


def partly_frozen():
    model = mlp(nn.BatchNorm1d(16).eval())
    model[0].requires_grad_(False)
    return model


def pruned():
    model = mlp()
    prune.l1_unstructured(model[0], "weight", 0.5)
    return model


def parametrized():
    return nn.Sequential(parametrizations.spectral_norm(nn.Linear(6, 8)), parametrizations.weight_norm(nn.Linear(8, 3)))


def with_old_gradients():
    model = mlp()
    classify(model, blobs()).mul(100).backward()
    return model


BUILDERS = [Tied, Stateful, Branching, Recurrent, with_hooks, partly_frozen, pruned, parametrized, with_old_gradients]


@pytest.mark.parametrize("mode", ["shared", "independent"])
@pytest.mark.parametrize("build", BUILDERS)
def test_it_trains_as_in_a_plain_loop(build, mode, monkeypatch):
    def fresh():
        torch.manual_seed(1)
        return build()

    monkeypatch.setattr(copy, "deepcopy", lambda model, *_: model)  # it would drop hooks, and refuses some
    expected = serial(fresh(), in_order(blobs(), 16, 4))
    monkeypatch.undo()
    options = {"members": 2} if mode == "independent" else {}
    result = train(fresh(), mode=mode, workers=1, optimizer=sgd, batch_size=16, shuffle=False, epochs=4, **options)
    for model in result.model if options else [result.model]:
        assert_same(model, expected, 1e-4)
        assert getattr(model, "calls", None) == getattr(expected, "calls", None)


def test_ties_hold_in_workers_and_snapshots():
    def check(model):
        assert model.first.weight is model.second.weight and torch.equal(model.row, model.out.weight[0])
        return {"checked": 1}

    model = Tied()
    assert train(model, evaluate=check, epochs=3).history[-1].metrics == check(model)


def test_closures_see_the_shared_model():
    def groups(model):
        return torch.optim.SGD([{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}], 0.1)

    model = mlp()
    before = copy.deepcopy(model)
    train(model, loss=lambda _, batch: classify(model, batch), optimizer=lambda params: groups(model))
    assert torch.equal(model[0].weight, before[0].weight) and not torch.equal(model[2].weight, before[2].weight)


def test_rebinding_a_parameter_among_several_workers_names_it():
    with pytest.raises(hogwild.WorkerError, match="`net.0.weight` was given new memory"):
        train(Stateful())
    model = Stateful(rebind_weight=False)
    train(model)
    assert model.mean.any()


def test_a_parameter_that_appears_in_a_worker_is_named():
    def loss(model, batch):
        model.late = nn.Parameter(torch.ones(()))
        return classify(model, batch) * model.late

    with pytest.raises(hogwild.WorkerError, match="`late` was created during training"):
        train(mlp(), loss=loss)


def test_batch_norm_learns_from_training_and_never_from_evaluation():
    model, (inputs, labels) = nn.Sequential(nn.BatchNorm1d(6), mlp()), blobs(640)
    train(
        model,
        (inputs + 5, labels),
        epochs=10,
        evaluate=lambda each: {"x": each.train()(inputs - 50).sum()},
        eval_every=0,
    )
    assert (model[0].running_mean - 5).abs().max() < 0.3


def test_old_gradients_stay_the_callers():
    model = with_old_gradients()
    before = model[0].weight.grad.clone()
    train(model)
    assert torch.equal(model[0].weight.grad, before)


def test_a_nan_gradient_never_reaches_the_weights():
    def loss(model, batch):
        return classify(model, batch) + (model[2].bias.sum() * 0 + batch[0].abs().min().sign()).sqrt()

    model, (inputs, labels) = mlp(), blobs()
    inputs[40, 0] = 0
    with pytest.raises(hogwild.WorkerError, match="`2.bias` holds NaN or infinity in worker 0 at step 3"):
        train(model, (inputs, labels), loss, workers=1, batch_size=16, shuffle=False)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_global_settings_hold_in_every_child(tmp_path, monkeypatch):
    notes = Notes(tmp_path)

    def look(*_):
        notes.add([str(torch.zeros(1).dtype), torch.is_anomaly_enabled(), os_value(), SETTINGS["scale"]])
        return {"one": 1}

    monkeypatch.setenv("FLAVOUR", "mint")
    monkeypatch.setitem(SETTINGS, "scale", 3)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autograd.set_detect_anomaly(True):
            train(mlp(), lambda worker: look() and [blobs(dtype=None)], evaluate=look)
    finally:
        torch.set_default_dtype(torch.float32)
    assert notes.read() == [["torch.float64", True, "mint", 3]] * 3


SETTINGS = {"scale": 1}
TARGET = torch.zeros(3)


def os_value():
    import os

    return os.environ.get("FLAVOUR")


def towards_target(model, batch):
    return (model[2].bias - TARGET * SETTINGS["scale"]).square().sum()


def test_an_importable_function_sees_the_callers_globals(monkeypatch):
    monkeypatch.setitem(globals(), "TARGET", torch.full((3,), 2.0))
    monkeypatch.setitem(SETTINGS, "scale", 3)
    model = mlp()
    train(model, loss=towards_target, optimizer=lambda params: torch.optim.SGD(params, 0.2), steps=60, workers=1)
    torch.testing.assert_close(model[2].bias.data, torch.full((3,), 6.0))


def test_eval_mode_gets_a_warning():
    with pytest.warns(UserWarning, match="eval mode"):
        train(mlp().eval())


def test_a_model_that_the_user_has_shared_already():
    model = mlp().share_memory()
    expected = serial(model, in_order(blobs(), 64))
    train(model, workers=1, optimizer=sgd, shuffle=False)
    assert_same(model, expected)
    assert model[0].weight.is_shared()


def test_thousands_of_tensors_need_few_files_and_leak_none():
    def resources():
        process = psutil.Process()
        return process.num_fds(), sum("memfd:hogwild" in each.path for each in process.memory_maps(grouped=False))

    def loss(model, batch):
        return torch.stack(list(model.parameters())).sum() * batch.mean()

    model, data = nn.ParameterList(torch.zeros(2) for _ in range(2000)), [torch.ones(100) for _ in range(5000)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 200, limits[1]))
    try:
        before = resources()
        for _ in range(2):
            train(model, data, loss, steps=2, evaluate=lambda model: {"one": 1})
            assert all(now <= then for now, then in zip(resources(), before, strict=True))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(parameter.lt(0).all() for parameter in model)


GLOBAL_MODEL = mlp()


def through_the_global(_, batch):
    return classify(GLOBAL_MODEL, batch)


@pytest.mark.parametrize("mode", ["shared", "independent", "sync"])
def test_a_model_that_is_a_global_of_an_importable_module(mode):
    expected = serial(GLOBAL_MODEL, in_order(blobs(), 64))
    model = train(GLOBAL_MODEL, loss=through_the_global, mode=mode, workers=1, optimizer=sgd, shuffle=False).model
    assert_same(model[0] if mode == "independent" else model, expected)
    with pytest.raises((hogwild.WorkerError, ValueError), match="reached no parameter of the model"):
        train(mlp(), loss=through_the_global, mode=mode)
