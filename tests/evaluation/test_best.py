"""`Result.best`, `best.pt` and the model agree, however a run ends."""

import os
import shutil
import signal
import time

import pytest
import torch
from torch import nn
from toys import blobs, classify, mlp, sgd, train

import hogwild
from hogwild.evaluation.scheduler import EvalScheduler

OPTIONS = {"batch_size": 8, "optimizer": sgd, "minimize": "error"}


def evaluate(model):
    return {"error": classify(model, blobs(seed=1))}


def error_of(path, model):
    model.load_state_dict(torch.load(path))
    return pytest.approx(evaluate(model)["error"].item(), abs=1e-5)


def test_a_sweep_with_patience_tells_the_scores_of_the_members_that_it_returns(tmp_path):
    def optimizer(params):
        return torch.optim.Adam(params, [0.3, 0.01, 0.1][hogwild.current_worker().member])

    options = {**OPTIONS, "optimizer": optimizer, "mode": "independent", "members": 3, "patience": 2, "epochs": 30}
    result = train(mlp, evaluate=evaluate, run_dir=tmp_path, **options)
    for member, model in enumerate(result.model):
        assert result.best.metrics[f"member{member}/error"] == pytest.approx(evaluate(model)["error"].item(), abs=1e-5)
    for name in ("best.pt", "model.pt"):
        assert result.best.metrics["error"] == error_of(tmp_path / name, result.model)
    assert train(mlp(), evaluate=evaluate).best is None


def test_a_run_that_diverges_leaves_its_best_weights(tmp_path):
    model, errors = nn.Linear(6, 3), []
    options = {"schedule": lambda progress: 1 if progress < 0.05 else 1e38, "patience": 20, "epochs": 50, "workers": 1}
    with pytest.raises(hogwild.WorkerError, match="FloatingPointError"):
        train(model, evaluate=evaluate, callback=errors.append, run_dir=tmp_path, **OPTIONS, **options)
    best = min(evaluation.metrics["error"] for evaluation in errors)
    assert evaluate(model)["error"].item() == pytest.approx(best) and best == error_of(tmp_path / "model.pt", model)


@pytest.mark.parametrize("every", [None, "1000 epochs"])
def test_after_ctrl_c_the_last_weights_get_their_chance(every, tmp_path):
    caller = os.getpid()

    def loss(model, batch):
        if hogwild.current_worker().step == 60:
            os.kill(caller, signal.SIGINT)
        time.sleep(0.005)
        return classify(model, batch)

    with pytest.raises(KeyboardInterrupt):
        train(mlp(), loss=loss, workers=1, epochs=999, evaluate=evaluate, eval_every=every, run_dir=tmp_path, **OPTIONS)
    assert error_of(tmp_path / "best.pt", mlp()).expected <= error_of(tmp_path / "model.pt", mlp()).expected


def test_an_evaluation_after_the_last_checkpoint_counts_once(tmp_path):
    options = {**OPTIONS, "evaluate": evaluate, "eval_every": "epoch", "workers": 1, "resume": True}
    train(mlp, epochs=1, run_dir=tmp_path / "run", **options)
    shutil.copy(tmp_path / "run/checkpoint.pt", tmp_path)
    whole = train(mlp, epochs=3, run_dir=tmp_path / "run", **options)
    shutil.copy(tmp_path / "checkpoint.pt", tmp_path / "run")  # as a kill would have left it
    again = train(mlp, epochs=3, run_dir=tmp_path / "run", **options)
    assert [own.metrics for own in again.history] == [own.metrics for own in whole.history]
    assert again.best in again.history


@pytest.mark.parametrize("remove", [lambda path: path.rename(path.with_name("moved")), shutil.rmtree])
def test_a_run_whose_folder_is_taken_away_saves_elsewhere(remove, tmp_path):
    def callback(evaluation):
        if evaluation.step == 2:
            remove(tmp_path / "run")
            (tmp_path / "run").mkdir()

    train(mlp(), epochs=3, eval_every="epoch", callback=callback, run_dir=tmp_path / "run")
    assert not os.listdir(tmp_path / "run") and len(list(tmp_path.glob("*/model.pt"))) == 1


@pytest.mark.parametrize("cost", [0.01, 0.5, 3])
def test_a_run_of_a_minute_gets_a_curve_however_slow_its_evaluations(cost):
    scheduler, seconds, count = EvalScheduler(None, None, None, cpus=2), 1.0, 0
    scheduler.last_cost = cost
    while seconds < 60:
        seconds += scheduler._paced(seconds)
        count += 1
    assert count >= 9 and count * cost <= 0.26 * 120


@pytest.mark.parametrize("every", ["1 steps", "epoch"])
def test_evaluations_neither_starve_a_worker_nor_wait_for_one_without_data(every):
    def shard(worker):
        return [torch.tensor([worker.rank])] * 10 * (worker.rank < 2)

    table = nn.Embedding(2, 2, sparse=True, _weight=torch.zeros(2, 2))
    options = {"optimizer": lambda params: torch.optim.SGD(params, 1), "workers": 3, "steps": 40, "eval_every": every}
    train(table, shard, lambda model, batch: -model(batch).sum(), **options)
    assert table.weight[:, 0].tolist() == pytest.approx([20, 20], abs=2)
