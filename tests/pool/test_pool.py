"""`Pool` against the serial loop."""

import collections
import copy
import os
import random
import signal
import threading
import time
import types
import weakref

import numpy
import pytest
import torch
from torch import nn
from toys import Notes, Recursive, assert_same, mlp, ragged, size, wait_until

import hogwild


def gradients_of(model):
    return {name: each.grad.to_dense() for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_all_three_equal_the_serial_loop(workers, dtype):
    model, draw = Recursive().to(dtype), random.Random(workers)
    twin = copy.deepcopy(model)
    with hogwild.Pool(model, workers=workers) as pool:
        for count in (7, 1, 2, 20):
            samples = ragged(draw, count)
            mean = torch.stack([size(twin, sample) for sample in samples]).mean()
            mean.backward()
            torch.testing.assert_close(pool.backward(size, samples), mean.detach())
            for outputs in (pool.map(model, samples), list(map(twin, samples))):
                torch.stack(outputs).cumsum(0).sin().sum().backward()
            apart = pool.gradients(size, dict(enumerate(samples)))
            torch.testing.assert_close(gradients_of(model), gradients_of(twin))
            assert model.words.weight.grad.is_sparse and model.unused.weight.grad is None
            for key, sample in enumerate(samples):
                alone = copy.deepcopy(twin)
                size(alone, sample).backward()
                torch.testing.assert_close({name: g.to_dense() for name, g in apart[key].items()}, gradients_of(alone))
            for each in (model, twin):
                torch.optim.SGD(each.parameters(), 0.01).step()
                each.zero_grad()
    assert_same(model, twin)


def test_gradcheck_with_ragged_tuples_and_a_captured_tensor():
    def through(first, second, scale):
        computed = scale * 2
        pairs = pool.map(
            lambda pair: (pair[0].sin() * computed, {"n": pair[0].sum() * pair[1]}), [(first, 2), (second, 3)]
        )
        again = pool.map(torch.cos, [pair[0] for pair in pairs])
        return torch.cat([*again, pairs[1][1]["n"].view(1)])

    inputs = [torch.randn(count, dtype=torch.float64, requires_grad=True) for count in (2, 3, 1)]
    with hogwild.Pool(workers=2) as pool:
        assert torch.autograd.gradcheck(through, inputs)


SCALE = torch.ones((), requires_grad=True)


def scaled(value):
    return value * SCALE


def test_map_over_a_tensor_with_a_global_a_layer_and_odd_results():
    Pair = collections.namedtuple("Pair", "value label")
    inputs, layer = torch.randn(5, 3, requires_grad=True), nn.Linear(3, 2)
    with hogwild.Pool(workers=2) as pool:
        results = pool.map(lambda row: Pair(layer(scaled(row)), (row.argmax(), "text", row[:0])), inputs)
        leaves = [inputs, SCALE, layer.weight]
        got = torch.autograd.grad(sum(each.value.sum() for each in results[1:]), leaves)
        with torch.no_grad():
            assert not pool.map(layer, inputs)[0].requires_grad
        assert pool.map(len, ["ab", "c"]) == [2, 1] and pool.map(len, []) == []
        assert pool.map(torch.neg, [torch.ones(2_000_000)])[0].sum() == -2_000_000
    torch.testing.assert_close(got, torch.autograd.grad(layer(scaled(inputs))[1:].sum(), leaves))
    assert type(results[0]) is Pair and not results[0].label[0].requires_grad and results[0].label[1] == "text"


def test_backward_uses_the_forward_mask_and_a_seed_repeats_it():
    def run():
        torch.manual_seed(3)
        inputs = torch.ones(9, 50, requires_grad=True)
        outputs = torch.stack(
            pool.map(lambda row: time.sleep(random.SystemRandom().random() / 200) or nn.Dropout()(row), inputs)
        )
        outputs.sum().backward()
        assert torch.equal(inputs.grad, outputs) and len(outputs.unique(dim=0)) == 9
        return outputs

    with hogwild.Pool(workers=3) as pool:
        assert torch.equal(run(), run())


def test_uneven_samples_are_balanced():
    with hogwild.Pool(workers=2) as pool:
        takers = pool.map(lambda seconds: time.sleep(seconds) or os.getpid(), [0.5] + [0] * 7)
    assert takers.count(takers[0]) == 3  # its first chunk, and no other


def test_dropped_graphs_are_freed_in_the_workers(tmp_path):
    notes = Notes(tmp_path)

    def watched(value, seconds):
        time.sleep(seconds)
        result = value.exp()
        weakref.finalize(result, notes.add, "freed")
        return result

    inputs = torch.randn(2, 3, requires_grad=True)
    with hogwild.Pool(workers=2) as pool:
        outputs = pool.map(lambda value: watched(value, 0.02), inputs)
        pool.map(abs, [1, 2])
        assert notes.read() == []
        del outputs
        assert wait_until(lambda: len(notes.read()) == 2, 5)
        loss = sum(pool.map(lambda value: watched(value, 0), inputs)).sum()
        loss.backward()
        pool.map(abs, [1])
        assert wait_until(lambda: len(notes.read()) == 4, 5)


def test_what_backward_refuses():
    model, inputs = mlp(), torch.randn(3, 6, requires_grad=True)
    with hogwild.Pool(model, workers=2) as pool:
        with pytest.raises(RuntimeError, match="no double backward"):
            torch.autograd.grad(sum(pool.map(model, inputs)).sum(), inputs, create_graph=True)
        loss = sum(pool.map(model, inputs)).sum()
        model[0].weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        late = sum(pool.map(model, inputs)).sum()
    with pytest.raises(RuntimeError, match="inside the `with` block"):
        late.backward()
    with pytest.raises(RuntimeError, match="inside its block"):
        pool.map(abs, [1])


def test_workers_follow_the_callers_changes_to_the_model():
    model, inputs = mlp(nn.Dropout()), torch.randn(4, 6)
    model[0].bias.register_hook(lambda gradient: gradient.sign())
    changes = [
        model.eval,
        lambda: setattr(model[0].weight, "data", model[0].weight.data * 2),
        lambda: model.append(nn.Linear(3, 2)),
        lambda: model[0].weight.requires_grad_(False),
    ]
    with hogwild.Pool(model, workers=2) as pool:
        for change in changes:
            change()
            model.zero_grad()
            model(inputs).square().sum(1).mean().backward()
            expected = gradients_of(model)
            model.zero_grad()
            pool.backward(size, inputs)
            torch.testing.assert_close(gradients_of(model), expected)


def test_an_exception_names_the_sample_and_leaves_the_pool_usable():
    model = Recursive()
    with hogwild.Pool(model, workers=2) as pool:
        with pytest.raises(hogwild.WorkerError, match=r"(?s)on sample 3 with IndexError.*in forward"):
            pool.backward(size, [[1], [2], [3], [99], [4], [5], [6], [7]])
        with pytest.raises(hogwild.WorkerError, match="on batch 'bad'"):
            pool.gradients(size, {"good": [1], "bad": [99]})
        with pytest.raises(hogwild.WorkerError, match="on input 1"):
            pool.map(model, [[1], [99]])
        with pytest.raises(TypeError, match="`inputs` cannot be sent"):
            pool.map(model, [threading.Lock()])
        with pytest.raises(ValueError, match="empty"):
            pool.backward(size, [])
        assert gradients_of(model) == {}
        torch.testing.assert_close(pool.backward(size, [[1, 2]]), size(model, [1, 2]))


def test_a_dead_worker_raises_and_the_next_call_starts_afresh():
    with hogwild.Pool(workers=2) as pool:
        with pytest.raises(hogwild.WorkerError, match="SIGKILL") as caught:
            pool.map(lambda die: os.kill(os.getpid(), signal.SIGKILL) if die else time.sleep(99), [False, True])
        assert caught.value.rank == 1 and pool.map(abs, [-1, -2, -3]) == [1, 2, 3]


def test_workers_follow_changes_deep_inside_the_model():
    model = nn.Linear(1, 1)
    model.config = types.SimpleNamespace(scales=[1], table={"mask": numpy.ones(2)})

    def read(_):
        return [*model.config.scales, model.config.table["mask"].sum(), getattr(model.config, "new", 0)]

    with hogwild.Pool(model, workers=1) as pool:
        for change in (
            lambda: None,
            lambda: model.config.scales.append(2),
            lambda: model.config.table["mask"].fill(3),
            lambda: setattr(model.config, "new", 5),
        ):
            change()
            assert pool.map(read, [0]) == [read(0)]
