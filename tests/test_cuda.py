"""These need a GPU."""

import pytest
import torch
from torch import nn
from toys import assert_same, blobs, in_order, mlp, serial, sgd, train

import hogwild

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("optimizer", [sgd, hogwild.optim.Adam])
def test_one_worker_equals_the_serial_loop(optimizer):
    model = mlp()
    expected = serial(model, in_order(blobs(), 16, 2), optimizer)
    train(model, workers=1, device="cuda", optimizer=optimizer, batch_size=16, shuffle=False, epochs=2)
    assert_same(model, expected, 1e-3)


def test_two_workers_share_one_model(tmp_path):
    result = train(
        mlp, blobs(2000), device="cuda", optimizer=sgd, epochs=3, evaluate=hogwild.accuracy(blobs()), run_dir=tmp_path
    )
    assert result.history[-1].metrics["accuracy"] > 0.9
    assert torch.load(tmp_path / "model.pt")["0.weight"].is_cpu


def test_an_ensemble_is_stacked_and_equals_the_cpus(capsys):
    options = {"mode": "independent", "members": 16, "optimizer": sgd, "batch_size": 8, "epochs": 3, "workers": None}
    on_gpu = train(lambda: mlp(nn.BatchNorm1d(16)), device="cuda", progress=True, **options)
    assert "16 members stacked" in capsys.readouterr().out
    assert_same(on_gpu.model, train(lambda: mlp(nn.BatchNorm1d(16)), **options).model, 1e-2)
