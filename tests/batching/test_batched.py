"""`@batched` gives the values and gradients of undecorated code."""

import argparse
import copy
import gc
import itertools
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toys import assert_same, serial, train

import hogwild
from hogwild.batching import queue

pytestmark = pytest.mark.filterwarnings("error:@batched")


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.join, self.scale = nn.Embedding(30, 4, sparse=True), nn.Linear(8, 8), 1.0

    def leaf(self, word):
        return {"state": (vector := self.words(word), vector.sin())}

    def cell(self, left, right, *, flip=False):
        (first, memory), (second, _) = (right, left) if flip else (left, right)
        return (self.join(torch.cat([first, second])) * self.scale + memory.sum()).tanh().chunk(2)

    def forward(self, graph):
        """Words, and then nodes that each join two earlier ones."""
        nodes = [self.leaf(word)["state"] for word in torch.tensor(graph[0])]
        for left, right, flip in graph[1]:
            nodes.append(self.cell(nodes[left], nodes[right], flip=flip))
        return [first for first, _ in nodes]


class Batched(Plain):
    leaf, cell = hogwild.batched(Plain.leaf), hogwild.batched(Plain.cell)


def graphs(seed, count):
    draw = random.Random(seed)
    words = [[draw.randrange(30) for _ in range(draw.randint(1, 5))] for _ in range(count)]
    return [
        (
            own,
            [
                (draw.randrange(size), draw.randrange(size), draw.random() < 0.3)
                for size in range(len(own), draw.randint(1, 12))
            ],
        )
        for own in words
    ]


def twins():
    plain, batched = Plain().double(), Batched().double()
    batched.load_state_dict(plain.state_dict())
    return plain, batched


def loss(model, batch):
    return torch.stack([node for graph in batch for node in model(graph)]).square().sum() / len(batch)


def gradients(model):
    return [None if each.grad is None else each.grad.to_dense() for each in model.parameters()]


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    models, values = twins(), []
    for model in models:
        values.append(loss(model, graphs(seed, 1 + seed)) + sum(model(each)[-1][0] * 2 for each in graphs(seed + 1, 3)))
        values[-1].backward()
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*map(gradients, models))
    assert models[1].words.weight.grad.is_sparse


def test_calls_run_once_for_each_depth_and_shape():
    runs = []

    @hogwild.batched
    def double(x):
        runs.append(1)
        return 2 * x

    double(torch.ones(1))
    runs.clear()
    results = [double(double(torch.ones(2 + place % 2))) for place in range(50)]
    assert not runs and torch.is_tensor(results[0])
    assert results[3].tolist() == [4] * 3 and results[0].shape == (2,) and len(runs) == 4


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1}, {"mode": "sync"}, {"mode": "independent"}])
def test_in_every_mode_and_in_evaluate(options):
    (plain, model), data = twins(), graphs(0, 24)
    options = {**options, "optimizer": lambda params: torch.optim.SGD(params, 0.02), "shuffle": False, "batch_size": 8}
    expected = serial(plain, [data[at : at + 8] for at in (0, 8, 16)], options["optimizer"], loss)
    scores = {} if "independent" in options.values() else {"evaluate": lambda model: {"first": model(data[0])[-1][0]}}
    result = train(model, data, loss, collate=list, **scores, **options)
    assert_same(result.model if scores else result.model[1], expected)
    assert not scores or result.history[-1].metrics["first"] == pytest.approx(expected(data[0])[-1][0].item())


def test_in_a_pool_in_threads_and_in_copies():
    (plain, model), data = twins(), graphs(1, 9)
    (expected := loss(plain, data)).backward()
    with hogwild.Pool(model, workers=2) as pool:
        torch.stack([node for nodes in pool.map(model, data) for node in nodes]).square().sum().div(9).backward()
    torch.testing.assert_close(gradients(model), gradients(plain))
    with ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close(list(threads.map(lambda _: loss(model, data), range(12))), [expected] * 12)
        nodes = [node for own in threads.map(model, data) for node in own]
    torch.testing.assert_close(torch.stack(nodes).square().sum() / 9, expected)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(loss(other, data), expected)


class Dropping(nn.Linear):
    @hogwild.batched
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5, self.training)


def test_a_call_keeps_the_modes_and_settings_in_which_it_was_made():
    layer, x = Dropping(4, 200), torch.ones(4)
    dropped = [layer(x), layer(x)]
    layer.eval()
    whole = [layer(x), layer(x)]
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="autocast"):
        cast = [layer(x), layer(-x)]
    with torch.no_grad():
        detached = layer(x)
        assert not detached.requires_grad and whole[0].sum().item()
    assert whole[0].requires_grad and whole[0].all() and whole[0].dtype == torch.float32 and not layer.training
    assert not torch.equal(dropped[0] == 0, dropped[1] == 0) and cast[0].dtype == torch.bfloat16
    (plain, model), results = twins(), []
    for each in (plain, model):
        nodes = []
        for each.scale in (1.0, 3.0):
            nodes += each(graphs(3, 9)[2])
        results.append(torch.stack(nodes))
    torch.testing.assert_close(*results)


def test_a_change_in_place_gives_the_right_value_or_an_error():
    layer, x = Dropping(4, 4).eval(), torch.ones(4)
    of_input = layer(x)
    x += 1
    with pytest.raises(RuntimeError, match=r"(?s)changed in place.*test_batched.py, line"):
        of_input.sum()
    of_weight = layer(x)
    nn.init.zeros_(layer.weight)
    later = [layer(x), layer(x)]
    later[0] += 1
    torch.testing.assert_close(torch.stack(later), torch.stack([layer.bias + 1, layer.bias]))
    with pytest.raises(RuntimeError, match="changed in place"):
        layer(of_weight).sum()


def test_a_deep_chain_runs_and_dropped_placeholders_leak_nothing():
    step = hogwild.batched(lambda x: x + 1)
    value = torch.zeros(())
    for _ in range(20_000):
        value = step(value)
    assert value == 20_000
    source, layer = torch.zeros(4), Dropping(4, 4)
    references, dropped = [weakref.ref(source), weakref.ref(layer)], layer(source)
    for _ in range(50_000):
        dropped = step(dropped)
    del source, layer, dropped
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_dropped_call_among_kept_ones_never_runs_and_lets_go_of_its_input():
    model = Batched()
    loss(model, [([1, 2], [(0, 1, False)])])  # the first call of each function is tried out at once
    words = [torch.tensor(word) for word in (1, 99, 2, 99)]  # there is no word 99
    references = list(map(weakref.ref, words))
    kept = model.leaf(words[0])["state"][1]  # its other output is dropped
    model.leaf(words[1])
    later = model.leaf(words[2])["state"]
    model.cell(model.leaf(words[3])["state"], later, flip=False)
    del words
    assert [each() is None for each in references[:3]] == [False, True, False]
    torch.testing.assert_close(torch.stack([kept, later[1]]), model.words.weight[1:3].sin())
    assert [each() for each in references] == [None] * 4


def test_a_failed_call_fails_only_those_that_depend_on_it(monkeypatch):
    monkeypatch.setattr(queue, "_LARGEST_GROUP", 2)
    (plain, model), words = twins(), torch.tensor([1, 99, 2, 3, 4])
    loss(model, [([1, 2], [(0, 1, False)])])
    leaves = [model.leaf(word)["state"] for word in words]
    cells = [model.cell(left, right, flip=False)[0] for left, right in itertools.pairwise(leaves)]
    for failed in cells[:2]:
        with pytest.raises(IndexError):
            failed.sum()
    expected = plain(([2, 3, 4], [(0, 1, False), (1, 2, False)]))[-2:]
    torch.testing.assert_close(torch.stack(cells[2:]), torch.stack(expected))


class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.count = 0

    def branch(self, x):
        return x if x > 1 else -x

    def buffer(self, x):
        return x + self.total.add_(1)

    def attribute(self, x):
        self.count += 1
        return x * self.count

    def numpy(self, x):
        return x * np.random.rand()

    def number(self, x):
        return x, x.item()


@pytest.mark.parametrize("name", ["branch", "buffer", "attribute", "numpy", "number"])
def test_what_cannot_be_batched_runs_item_by_item_with_one_warning(name):
    def results(function):
        np.random.seed(0)
        model = Tracking()
        return [
            torch.tensor(float(each[0] if isinstance(each, tuple) else each))
            for _ in range(2)
            for each in [function(model, x) for x in torch.arange(4.0)]
        ]

    with pytest.warns(UserWarning, match=f"Tracking.{name} runs item by item") as caught:
        torch.testing.assert_close(results(hogwild.batched(getattr(Tracking, name))), results(getattr(Tracking, name)))
    assert len(caught) == 1


def test_an_error_names_the_line_of_its_call():
    model = Batched()
    good = model.leaf(torch.tensor(1))
    model.leaf(torch.tensor(2))
    bad, line = model.leaf(torch.tensor(99)), sys._getframe().f_lineno
    with pytest.raises(IndexError, match=f"test_batched.py, line {line}"):
        bad["state"][0].sum()
    torch.testing.assert_close(good["state"][0], model.words.weight[1])


def test_an_autograd_function_never_loses_the_gradient_in_silence():
    class Twice(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: 2 * x), staticmethod(lambda _, gradient: 2 * gradient)

    result = Dropping(4, 4)(torch.ones(4))
    with pytest.raises(RuntimeError, match=r"clone\(\)"):
        Twice.apply(result)
    assert Twice.apply(result.clone()).requires_grad


@pytest.mark.parametrize("holder", ["namespace", "dict"])
def test_a_setting_in_any_object_is_that_of_the_call(holder):
    namespace = argparse.Namespace(scale=1)
    table = {"scale": 1}
    scaled = hogwild.batched(lambda x: x * namespace.scale * table["scale"])
    results = []
    for scale in (1, 2, 3):
        (vars(namespace) if holder == "namespace" else table)["scale"] = scale
        results.append(scaled(torch.ones(())))
    assert torch.stack(results).tolist() == [1, 2, 3]


def test_an_item_that_is_left_out_for_its_nan_spoils_no_gradient():
    layer = nn.Linear(2, 1)
    score = hogwild.batched(lambda x: layer(x).sum())
    losses = [score(x) for x in torch.tensor([[1.0, 2], [torch.nan, 0], [3, 4]])]
    sum(loss for loss in losses if loss.isfinite()).backward()
    assert layer.weight.grad.tolist() == [[4, 6]]


def test_a_second_backward_names_the_shared_graph():
    layer = nn.Linear(2, 1)
    score = hogwild.batched(lambda x: layer(x).tanh().sum())
    first, second, third = map(score, torch.ones(3, 2))
    first.backward(retain_graph=True)
    second.backward()
    with pytest.raises(RuntimeError, match="@batched function share one graph"):
        third.backward()


def test_what_vmap_would_not_check_runs_item_by_item():
    encode = hogwild.batched(lambda label: nn.functional.one_hot(label, 3))
    with pytest.warns(UserWarning, match="item by item"), pytest.raises(RuntimeError, match="smaller than num_classes"):
        torch.stack([encode(label) for label in torch.tensor([0, 1, 5])])
