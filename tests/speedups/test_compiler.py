"""The compiled step with the real compiler, and when there is none."""

import os
import signal

import pytest
import torch
from torch import nn
from toys import Program, assert_same, blobs, in_order, mlp, script, serial, sgd, train, wait_until

import hogwild
from hogwild.speedups.inductor.library import Library
from hogwild.verify.refusal import Refusal

OPTIONS = {"compile": True, "batch_size": 8, "shuffle": False, "optimizer": sgd, "workers": 1, "epochs": 2}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "my cache"))
    return tmp_path / "my cache/hogwild"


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


@pytest.mark.parametrize("fault", ["compiler", "cache", "open cache"])
def test_without_a_compiler_or_a_cache_it_trains_on(fault, cache, soon, monkeypatch, capsys):
    if fault == "compiler":
        monkeypatch.setenv("CXX", "absent++")
    elif fault == "open cache":
        cache.mkdir(parents=True)
        cache.chmod(0o777)
    else:
        cache.parent.mkdir()
        cache.touch()
    model = mlp()
    expected = serial(model, in_order(blobs(), 8, 2))
    train(model, progress=True, **{**OPTIONS, "workers": 0, "compile": None})
    assert_same(model, expected)
    reasons = {"compiler": "the C++ compiler absent++ was not found", "cache": "its cache cannot be used"}
    reason = reasons.get(fault, "other users can write to")
    assert f"No compiled step: {reason}" in capsys.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_compiler_outlives_the_caller(number, cache, tmp_path):
    program = Program(script(tmp_path, "import toys; toys.train(toys.mlp(), compile=True, batch_size=8)"))
    assert wait_until(lambda: any(cache.glob("*.building/graph.json")), 90)
    os.kill(program.process.pid, number)
    program.finish(-number, seconds=15)
    assert not any(cache.glob("*.so"))


def test_two_compilers_run_at_most_and_a_killed_one_leaves_nothing(cache):
    libraries = [Library(f'{{"number": {number}}}') for number in range(4)]
    try:
        assert not any(library.poll() for library in libraries)
        assert len(list(cache.glob("*.building"))) == 2
        libraries[0]._helper.kill()
        with pytest.raises(Refusal, match="exit code -9"):
            wait_until(libraries[0].poll)
    finally:
        for library in libraries:
            library.close()
    assert not any(cache.glob("*.building"))
