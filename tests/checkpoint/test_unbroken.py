"""A resumed run equals an unbroken one, and its files hold only what that needs."""

import os

import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler
from torch import nn
from toys import assert_same, blobs, classify, metrics_lines, mlp, sgd, train

import hogwild

KEY = "invented-key-0123456789"


def accumulating(model, batch, optimizer):
    classify(model, batch).backward()
    if hogwild.current_worker().step % 5 == 4:
        optimizer.step()
        optimizer.zero_grad()


def logging(model, batch):
    hogwild.current_worker().log(size=len(batch[0]))
    return classify(model, batch)


def unfreezing(model, batch):
    model[0].requires_grad_(hogwild.current_worker().epoch in (1, 3))
    return classify(model, batch)


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def with_libraries():
    model = mlp()
    model.scaler, model.axes = StandardScaler(), None
    return model


def transforming(model, batch):
    scaled = model.scaler.partial_fit(batch[0].numpy()).transform(batch[0].numpy())
    model.axes = model.axes or PCA().fit(scaled)
    return classify(model, (torch.from_numpy(model.axes.transform(scaled)), batch[1]))


RUNS = {
    "accumulating": {"model": mlp, "loss": None, "step": accumulating, "optimizer": sgd},
    "sync": {"model": lambda: mlp(nn.Dropout(0.1)), "loss": logging, "mode": "sync", "workers": 1},
    "unfreezing": {"model": frozen, "loss": unfreezing, "optimizer": hogwild.optim.Adam},
    "freezing": {"model": mlp, "loss": unfreezing, "optimizer": hogwild.optim.Adam},
    "a library's objects": {"model": with_libraries, "loss": transforming},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_in_parts_equals_an_unbroken_one(name, tmp_path):
    options = {"workers": 0, "batch_size": 8, **RUNS[name]}
    for steps in (7, 18, 31, 48):
        resumed = train(steps=steps, run_dir=tmp_path, resume=True, **options).model
    assert_same(resumed, train(steps=48, **options).model, 1e-6)


def test_another_users_library_object_is_refused_by_name_only_if_a_step_reads_it(tmp_path, monkeypatch):
    def stashing(model, batch):
        model.axes = PCA().fit(batch[0].numpy())
        return classify(model, batch)

    options = {"workers": 0, "run_dir": tmp_path / "run", "resume": True}
    train(with_libraries, loss=transforming, **options)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(ValueError, match="`model.axes` held a PCA"):
        train(with_libraries, loss=transforming, epochs=2, **options)
    assert train(with_libraries, loss=stashing, epochs=2, **options).steps == 4


def test_a_rate_that_a_step_has_lowered_holds_until_the_optimizer_gets_another(tmp_path):
    def step(model, batch, optimizer):
        optimizer.param_groups[0]["lr"] /= 2
        return {"rate": optimizer.param_groups[0]["lr"]}

    def last_rate(rate, steps):
        options = {"step": step, "optimizer": lambda params: torch.optim.SGD(params, rate), "eval_every": "1 step"}
        result = train(mlp, loss=None, workers=0, steps=steps, run_dir=tmp_path, resume=True, **options)
        return result.history[-1].train["rate"]

    assert [last_rate(*call) for call in ((1.0, 1), (1.0, 2), (8.0, 3), (8.0, 4))] == [0.5, 0.25, 4, 2]


@pytest.mark.parametrize("options", [{}, {"mode": "independent", "members": 2}], ids=str)
def test_patience_that_is_added_later_goes_back_to_the_best_of_the_whole_run(options, tmp_path):
    def evaluate(model):
        return {"error": abs(hogwild.current_worker().step - 4)}

    options = {"evaluate": evaluate, "minimize": "error", "eval_every": "epoch", "workers": 0, **options}
    train(mlp, epochs=4, run_dir=tmp_path, **options)
    result = train(mlp, epochs=20, patience=4, run_dir=tmp_path, resume=True, **options)
    assert result.stopped == "patience"
    assert_same(result.model, train(mlp, epochs=2, **options).model, 0)


def test_metrics_that_were_cut_stay_readable(tmp_path):
    options = {"workers": 0, "eval_every": "epoch", "run_dir": tmp_path, "resume": True}
    train(mlp, epochs=2, **options)
    os.truncate(tmp_path / "metrics.jsonl", (tmp_path / "metrics.jsonl").stat().st_size - 7)
    train(mlp, epochs=4, **options)
    assert metrics_lines(tmp_path)[-1]["step"] == 8


class Configured(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.token = KEY
        self.settings = {"key": KEY, "nested": {"key": KEY, "rows": blobs(seed=1)[0]}, "phase": "early", "calls": 0}

    def forward(self, inputs):
        if self.training:
            self.inputs = inputs
            self.settings["calls"] += 1
            if self.settings["calls"] == 1:
                self.settings["phase"] = self.settings["nested"]["phase"] = "late"
        return super().forward(inputs)


def test_files_hold_no_setting_or_data_that_training_left_alone_and_weights_hold_none_at_all(tmp_path):
    options = {"evaluate": hogwild.accuracy(blobs()), "maximize": "accuracy", "patience": 9, "workers": 1}
    for epochs in (1, 2, 3):
        model = train(Configured, epochs=epochs, run_dir=tmp_path, resume=True, **options).model
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert not any(KEY.encode() in own or blobs(seed=1)[0][0].numpy().tobytes() in own for own in files.values())
    assert not any(row.numpy().tobytes() in files["model.pt"] + files["best.pt"] for row in blobs()[0])
    assert model.settings["phase"] == model.settings["nested"]["phase"] == "late" and model.settings["key"] == KEY


def test_text_in_a_sweeps_settings_is_compared_though_it_is_not_stored(tmp_path):
    def sweep(*keys):
        members = [{"api_key": key} for key in keys]
        return train(mlp, mode="independent", members=members, workers=0, run_dir=tmp_path, resume=True)

    sweep(KEY, "another one")
    assert sweep(KEY, "another one").steps == 2
    with pytest.raises(ValueError, match="other settings in `members`: member 0"):
        sweep("another one", KEY)


class Named(nn.Linear):
    def get_extra_state(self):
        return {"names": " ".join(map(str, range(100_000)))}

    def set_extra_state(self, state):
        self.has_loaded = True


def test_extra_state_is_saved_once(tmp_path):
    for epochs in (1, 2):
        model = train(Named(6, 3), optimizer=torch.optim.SGD, epochs=epochs, run_dir=tmp_path, resume=True).model
    assert (
        model.has_loaded and (tmp_path / "checkpoint.pt").stat().st_size < 1.2 * (tmp_path / "model.pt").stat().st_size
    )
