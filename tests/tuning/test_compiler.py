"""The compiled step with the real compiler, and when there is none."""

import os
import signal

import pytest
import torch
from torch import nn
from toys import Program, assert_same, blobs, in_order, mlp, script, serial, sgd, train, wait_until

import hogwild

OPTIONS = {"compile": True, "batch_size": 8, "shuffle": False, "optimizer": sgd, "workers": 1, "epochs": 2}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/hogwild"


@pytest.mark.timeout(400)
def test_it_is_compiled_once_equals_the_plain_loop_and_repeats(cache, monkeypatch, capsys):
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 6, sparse=True), mlp(nn.BatchNorm1d(16)))

    def optimizer(params):
        return [hogwild.optim.Adagrad(params[:1], 0.1), sgd(params[1:])]

    data, options = (torch.arange(96) % 9, blobs()[1]), {**OPTIONS, "optimizer": optimizer}
    train(network(), data, progress=True, **{**options, "workers": 2})
    [library] = cache.glob("*.so")
    assert ", compiled step" in capsys.readouterr().out
    monkeypatch.setenv("CXX", "absent++")  # so the cache must serve the rest
    first, second = (train(network(), data, **options).model for _ in range(2))
    assert_same(first, serial(network(), in_order(data, 8, 2), optimizer), 1e-3)
    assert_same(first, second, 0)
    library.write_bytes(library.read_bytes()[:1000])
    with pytest.raises(hogwild.WorkerError, match=r"absent\+\+ was not found"):  # it would be compiled again
        train(network(), data, **options)


@pytest.mark.parametrize("fault", ["compiler", "cache"])
def test_without_a_compiler_or_a_cache_it_trains_eagerly(fault, cache, monkeypatch, capsys):
    monkeypatch.setattr("hogwild.tuning.compiled.timing.FIRST_LOOK", 2)
    monkeypatch.setattr("hogwild.tuning.compiled.timing.AtFixedStep._switch", lambda self, cost: 10)
    if fault == "compiler":
        monkeypatch.setenv("CXX", "absent++")
    else:
        cache.parent.mkdir()
        cache.touch()
    model = mlp()
    expected = serial(model, in_order(blobs(), 8, 2))
    train(model, progress=True, **{**OPTIONS, "workers": 0, "compile": None})
    assert_same(model, expected)
    reason = "the C++ compiler absent++ was not found" if fault == "compiler" else "its cache cannot be used"
    assert f"No compiled step: {reason}" in capsys.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_compiler_outlives_the_caller(number, cache, tmp_path):
    program = Program(script(tmp_path, "import toys; toys.train(toys.mlp(), compile=True, batch_size=8)"))
    assert wait_until(lambda: any(cache.glob("*.building/graph.json")), 90)
    os.kill(program.process.pid, number)
    program.finish(-number, seconds=15)
    assert not any(cache.glob("*.so"))
