"""Generated code is as exact as torch's, and touches no memory that it has not checked."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from toys import Program, assert_same, blobs, classify, in_order, mlp, script, serial, train

import hogwild
from hogwild.data import permutation
from hogwild.jit.codegen.llvm import engine


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.LayerNorm(24), (32, 24)), (nn.BatchNorm1d(4), (2000, 4)), (nn.Identity(), (3000, 3))]
)
def test_flat_and_long_rows_of_a_large_value_keep_their_digits(layer, shape, ran):
    def loss(model, batch):
        outputs = model[0](batch[0])
        model.mean += batch[0].mean(0)[0]
        scale = 1e-6 if isinstance(layer, nn.Identity) else 1
        return (model[1](scale * outputs[:, :1]) - batch[0][:, :1].tanh()).square().mean()

    model = nn.Sequential(layer, nn.Linear(1, 1))
    model.register_buffer("mean", torch.zeros(()))
    batches = [(torch.randn(shape) + 1 if step < 5 else torch.full(shape, 101_325.7),) for step in range(10)]
    expected = serial(copy.deepcopy(model).double(), [(batch[0].double(),) for batch in batches], torch.optim.SGD, loss)
    train(model, lambda worker: batches, loss, optimizer=torch.optim.SGD, workers=0, compile="replay")
    assert ran["replayed step"] >= 5
    assert_same(model.double(), expected, 2e-6)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop, hogwild.optim.Adagrad])
@pytest.mark.parametrize("workers", [0, None])
def test_a_weight_of_minus_infinity_stays(optimizer, workers):
    model = nn.Linear(6, 4)
    model.bias.data[3] = -math.inf
    assert train(model, optimizer=optimizer, workers=workers, batch_size=8, steps=200).replayed_share > 0.3
    assert model.bias[3] == -math.inf and model.weight.isfinite().all()


@pytest.mark.parametrize("optimizer", [hogwild.optim.Adam, hogwild.optim.RowAdagrad, hogwild.optim.RMSprop])
def test_optimizer_state_of_another_size_is_refused(optimizer):
    table = nn.Embedding(10, 4, sparse=True)
    built = optimizer(table.parameters())
    table(torch.arange(10)).sum().backward()
    built.step()
    grown = nn.Embedding(5000, 4, sparse=True)
    other = optimizer(grown.parameters())
    other.load_state_dict(built.state_dict())
    grown(torch.arange(5000)).sum().backward()
    with pytest.raises(ValueError, match=r"has shape \(10,.*If a table has grown"):
        other.step()


def test_data_that_moves_into_shared_memory_is_read_where_it_went(ran):
    def move(evaluation):
        data[0].share_memory_()
        litter.append(torch.full_like(data[0], math.nan))

    data, litter, model = blobs(960), [], mlp()
    expected = serial(model, in_order(data, 16, 3), torch.optim.Adam)
    train(model, data, classify, workers=0, batch_size=16, shuffle=False, epochs=3, eval_every="epoch", callback=move)
    assert ran["replayed step"] > 120
    assert_same(model, expected, 1e-4)


def test_everything_trains_without_executable_memory(tmp_path):
    text = """
        import ctypes, sys, torch, hogwild, toys
        if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, from Linux 6.3 on
            sys.exit(print("unknown"))
        data = torch.randn(140_000, 256), torch.zeros(140_000, dtype=torch.int64)
        options = {"mode": "independent", "members": 1, "steps": 60, "optimizer": hogwild.optim.Adam}
        model = toys.train(torch.nn.Linear(256, 2), data, workers=0, progress=True, **options).model
        print("learned", bool(model[0].bias[0] > model[0].bias[1] - 0.06))
    """
    output = Program(script(tmp_path, text)).finish()
    if "unknown" in output:
        pytest.skip("this kernel cannot forbid executable memory")
    assert "learned True" in output and "60 steps" in output


def test_a_processor_without_named_features_gets_code_too(monkeypatch):
    def unnamed():
        raise RuntimeError("failed to get host cpu features.")

    monkeypatch.setattr(engine.binding, "get_host_cpu_features", unnamed)
    assert engine.compiler.__wrapped__().target.vector_bytes == 16


@pytest.mark.parametrize("size", [1, 5, 1000, 131_073])
def test_the_order_is_the_same_without_generated_code(size, monkeypatch):
    expected = permutation.permuted(np.arange(size), size, 7)
    monkeypatch.setattr(permutation, "can_run_code", lambda: False)
    assert (permutation.permuted(np.arange(size), size, 7) == expected).all()
