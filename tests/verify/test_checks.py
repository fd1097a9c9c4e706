"""A speed-up is used only where it matches the eager step, and checking that leaves no trace."""

import itertools

import pytest
import torch
from torch import nn
from toys import Notes, assert_same, blobs, classify, in_order, mlp, serial, sgd, train

from hogwild.jit.check.comparison import compare
from hogwild.jit.refusal import Refusal
from hogwild.jit.update.fused_groups import GroupUpdate
from hogwild.speedups.convolution import layout
from hogwild.speedups.stacking.stack import Stack

IN_ORDER = {"optimizer": sgd, "batch_size": 8, "shuffle": False, "progress": True}


def cnn(*middle):
    return nn.Sequential(nn.Conv2d(1, 4, 3), *middle, nn.ReLU(), nn.Conv2d(4, 3, 3), nn.MaxPool2d(4), nn.Flatten())


def pictures(count=48):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, 1, 8, 8, generator=generator), torch.randint(3, (count,), generator=generator)


def test_the_tolerance_follows_each_tensors_own_change():
    def effect(small_change):
        return lambda seed: {
            "large": (torch.zeros(9), torch.full((9,), 1e3)),
            "small": (torch.ones(9), 1 + small_change),
        }

    change = torch.full((9,), 1e-3)
    compare(effect(change), effect(change * 1.0002))
    with pytest.raises(Refusal, match="small differs from the eager step's by 1.0% of its change"):
        compare(effect(change), effect(change * 1.01))


def test_a_wrong_layout_never_reaches_the_weights(monkeypatch, capsys):
    restore, model = layout.ChannelsLast.__torch_function__, cnn()

    def wrong(self, function, *arguments):
        result = restore(self, function, *arguments)
        return layout._marked(result * 1.05) if function is torch.conv2d else result

    monkeypatch.setattr(layout.ChannelsLast, "__torch_function__", wrong)
    expected = serial(model, in_order(pictures(), 8))
    train(model, pictures(), workers=0, compile=False, **IN_ORDER)
    assert_same(model, expected)
    assert "No channels-last: " in capsys.readouterr().out


@pytest.mark.parametrize("sparse", [False, True])
def test_a_wrong_update_never_reaches_the_weights(sparse, monkeypatch, capsys):
    update = GroupUpdate.__call__
    monkeypatch.setattr(GroupUpdate, "__call__", lambda *arguments: update(*arguments[:-1], 1.01))
    model, data = nn.Embedding(9, 3, sparse=sparse), (torch.arange(48) % 9, torch.arange(48) % 3)
    options = {**IN_ORDER, "optimizer": lambda params: torch.optim.SGD(params, 0.5)}
    expected = serial(model, in_order(data, 8), options["optimizer"])
    train(model, data, workers=0, **options)
    assert_same(model, expected)
    assert "No fused optimizer: `weight` differs from the eager step's by 1.0%" in capsys.readouterr().out


def test_a_stack_that_is_wrong_for_one_member_only_from_a_later_step_is_dropped(monkeypatch, capsys, stacks):
    step, options = Stack.__call__, {"mode": "independent", "members": 3, "workers": 0, "steps": 40, **IN_ORDER}

    def wrong_for_short_batches(self, batch):
        result = step(self, batch)
        result.gradients[2].dense[-1].add_(0.01 * (batch[0].shape[1] < 8))
        return result

    monkeypatch.setattr(Stack, "__call__", wrong_for_short_batches)
    assert_same(train(mlp, blobs(100), **options).model, train(mlp, blobs(100), tune=False, **options).model, 1e-4)
    assert "No stacking: the gradient of `2.bias` of member 2 differs" in capsys.readouterr().out


def test_an_exception_on_a_path_that_no_check_took_means_the_eager_step(capsys):
    def loss(model, batch):
        images = batch[0].clone().requires_grad_()
        value = classify(model, (images, batch[1]))
        if batch[1].sum() > 7 * len(images):
            value = value + torch.autograd.grad(value, images, create_graph=True)[0].view(-1).square().sum()
        return value

    def model():
        layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout2d(), nn.Conv2d(4, 9, 3), nn.MaxPool2d(4)]
        return nn.Sequential(*layers, nn.Flatten())

    data = torch.randn(48, 2, 8, 8), (torch.arange(48) > 23) * 8
    assert_same(
        *(train(model, data, loss, workers=0, tune=on, compile=False, **IN_ORDER).model for on in (True, False)), 1e-4
    )
    assert "No channels-last: it raised RuntimeError: view size" in capsys.readouterr().out


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        return inputs


@pytest.mark.parametrize("mode", ["shared", "independent"])
@pytest.mark.parametrize(
    "trace", ["attribute", "list", "file", "tensor", "data of a tensor", "buffer", "iterator", "print"]
)
def test_the_users_code_runs_once_a_step(trace, mode, tmp_path, capsys):
    notes, tensor, seen, numbers = Notes(tmp_path), torch.zeros(()).share_memory_(), [], itertools.count()
    build, data = (cnn, pictures()) if mode == "shared" else (mlp, blobs(48))
    model = build(*[Counting()] * (trace == "attribute"))
    model.register_buffer("count", torch.zeros(()))
    hook = {
        "list": lambda module, _: seen.append(1) or module.count.fill_(len(seen)),
        "file": lambda module, _: notes.add(1),
        "tensor": lambda module, _: tensor.add_(1),
        "data of a tensor": lambda module, _: tensor.data.add_(1),
        "buffer": lambda module, _: module.count.add_(1),
        "iterator": lambda module, _: module.count.fill_(next(numbers) + 1),
        "print": lambda module, _: print("row"),
    }.get(trace, lambda *_: None)

    def loss(model, batch):
        hook(model, batch)
        return classify(model, batch)

    members = 3 if mode == "independent" else 1
    result = train(
        model, data, loss, mode=mode, members=members if members > 1 else None, workers=0, steps=40, batch_size=8
    )
    is_refused = trace in ("list", "file", "iterator", "print")
    assert result.reason if is_refused else result.replayed_share > 0.2
    printed = capsys.readouterr().out.count("row") / members
    for each in result.model if members > 1 else [model]:
        counts = {"attribute": getattr(each[1], "calls", 0), "file": len(notes.read()) / members, "print": printed}
        assert counts.get(trace, tensor / members if "tensor" in trace else each.count) == 40


@pytest.mark.parametrize("workers", [1, 2])
def test_checks_leave_batch_norm_and_draws_alone(workers, capsys):
    def run(tune):
        replays = None if workers == 1 else False
        build = lambda: cnn(nn.BatchNorm2d(4), nn.Dropout2d())  # noqa: E731
        return train(build, pictures(50), workers=workers, steps=40, tune=tune, compile=replays, **IN_ORDER).model

    tuned = run(True)
    assert ("replayed step." if workers == 1 else "channels-last.") in capsys.readouterr().out
    assert 38 <= tuned[1].num_batches_tracked <= 40
    if workers == 1:
        assert_same(tuned, run(False), 1e-4)


@pytest.mark.parametrize(
    "options", [{"model": cnn, "data": pictures(50)}, {"model": mlp, "mode": "independent", "members": 3}]
)
def test_a_tuned_run_repeats_exactly_and_so_does_one_that_resumes(options, tmp_path, capsys):
    options = {**IN_ORDER, "workers": 1, "shuffle": True, **options}
    unbroken = train(steps=45, **options)
    whole = unbroken.model
    assert unbroken.replayed_share > 0.2
    assert "No " not in capsys.readouterr().out
    for steps in (1, 20, 45):
        resumed = train(steps=steps, run_dir=tmp_path, resume=True, **options).model
    assert_same(resumed, whole, 0)


class Capped(nn.Module):
    def __init__(self, cap):
        super().__init__()
        self.net, self.settings = mlp(), {"caps": [cap]}

    def forward(self, inputs):
        return self.net(inputs).clamp(max=self.settings["caps"][0])


def with_a_list_of_weights():
    model = mlp()
    model.penalized = [model[0].weight]
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Capped(50 + torch.rand(()).item()), "`model.settings.caps.0` differs between member 0 and member 1"),
        (lambda: Capped(50 + torch.rand(())), "`model.settings.caps.0` differs"),
        (with_a_list_of_weights, "`model.penalized.0` holds a weight outside"),
        (lambda: mlp(nn.LeakyReLU(torch.rand(()).item() * 1e-9)), "`model.1.negative_slope` differs"),
        (lambda: Capped(50), None),
    ],
)
def test_members_are_stacked_only_if_all_else_that_they_hold_is_equal(build, reason, capsys, stacks):
    train(build, mode="independent", members=3, workers=0, **IN_ORDER)
    assert (f"No stacking: {reason}" if reason else "3 members stacked") in capsys.readouterr().out
