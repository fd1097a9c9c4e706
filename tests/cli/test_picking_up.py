"""`run.json` lets `resume` and `evaluate` rebuild a run's job as it was."""

import json
import os

import pytest
import torch
from toys import metrics_lines

import hogwild
from hogwild.cli import main

JOB = """
import pathlib, torch, toys, hogwild

def job(data: pathlib.Path = pathlib.Path("scale.txt"), width: int = 4, lr: float = 0.1, norm: bool = False) -> dict:
    inputs, labels = toys.blobs()
    held = torch.randperm(96)[:48]
    test = inputs[held] * float(data.read_text()), labels[held]
    print("job", data.read_text(), width, lr, norm)
    return {
        "model": torch.nn.Sequential(torch.nn.Linear(6, width), torch.nn.Linear(width, 3)), "data": (inputs, labels),
        "loss": toys.classify, "optimizer": lambda params: torch.optim.SGD(params, lr), "workers": 0,
        "evaluate": lambda model: {"error": toys.classify(model, test)}, "minimize": "error",
    }
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    for name in ("project", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "project/toy.py").write_text(JOB)
    (tmp_path / "project/scale.txt").write_text("2")
    monkeypatch.chdir(tmp_path / "project")

    def run(line, code=0):
        assert main(line.split()) == code, capsys.readouterr()
        return "".join(capsys.readouterr())

    run("train toy.py --width 7 --norm --batch-size 8 --epochs 2 --run-dir run")
    return run


def last_error(run_dir):
    return f"error {metrics_lines(run_dir)[-1]['metrics']['error']:.4f}"


@pytest.mark.parametrize("line", ["../project/run", "../project/toy.py --weights ../project/run/model.pt"])
def test_evaluate_gives_the_runs_score_from_any_folder(line, command):
    os.chdir("../elsewhere")
    output = command(f"evaluate {line}")
    assert "job 2 7 0.1 True" in output and last_error("../project/run") in output
    assert os.getcwd().endswith("elsewhere")


@pytest.mark.parametrize("line", ["resume ../project/run", "train ../project/toy.py --run-dir ../project/run --resume"])
def test_a_flag_that_is_not_given_keeps_its_value(line, command, tmp_path):
    (tmp_path / "project/toy.py").write_text(JOB.replace("lr: float = 0.1", "lr: float = 0.3"))
    (tmp_path / "elsewhere/other.txt").write_text("5")
    os.chdir("../elsewhere")
    output = command(f"{line} --epochs 3 --data other.txt --no-norm")
    assert "job 5 7 0.1 False" in output and "36 steps" in output
    os.chdir(tmp_path)
    assert "job 5 7 0.2 False" in (output := command("resume project/run --lr 0.2")) and "36 steps" in output


def test_the_record_and_folders_without_a_whole_one(command):
    with open("run/run.json") as file:
        record = json.load(file)
    assert record["versions"]["torch"] == torch.__version__ and record["versions"]["hogwild"] == hogwild.__version__
    assert (record["options"]["batch_size"], record["command"]["names"]) == (8, ["--width", "--norm"])
    os.truncate("run/run.json", 20)
    assert "run.json is damaged" in command("resume run", 2)
    os.remove("run/run.json")
    assert "another model" in command("evaluate toy.py --weights run/model.pt", 1)
    assert "36 steps" in command("train toy.py --width 7 --batch-size 8 --epochs 3 --run-dir run --resume")
