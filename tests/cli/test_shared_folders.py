"""A run's folder is passed around: it runs no code that nobody named, holds no typed text, and its names stay text."""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from toys import FIXTURES, metrics_lines, mlp, train

import hogwild
from hogwild.cli import main, plot

JOB = """
import os, pathlib, toys

def job(api_key: str = "", source: str = os.environ.get("SOURCE", ""), sort_key: str = "date", lr: float = 0.1) -> dict:
    pathlib.Path("it ran").touch()
    print("given", api_key, source, sort_key, lr)
    return {"model": toys.mlp, "data": toys.blobs(), "loss": toys.classify, "workers": 0, "evaluate": lambda _: {}}
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/toy.py").write_text(JOB)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("sys.path", list(sys.path))

    def run(line, code=0):
        assert main(line.split()) == code, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run


def test_each_run_gets_a_folder_unless_it_is_refused_or_told_not_to(command):
    command("train toy.py --no-run-dir")
    command("train toy.py --patience 2", 2)
    assert not os.path.exists("runs")
    outputs = [command("train toy.py") for _ in range(2)]
    for output, path in zip(outputs, sorted(Path("runs").iterdir()), strict=True):
        assert f"Saved in {path}." in output and (path / "model.pt").exists()


@pytest.mark.parametrize("verb", ["evaluate", "resume"])
def test_a_strangers_folder_runs_only_the_job_that_is_named(verb, command, tmp_path, monkeypatch):
    command("train toy.py --run-dir run --lr 0.5")
    os.remove("it ran")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert "--job JOB" in command(f"{verb} run", 2) and not os.path.exists("it ran")
    assert "started with --lr" in command(f"{verb} run --job toy.py", 2) and not os.path.exists("it ran")
    assert "date 0.1" in command("evaluate toy.py --weights run/model.pt")
    assert "date 0.5" in command(f"{verb} run --job toy.py --lr 0.5")


def test_another_job_gets_none_of_a_runs_flags(command):
    command("train toy.py --run-dir run --lr 0.5")
    shutil.copytree(".", "../other", ignore=shutil.ignore_patterns("run"))
    assert "date 0.5" in command("evaluate toy.py --weights run/model.pt")
    assert "date 0.1" in command("evaluate ../other/toy.py --weights run/model.pt")


def test_a_copied_project_trains_in_its_own_folder_and_leaves_the_originals_record(command, tmp_path):
    command("train toy.py --run-dir run --lr 0.5")
    os.remove("it ran")
    shutil.copytree(".", "../copy")
    os.chdir("../copy")
    assert f"started in {tmp_path / 'project'}" in command("resume run", 2)
    assert "date 0.2" in command("resume run --job toy.py --epochs 2 --lr 0.2")
    assert os.path.exists("it ran") and not os.path.exists("../project/it ran")
    assert "date 0.5" in command("resume ../project/run") and "date 0.2" in command("resume run")


def test_a_record_that_was_changed_or_is_damaged_is_not_run(command):
    command("train toy.py --run-dir run")
    record = json.loads(Path("run/run.json").read_text())
    for change, says in [({}, "--job JOB"), ({"names": None}, "damaged"), ({"seed": "1"}, "damaged")]:
        Path("run/run.json").write_text(json.dumps({"id": "../key", "command": record["command"] | change}))
        assert says in command("resume run", 2)


def test_a_renamed_project_keeps_its_flags(command, tmp_path):
    command("train toy.py --run-dir run --lr 0.5")
    (tmp_path / "project").rename(tmp_path / "renamed")
    assert "is gone" in command("resume run", 2)
    assert "date 0.5" in command("train toy.py --run-dir run --resume")


def test_typed_text_is_only_in_the_private_record(command, monkeypatch):
    monkeypatch.setenv("SOURCE", "from-the-environment")
    command("train toy.py --run-dir run --api-key typed-secret --sort-key size")
    stored = b"".join(path.read_bytes() for path in Path("run").iterdir())
    assert b"typed-secret" not in stored and b"from-the-environment" not in stored
    monkeypatch.setenv("SOURCE", "has-changed")
    os.chdir("..")
    assert "given typed-secret has-changed -v2" in command("resume project/run --sort-key=-v2")
    assert "given typed-secret has-changed -v2" in command("resume project/run")


def test_a_warm_start_that_died_before_its_first_checkpoint_starts_warm_again(command):
    command("train toy.py --run-dir monday --epochs 5")
    command("train toy.py --run-dir tuesday --warm-start monday")
    expected = torch.load("tuesday/model.pt")
    for name in ("model.pt", "checkpoint.pt"):
        os.remove(f"tuesday/{name}")
    command("resume tuesday")
    torch.testing.assert_close(torch.load("tuesday/model.pt"), expected)


@pytest.mark.parametrize("kind", ["dense", "ensemble", "sparse"])
def test_a_folder_of_release_0_2_0_is_scored_and_resumes_as_if_it_had_not_stopped(kind, command):
    shutil.copytree(FIXTURES / "release-0.2.0", "old")
    flags = f"--kind {kind} --lr 0.02"
    assert flags in command(f"resume old/{kind} --job old/job.py", 2)
    stored = [line["metrics"]["error"] for line in metrics_lines(f"old/{kind}") if "metrics" in line]
    assert f"error {stored[-1]:.4f}" in command(f"evaluate old/{kind} --job old/job.py {flags}")
    command(f"resume old/{kind} --job old/job.py --epochs 4 {flags}")
    command(f"train old/job.py --kind {kind} --lr 0.02 --epochs 4 --run-dir new")
    torch.testing.assert_close(torch.load(f"old/{kind}/model.pt"), torch.load("new/model.pt"))


def test_a_folder_of_release_0_3_0_is_picked_up_by_its_mark_and_keeps_no_text_afterwards(command):
    shutil.copytree(FIXTURES / "release-0.3.0", "old")
    record = json.loads(Path("old/run/run.json").read_text())
    mark = hashlib.sha256(json.dumps(record["command"], sort_keys=True).encode()).hexdigest()
    (marks := Path(os.environ["XDG_STATE_HOME"], "hogwild/runs")).mkdir(parents=True, exist_ok=True)
    (marks / mark).touch()
    stored = [line["metrics"] for line in metrics_lines("old/run") if "metrics" in line][-1]
    assert f"error {stored['member1/error']:.4f}, calls 8" in command("evaluate old/run --job old/job.py")
    command("resume old/run --job old/job.py --epochs 4")
    command("train old/job.py --shift 2 --epochs 4 --run-dir new")
    torch.testing.assert_close(torch.load("old/run/model.pt"), torch.load("new/model.pt"))
    assert "calls 16" in command("evaluate old/run") and "calls 16" in command("evaluate new --weights new/model.pt")
    assert not any(b"a longer one" in path.read_bytes() for path in Path("old/run").iterdir())


def test_names_stay_text_and_apart_from_ours(tmp_path, capsys):
    def loss(model, batch):
        hogwild.current_worker().log(loss=1.0)
        return model(batch[0]).sum() * 0 + 3

    metrics = {"cat\x1b[2J\nSaved": 0.5, "training loss": 7.0}
    result = train(mlp(), loss=loss, evaluate=lambda _: metrics, run_dir=tmp_path, progress=True)
    assert r"cat\x1b[2J\nSaved 0.5" in capsys.readouterr().out
    assert result.history[-1].train == {"loss": 3.0, "logged loss": 1.0}
    curves = plot.curves_of(metrics_lines(tmp_path))
    assert (curves["training loss"][-1][1], curves["evaluated training loss"][-1][1]) == (3, 7)


@pytest.mark.parametrize(
    "line", ["[" * 100_000, '{"step": 1e999, "samples": 1, "seconds": 1}', "x" * (2**24 + 1)], ids=len
)
def test_metrics_beyond_the_limits_are_refused_by_their_line(line, command):
    Path("metrics.jsonl").write_text(line + "\n")
    assert "line 1 of" in command("plot .", 2)
