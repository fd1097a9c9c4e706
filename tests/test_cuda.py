"""Most of these need a GPU."""

import pytest
import torch
from torch import nn
from toys import assert_same, blobs, in_order, mlp, serial, sgd, train

import hogwild
from hogwild.runtime.serialization.reducers import reduce_by_handle

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@needs_gpu
@pytest.mark.parametrize("optimizer", [sgd, hogwild.optim.Adam])
def test_one_worker_equals_the_serial_loop(optimizer):
    model = mlp()
    expected = serial(model, in_order(blobs(), 16, 2), optimizer)
    train(model, workers=1, device="cuda", optimizer=optimizer, batch_size=16, shuffle=False, epochs=2)
    assert_same(model, expected, 1e-3)


@needs_gpu
def test_two_workers_share_one_model(tmp_path):
    result = train(
        mlp, blobs(2000), device="cuda", optimizer=sgd, epochs=3, evaluate=hogwild.accuracy(blobs()), run_dir=tmp_path
    )
    assert result.history[-1].metrics["accuracy"] > 0.9
    assert torch.load(tmp_path / "model.pt")["0.weight"].is_cpu


@needs_gpu
def test_an_ensemble_is_stacked_and_equals_the_cpus(capsys):
    options = {"mode": "independent", "members": 16, "optimizer": sgd, "batch_size": 8, "epochs": 3, "workers": None}
    on_gpu = train(lambda: mlp(nn.BatchNorm1d(16)), device="cuda", progress=True, **options)
    assert "16 members stacked" in capsys.readouterr().out
    assert_same(on_gpu.model, train(lambda: mlp(nn.BatchNorm1d(16)), **options).model, 1e-2)


@needs_gpu
def test_a_tensor_hook_reaches_the_worker():
    model = mlp().cuda()
    before = model[0].weight.clone()
    model[0].weight.register_hook(torch.zeros_like)
    train(model, workers=1, device="cuda", optimizer=sgd)
    assert torch.equal(model[0].weight, before)


def test_a_tensor_that_is_sent_by_torchs_handle_keeps_its_class_hooks_and_attributes():
    weight = nn.Parameter(torch.ones(3))
    weight.register_hook(torch.zeros_like)
    weight.note = "kept"
    build, arguments, state, _, _, restore = reduce_by_handle(weight)
    restore(arrived := build(*arguments), state)
    arrived.sum().backward()
    assert type(arrived) is nn.Parameter and arrived.note == "kept" and not arrived.grad.any()
    assert arrived.data_ptr() == weight.data_ptr()


def test_a_run_on_the_cpu_never_asks_for_the_accelerators_stream(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: pytest.fail("it would start CUDA"))
    assert train(mlp(), workers=0, optimizer=torch.optim.Adam).steps == 2
    train(mlp(), workers=0, optimizer=torch.optim.Adam, mode="independent", members=2)
