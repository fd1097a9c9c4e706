"""With `workers` left out, state that steps carry over gets one writer, and scratch space costs no worker."""

import collections
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from toys import Notes, assert_same, blobs, classify, in_order, mlp, serial, train

import hogwild

pytestmark = pytest.mark.usefixtures("four_cpus")
OPTIONS = {"workers": None, "batch_size": 8, "shuffle": False, "epochs": 4}


def slowly(params):
    return torch.optim.SGD(params, 0.002)


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def add_to_large_array(model, batch):
    model.state[1] += 1


def rebind(function):
    return lambda model, batch: setattr(model, "state", function(model.state, batch))


CARRIED = {
    "a count": (lambda: 0, rebind(lambda count, batch: count + 1), int),
    "a NumPy number": (lambda: 0.0, rebind(lambda total, batch: total + batch[1].numpy().sum()), float),
    "a maximum": (lambda: -9.0, rebind(lambda highest, batch: max(highest, batch[0].max().item())), float),
    "a tensor": (lambda: torch.zeros(()), rebind(lambda mean, batch: 0.9 * mean + batch[0].mean()), float),
    "a Counter": (collections.Counter, lambda model, batch: model.state.update(batch[1].tolist()), dict),
    "a set": (set, lambda model, batch: model.state.update(batch[0][:, 0].tolist()), len),
    "one entry of a large array": (lambda: np.zeros(100_000), add_to_large_array, lambda counts: counts[1]),
    "slots": (
        Slotted,
        lambda model, batch: setattr(model.state, "count", model.state.count + 1),
        lambda own: own.count,
    ),
}


@pytest.mark.parametrize("name", CARRIED)
def test_carried_state_ends_as_in_a_plain_loop(name, capsys):
    def loss(model, batch):
        change(model, batch)
        return classify(model, batch)

    start, change, read = CARRIED[name]
    model = mlp()
    model.state = start()
    expected = serial(model, in_order(blobs(), 8, 4), slowly, loss)
    result = train(model, loss=loss, optimizer=slowly, progress=True, **OPTIONS)
    assert result.workers == 1 and "since each step carries `model.state" in capsys.readouterr().out
    assert read(model.state) == pytest.approx(read(expected.state))
    assert_same(model, expected)


def test_state_beside_the_model_is_found_also_where_no_trial_can_be_made(tmp_path):
    def last_weight(weight):
        def loss(model, batch):
            return {"loss": classify(model, batch), "weight": weight()}

        result = train(mlp(), loss=loss, optimizer=slowly, eval_every="1 step", **OPTIONS)
        return result.history[-1].train["weight"]

    def counted():
        calls.append(1)
        return len(calls)

    def counted_and_noted():
        notes.add(1)
        return counted()

    calls, notes = [], Notes(tmp_path)
    assert last_weight(counted) == last_weight(counted_and_noted) == last_weight(itertools.count(1).__next__) == 48
    assert len(notes.read()) == 48


def test_scratch_space_costs_no_worker_and_its_trials_leave_no_trace():
    def loss(model, batch):
        model.visits += 1
        model.inputs = batch[0] + 0.1 * noise.normal_() + large.normal_()[0] * draws.normal()
        model.size = len(model.inputs)
        model.ones = getattr(model, "ones", torch.ones(6))
        return classify(model, (model.inputs * model.ones, batch[1]))

    noise, large, draws = torch.empty(8, 6), torch.empty(100_000), np.random.default_rng(0)
    model = mlp()
    model.visits = torch.zeros(())
    result = train(model, loss=loss, optimizer=slowly, **OPTIONS | {"epochs": 30})
    assert result.workers > 1 and 0.9 * 360 < model.visits <= 360


def test_a_count_in_the_loss_survives_a_resume(tmp_path):
    class Warming(nn.Module):
        calls = 0

        def forward(self, model, batch):
            self.calls += 1
            return classify(model, batch) * self.calls / 48

    expected = serial(start := mlp(), in_order(blobs(), 8, 4), slowly, Warming())
    for epochs in (2, 4):
        train(start, loss=Warming(), optimizer=slowly, run_dir=tmp_path, resume=True, **OPTIONS | {"epochs": epochs})
    assert_same(start, expected)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.002})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["count"] = state.get("count", 0) + 1
            slow = state.setdefault("slow", parameter.clone())
            parameter.sub_(parameter.grad, alpha=0.002)
            if state["count"] % 5 == 0:
                parameter.copy_(slow.lerp_(parameter, 0.5))


def usual(model, batch, optimizer):
    optimizer.zero_grad()
    classify(model, batch).backward()
    optimizer.step()


def with_closure(model, batch, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = classify(model, batch)
        loss.backward()
        return loss

    optimizer.step(closure)


def decaying(model, batch, optimizer):
    usual(model, batch, optimizer)
    optimizer.param_groups[0]["lr"] *= 0.9


def accumulating(model, batch, optimizer):
    classify(model, batch).backward()
    if hogwild.current_worker().step % 4 == 3:
        optimizer.step()
        optimizer.zero_grad()


def rebinding(model, batch, optimizer):
    usual(model, batch, optimizer)
    model[0].weight.data = model[0].weight.data.clamp(-0.3, 0.3)


def sharpness_aware(model, batch, optimizer):
    optimizer.zero_grad()
    model[0].weight.detach().add_(0.05)
    classify(model, batch).backward()
    model[0].weight.detach().sub_(0.05)
    optimizer.step()


def by_hand(model, batch, optimizer):
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(classify(model, batch), parameters), strict=True):
        parameter.detach().sub_(gradient, alpha=0.002)


@pytest.mark.parametrize(
    ("step", "optimizer", "reason"),
    [
        (with_closure, lambda params: torch.optim.LBFGS(params, 0.1, 2), "LBFGS must be the only one"),
        (usual, Lookahead, "Lookahead would erase the updates"),
        (decaying, slowly, "carries `the learning rate`"),
        (accumulating, slowly, "keeps its gradient for a later step"),
        (rebinding, slowly, "gives `0.weight` new memory"),
        (sharpness_aware, slowly, "away and back"),
    ],
)
def test_a_step_that_must_be_the_only_writer_is(step, optimizer, reason, capsys):
    options = {"loss": None, "step": step, "optimizer": optimizer, **OPTIONS}
    result = train(mlp, progress=True, **options)
    assert result.workers == 1 and reason in capsys.readouterr().out
    assert_same(result.model, train(mlp, **options | {"workers": 0}).model)


@pytest.mark.parametrize("step", [usual, with_closure, by_hand])
def test_other_own_steps_are_measured(step):
    assert train(mlp, loss=None, step=step, optimizer=slowly, **OPTIONS | {"epochs": 30}).workers > 1


def test_with_a_given_number_an_assigned_buffer_counts_every_workers_share():
    def loss(model, batch):
        model.seen = model.seen + len(batch[0])
        model.highest = model.highest.maximum(batch[0].max())
        return classify(model, batch)

    model = mlp()
    model.register_buffer("seen", torch.tensor(0))
    model.register_buffer("highest", torch.tensor(0.0))
    result = train(model, loss=loss, batch_size=8, epochs=100)
    assert model.seen >= 0.99 * result.samples and model.highest == blobs()[0].max()


def test_a_model_under_torch_compile_is_measured():
    result = train(torch.compile(mlp(), backend="eager"), optimizer=slowly, **OPTIONS | {"epochs": 60})
    assert result.workers > 1 and "under torch.compile" in result.reason


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("compile", [None, False])
def test_scratch_space_in_the_model_is_private_to_each_worker(workers, compile):
    model = mlp()
    model.register_buffer("noise", torch.zeros(64, 6))
    model.register_buffer("mask", torch.zeros(64, 6, dtype=torch.bool), persistent=False)
    model.register_buffer("torn", torch.zeros(()))
    model.register_buffer("count", torch.zeros(()))

    def loss(model, batch):
        drawn = torch.randn(64, 6)
        model.noise.copy_(drawn)
        model.mask.copy_(drawn > 0)
        model.count.fill_(model.count.item() + 1)
        result = classify(model, (batch[0] + 0.1 * model.noise * model.mask + 0 * model.count, batch[1]))
        model.torn.add_((model.noise != drawn).any() | (model.mask != (drawn > 0)).any())
        return result

    options = {"optimizer": slowly, "steps": 3000, "drop_last": True}
    result = train(model, loss=loss, workers=workers, compile=compile, **options)
    assert model.torn <= 6 and model.noise.std() > 0.5, "each worker takes two steps to find it"
    assert model.count > 2000 and result.workers > 1


@pytest.mark.parametrize("compile", [None, False])
def test_a_part_of_a_buffer_as_scratch_space_is_private_and_comes_back(compile):
    model = mlp()
    model.register_buffer("workspace", torch.zeros(100, 6))
    model.register_buffer("marks", torch.zeros(2))
    model.register_buffer("torn", torch.zeros(()))

    def loss(model, batch):
        inputs = model.workspace[:64].copy_(batch[0])
        mark = model.marks[hogwild.current_worker().rank].fill_(1)
        result = classify(model, (inputs * mark, batch[1]))
        model.torn.add_((inputs != batch[0]).any())
        return result

    train(model, loss=loss, workers=2, compile=compile, optimizer=slowly, steps=3000, drop_last=True)
    assert model.torn <= 6 and model.marks.tolist() == [1, 1]
    assert model.workspace[:64].all() and not model.workspace[64:].any()
