"""Torch knows that the weights are shared, the user's own sharing holds, and no view dangles."""

import contextlib
import gc
import resource
from multiprocessing.reduction import ForkingPickler

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from toys import Notes, assert_same, blobs, classify, in_order, mlp, serial, sgd, train

import hogwild

SCORED = {"evaluate": lambda model: {"one": 1}, "eval_every": 0.01}


def padded(kind):
    """A model whose memory is shared by share_memory_(), as a large nameless file, or packed."""
    model = mlp()
    extra = {"small": [], "large": [torch.ones(3_000_000)], "many": [torch.ones(2) for _ in range(200)]}[kind]
    for place, tensor in enumerate(extra):
        model.register_buffer(f"extra{place}", tensor)
    return model


@pytest.mark.parametrize("kind", ["small", "large", "many"])
def test_torch_leaves_the_weights_where_the_workers_are(kind):
    model, shared, sent = padded(kind), [], []
    expected = serial(model, in_order(blobs(), 16, 80))

    def loss(model, batch):
        assert all(each.is_shared() for each in model.share_memory().state_dict().values())
        return classify(model, batch)

    def callback(evaluation):
        shared.extend(each.is_shared() for each in model.share_memory().state_dict().values())
        if not sent:
            sent.append(ForkingPickler.loads(ForkingPickler.dumps(model.state_dict())))  # what a queue does

    train(
        model, loss=loss, optimizer=sgd, workers=1, batch_size=16, shuffle=False, epochs=80, callback=callback, **SCORED
    )
    assert_same(model, expected, 1e-4)
    assert all(shared) and not model[0].weight.is_shared()
    torch.testing.assert_close(dict(sent[0]), dict(model.state_dict()))


@pytest.mark.parametrize("kind", ["small", "large", "many"])
def test_numpy_views_stay_valid(kind):
    model, during = padded(kind), []
    before = model[0].weight.detach().numpy()
    for _ in range(2):
        train(model, callback=lambda _: during.append([each.numpy() for each in model.state_dict().values()]), **SCORED)
        gc.collect()
        for views in (during[0], during[-1]):
            assert all(map(np.array_equal, views, model.state_dict().values()))
    model[0].weight.data.zero_()
    assert not before.any()


def test_a_full_dev_shm_is_not_needed(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 100}))
    monkeypatch.setattr(torch.UntypedStorage, "share_memory_", None)
    model = mlp()
    expected = serial(model, in_order(blobs(), 64))
    assert_same(train(model, workers=1, optimizer=sgd, shuffle=False).model, expected)


def test_hundreds_of_tensors_that_the_user_shared_stay_that_memory():
    model = nn.ParameterList(torch.zeros(2) for _ in range(300)).share_memory()
    addresses, limits = [each.data_ptr() for each in model], resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 130, limits[1]))
    try:
        during = []
        loss = lambda model, batch: torch.stack(list(model)).sum()  # noqa: E731
        train(model, loss=loss, callback=lambda _: during.append([each.data_ptr() for each in model]), **SCORED)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert during[-1] == addresses and all(each.is_shared() and each.lt(0).all() for each in model)


@pytest.mark.parametrize("shared", [True, False])
def test_weights_mapped_from_a_file(shared, tmp_path):
    (tmp_path / "weights").write_bytes(bytes(12))
    model = nn.ParameterList([torch.from_file(str(tmp_path / "weights"), shared, 3)])
    train(model, loss=lambda model, batch: model[0].sum())
    assert model[0].lt(0).all() and (np.fromfile(tmp_path / "weights", np.float32) < 0).all() == shared


@pytest.mark.parametrize("size", [0, 1])
def test_a_buffer_that_gets_its_size_on_first_use_names_the_cure(size, tmp_path):
    model, notes = mlp(), Notes(tmp_path)
    model.register_buffer("peaks", torch.zeros(size))

    def loss(model, batch):
        notes.add(model.peaks.resize_(6000).fill_(1).sum().item())
        return classify(model, batch)

    with pytest.raises(hogwild.WorkerError, match="[Rr]un the model on one batch before training"):
        train(model, loss=loss)
    loss(model, blobs())
    assert train(model, loss=loss).steps == 2


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0, "steps": 100},
        {"workers": 2, "mode": "sync"},
        {"workers": 0, "mode": "independent", "members": 2, "steps": 100},
        {"workers": 1, "loss": lambda model, batch: 1 / 0},
        {"workers": 1, "evaluate": lambda model: 1 / 0},
    ],
)
def test_a_run_frees_its_shared_memory_without_the_garbage_collector(options):
    gc.collect()
    gc.disable()
    try:
        before = psutil.Process().num_fds()
        with contextlib.suppress(hogwild.WorkerError):
            train(mlp(), **options)
        assert psutil.Process().num_fds() <= before
    finally:
        gc.enable()
