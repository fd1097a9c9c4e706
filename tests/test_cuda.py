"""Most of these need a GPU."""

import gc
import os
import signal

import pytest
import torch
from torch import nn
from toys import Program, assert_same, blobs, classify, first_time, in_order, mlp, script, serial, sgd, train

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
@pytest.mark.parametrize("inplace", [False, True])
def test_stacked_members_draw_the_masks_that_they_would_alone(inplace, capsys):
    def model():
        return nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.3, inplace), nn.Tanh(), nn.Linear(16, 3))

    options = {"mode": "independent", "members": 4, "optimizer": sgd, "batch_size": 8, "epochs": 3, "workers": 1}
    stacked = train(model, device="cuda", progress=True, **options)
    assert "4 members stacked" in capsys.readouterr().out
    assert_same(stacked.model, train(model, device="cuda", tune=False, **options).model, 1e-3)


@needs_gpu
def test_a_tensor_hook_reaches_the_worker():
    model = mlp().cuda()
    before = model[0].weight.clone()
    model[0].weight.register_hook(torch.zeros_like)
    train(model, workers=1, device="cuda", optimizer=sgd)
    assert torch.equal(model[0].weight, before)


def allocated():
    gc.collect()
    torch.cuda.ipc_collect()
    return torch.cuda.memory_allocated()


@needs_gpu
def test_a_killed_worker_is_replaced_and_no_memory_stays_on_the_gpu(tmp_path):
    def loss(model, batch):
        if hogwild.current_worker().step > 20 and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return classify(model, batch)

    before = allocated()
    options = {"optimizer": lambda params: hogwild.optim.Adam(params, 0.01), "evaluate": hogwild.accuracy(blobs())}
    result = train(mlp, blobs(2000), loss, device="cuda", workers=3, epochs=20, restarts=1, **options)
    assert (tmp_path / "killed").exists() and result.history[-1].metrics["accuracy"] > 0.9
    assert allocated() == before


@needs_gpu
def test_a_stack_leaves_the_data_on_the_cpu():
    data = blobs(8_000_000)
    train(mlp, device="cuda", workers=0, mode="independent", members=4)  # cuBLAS takes its workspace
    before = allocated()
    torch.cuda.reset_peak_memory_stats()
    train(mlp, data, device="cuda", workers=0, mode="independent", members=4, steps=5)
    assert torch.cuda.max_memory_allocated() - before < data[0].nbytes / 10


@needs_gpu
def test_a_resumed_run_draws_the_masks_of_an_unbroken_one(tmp_path):
    options = {"device": "cuda", "workers": 1, "optimizer": sgd, "batch_size": 16}
    whole = train(lambda: mlp(nn.Dropout()), epochs=2, **options)
    train(lambda: mlp(nn.Dropout()), epochs=1, run_dir=tmp_path, **options)
    resumed = train(lambda: mlp(nn.Dropout()), epochs=2, run_dir=tmp_path, resume=True, **options)
    assert_same(resumed.model, whole.model, 0)


@needs_gpu
def test_the_callers_device_and_draws_are_left_alone():
    torch.cuda.set_device(0)
    before = torch.cuda.get_rng_state()
    last = torch.cuda.device_count() - 1

    def evaluate(model):
        return {"device": torch.cuda.current_device()}

    for workers in (0, 1):
        result = train(mlp(nn.Dropout()), workers=workers, device=f"cuda:{last}", evaluate=evaluate)
        assert result.history[-1].metrics["device"] == last
        assert torch.cuda.current_device() == 0 and torch.equal(torch.cuda.get_rng_state(), before)


@needs_gpu
def test_the_seed_flag_covers_draws_before_cuda_has_started(tmp_path):
    job = """
        import torch
        def job():
            raise SystemExit(f"drew {torch.rand(3, device='cuda').tolist()}")
    """
    command = ["-m", "hogwild", "train", script(tmp_path, job), "--workers", 0, "--seed", 3]
    expected = torch.rand(3, device="cuda", generator=torch.Generator("cuda").manual_seed(3))
    assert str(expected.tolist()) in Program(*command, cwd=tmp_path).finish(1)


@needs_gpu
def test_a_factory_that_starts_cuda_follows_the_runs_seed_and_leaves_the_callers(tmp_path):
    text = """
        import torch, toys
        from hogwild.runtime.randomness import derive_seed

        def draw(seed=None):
            generator = None if seed is None else torch.Generator("cuda").manual_seed(seed)
            return torch.rand(3, device="cuda", generator=generator).tolist()

        drawn = []
        torch.manual_seed(7)
        toys.train(lambda: drawn.append(draw()) or toys.mlp(), workers=0)
        assert drawn == [draw(derive_seed(0, "weights", 0))] and draw() == draw(7)
    """
    Program(script(tmp_path, text)).finish()


@pytest.mark.parametrize("mode", ["shared", "independent"])
@pytest.mark.parametrize("default", [pytest.param("cuda", marks=needs_gpu), "meta"])
def test_another_default_device_changes_nothing(default, mode, tmp_path):
    data = blobs()
    models = [mlp(), mlp()] if mode == "independent" else mlp()
    first = models[0] if mode == "independent" else models
    expected = serial(first, in_order(data, 16, 8), hogwild.optim.Adam)
    options = {"optimizer": hogwild.optim.Adam, "batch_size": 16, "shuffle": False, "epochs": 8, "run_dir": tmp_path}
    device = "cuda" if default == "cuda" else "cpu"
    with torch.device(default):
        train(models, data, mode=mode, workers=1, device=device, evaluate=hogwild.accuracy(data), **options)
    assert_same(first, expected, 1e-3)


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
