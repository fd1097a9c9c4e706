"""The command line. Most cases call `main` here, where the workers' server is warm."""

import contextlib
import importlib.metadata
import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from toys import Program, metrics_lines, wait_until

import hogwild
from hogwild.cli import main, plot, scale
from hogwild.driver.training import Training

JOB = '''
from __future__ import annotations
import pathlib, torch, toys, hogwild
from sibling import WIDTH
with pathlib.Path(__file__).with_name("loads").open("a") as file:
    file.write("x")

def job(lr: float = 0.1, fail: str = "", batch_size: int = 8, scheduled: bool = False) -> dict:
    """A toy.

    Args:
        lr: How far to step.
    """
    if fail == "data":
        raise ValueError("the data is bad")
    print("batch", batch_size, "lr", lr)
    model = torch.nn.Sequential(torch.nn.Linear(6, WIDTH), torch.nn.Linear(WIDTH, 3))
    return {
        "model": model, "data": toys.blobs(), "batch_size": batch_size, "epochs": 2, "workers": 1,
        "loss": (lambda model, batch: 1 / 0) if fail == "loss" else toys.classify,
        "optimizer": lambda params: torch.optim.SGD(params, lr),
        "evaluate": hogwild.accuracy(toys.blobs()), "maximize": "accuracy",
        **({"scheduler": torch.optim.lr_scheduler.ConstantLR, "scheduler_every": "step"} if scheduled else {}),
        **({"epoch": 1} if fail == "key" else {}),
    }
'''


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/job.py").write_text(JOB)
    (tmp_path / "toy/sibling.py").write_text("WIDTH = 5")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "toy")

    def run(line, code=0):
        try:
            returned = main(line.split())
        except SystemExit as stop:
            returned = stop.code
        output = "".join(capsys.readouterr())
        assert returned == code, output
        return output

    return run


def test_the_demo_learns_and_logs_plain_lines(tmp_path):
    output = Program("-m", "hogwild", "train", "--epochs", "8", cwd=tmp_path).finish()
    assert "generated digit images" in output and "\r" not in output and "%|" not in output
    [folder] = (tmp_path / "runs").iterdir()
    assert float(output.split("accuracy")[-1].strip(".\n")) > 0.9 and f"Saved in runs/{folder.name}" in output


@pytest.mark.parametrize(
    ("line", "code"),
    [("--help", 0), ("train --help", 0), ("train --workers many", 2), ("train nowhere", 2), ("evaluate", 2), ("", 2)],
)
def test_help_and_usage_errors_do_not_import_torch(line, code):
    output = Program("-X", "importtime", "-m", "hogwild", *line.split()).finish(code)
    assert "| torch" not in output.replace("  ", "") and "hogwild" in output and "Traceback" not in output


def test_ctrl_c_exits_with_130_and_saves(tmp_path):
    program = Program("-m", "hogwild", "train", "--epochs", "9999", "--run-dir", tmp_path)
    wait_until(lambda: (tmp_path / "best.pt").exists(), 60)
    os.killpg(program.process.pid, signal.SIGINT)
    output = program.finish(130)
    assert "Traceback" not in output and (tmp_path / "checkpoint.pt").exists()
    assert f"holds checkpoint.pt, model.pt, best.pt. To go on: hogwild resume {tmp_path}" in output


INTERRUPTED_IMPORT = """
import signal, sys
from hogwild.cli import main

class Interrupter:
    def find_spec(self, name, *_):
        if name == "numpy.matrixlib":
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, Interrupter())
sys.exit(main(["train", "--steps", "1"]))
"""


def test_ctrl_c_is_not_lost_inside_the_import_of_torch():
    assert Program("-c", INTERRUPTED_IMPORT).finish(130).strip() == "hogwild: interrupted"


FUNCTIONS = {"optimizer", "collate", "schedule", "evaluate", "callback", "step", "scheduler", "subsets"}
FLAGS = {
    "mode": ("--mode sync", "sync"),
    "workers": ("--workers 3", 3),
    "threads": ("--threads 2", 2),
    "members": ("--ensemble --members 5", 5),
    "batch_size": ("--batch-size 7", 7),
    "shuffle": ("--no-shuffle", False),
    "epochs": ("--epochs 9", 9),
    "steps": ("--steps 11", 11),
    "seconds": ("--seconds 1.5", 1.5),
    "clip_grad_norm": ("--clip-grad-norm 0.25", 0.25),
    "stabilize": ("--no-stabilize", False),
    "tune": ("--no-tune", False),
    "compile": ("--replay", True),
    "keep_warm": ("--keep-warm", True),
    "eval_every": ("--eval-every 5epochs", "5epochs"),
    "patience": ("--patience 3", 3),
    "scheduler_every": ("--scheduled --scheduler-every epoch", "epoch"),
    "drop_last": ("--drop-last", True),
    "warm_start": ("--warm-start /runs/old", Path("/runs/old")),
    "maximize": ("--maximize f1", "f1"),
    "minimize": ("--minimize error", "error"),
    "run_dir": ("--run-dir here", "here"),
    "resume": ("--run-dir here --resume", True),
    "restarts": ("--restarts 2", 2),
    "average_every": ("--average-every 0.5", 0.5),
    "tensorboard": ("--run-dir here --tensorboard", True),
    "seed": ("--seed 4", 4),
    "device": ("--device cuda:1", torch.device("cuda:1")),
    "progress": ("--no-progress", False),
}


@pytest.mark.parametrize("name", [name for name in hogwild.train.__kwdefaults__ if name not in FUNCTIONS])
def test_every_plain_option_is_a_flag_that_reaches_train(name, command, monkeypatch):
    (line, value), configs = FLAGS[name], []
    monkeypatch.setattr("hogwild.config.usable_device", torch.device)
    monkeypatch.setattr("hogwild.cli.fork_server", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(Training, "__init__", lambda self, model, data, loss, config: configs.append(config))
    monkeypatch.setattr(Training, "run", lambda self: None)
    command("train toy")
    command(f"train toy {line}")
    assert getattr(configs[0], name) != getattr(configs[1], name) == value


def test_the_version(command):
    assert command("--version") == f"hogwild {hogwild.__version__}\n"
    assert importlib.metadata.version("hogwild") == hogwild.__version__


@pytest.mark.parametrize("job", ["toy", "toy/job.py", "toy.job"])
def test_a_job_is_a_folder_a_file_or_a_module(job, command, tmp_path):
    output = command(f"train {job} --lr 0.5 --batch-size 32 --epochs 3 --workers 2")
    assert "batch 32 lr 0.5" in output and "9 steps" in output and "2 workers" in output
    assert job == "toy.job" or (tmp_path / "toy/loads").read_text() == "x"


def test_the_jobs_help(command):
    output = command("train toy --help")
    assert "--workers" in output and "--lr" in output and "How far to step" in output


def test_the_seed_covers_a_model_that_the_job_builds(command):
    for run in "ab":
        assert command(f"train toy --seed 3 --run-dir {run} --no-progress") == "batch 8 lr 0.1\n"
    torch.testing.assert_close(torch.load("a/model.pt"), torch.load("b/model.pt"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("train toy --fail loss", 1, "ZeroDivisionError"),
        ("train toy --fail data", 1, "the data is bad (job.py, line"),
        ("train toy --fail key", 2, "'epoch', which is no argument"),
        ("train toy --lr fast", 2, "--lr"),
        ("train toy --learning-rate 1", 2, "--learning-rate"),
        ("train toy --epocs 1", 2, "Did you mean --epochs?"),
        ("train toy --fial data", 2, "Did you mean --fail?"),
        ("train toy --eval-every 0steps", 2, '"500 steps"'),
        ("resume toy", 2, "must be the folder of a run"),
        ("train toy --members 2", 2, "--ensemble"),
        ("train toy --resume", 2, "--run-dir"),
        ("train toy/sibling.py", 2, "defines no function job"),
        ("evaluate toy --weights toy/job.py", 1, "damaged"),
        ("evaluate toy --weights missing.pt", 2, "is not a file"),
        ("plot toy", 2, "holds no metrics.jsonl"),
    ],
)
def test_errors(line, code, message, command):
    assert message in command(line, code)


@pytest.mark.parametrize("mode", ["", "--ensemble --members 3"])
def test_evaluate_repeats_the_runs_scores(mode, command):
    trained = command(f"train toy --run-dir run {mode}")
    assert "already holds a run" in command(f"train toy --run-dir run {mode}", 2)
    for name in ("model", "checkpoint"):
        scores = command(f"evaluate toy --weights run/{name}.pt").partition("\n")[2]
        values = re.findall(r"accuracy (\S+)", scores)
        assert len(values) == (4 if mode else 1) and all(value in trained for value in values)
    assert "another model" in command("evaluate --weights run/best.pt", 1)


def test_scale(command):
    lines = command("scale toy --seconds 1.2 --workers 3 --no-compile").splitlines()
    rows = [line for line in lines if "%" in line]
    assert [row[:9] for row in rows[-3:]] == ["1 worker ", "2 workers", "3 workers"] and "plain loop" in rows[0]
    assert any(line.startswith("Recommendation") for line in lines[-2:])
    assert " MB" in rows[-1] and not os.path.exists("runs")


@pytest.mark.parametrize(
    ("rates", "advice"), [([90, 105, 80], "a plain loop is as fast"), ([90, 190, 200], "--workers 2,")]
)
def test_scales_recommendation(rates, advice):
    trials = [
        scale.Trial(workers, 1, rate, [1, 5, 1], 0) for workers, rate in zip([0, 1, 2, 4], [100, *rates], strict=True)
    ]
    assert advice in scale.recommend(trials)


def test_plot_of_a_run_cut_off_in_a_line(command, tmp_path):
    command("train toy --run-dir a --ensemble --members 2")
    command("train toy --run-dir _b$^$")
    with open("a/metrics.jsonl", "a") as file:
        file.write(json.dumps(metrics_lines("a")[0])[:25])
    command("plot a")
    command("plot a _b$^$ --out both.svg")
    assert (tmp_path / "a/plot.png").read_bytes().startswith(b"\x89PNG") and "_b$^$" in (
        tmp_path / "both.svg"
    ).read_text()
    figure = plot.draw({"a": plot.curves_of(plot.read_metrics(tmp_path / "a"))})
    panels = {panel.get_title(): len(panel.lines) for panel in figure.axes}
    assert panels == {"training loss": 3, "accuracy": 3, "samples a second": 1}


def test_plot_leaves_out_the_rate_of_a_moment():
    marks = [(1.0, 100), (2.0, 200), (3.0, 300), (3.001, 364)]
    lines = [{"seconds": seconds, "samples": samples, "train_loss": 1.0} for seconds, samples in marks]
    assert plot.curves_of(lines)["samples a second"] == [(1.0, 100), (2.0, 100), (3.0, 100)]


def test_plot_without_matplotlib_names_the_extra(command, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "[plot]" in command("plot toy", 1)


def test_plot_of_a_huge_metric(command, tmp_path):
    (tmp_path / "metrics.jsonl").write_text(
        '{"step": 1, "samples": 1, "seconds": 1, "metrics": {"perplexity": 1e308}}\n'
    )
    assert "Wrote" in command("plot .")


def test_plot_draws_logged_values_against_steps():
    lines = [
        {"step": 10 * at, "samples": 80 * at, "seconds": at, "train_loss": None, "train": {"kl": at}} for at in (1, 2)
    ]
    assert plot.curves_of(lines, "steps") == {
        "training kl": [(10, 1), (20, 2)],
        "samples a second": [(10, 80), (20, 80)],
    }
    assert plot.draw({"a": plot.curves_of(lines, "samples")}, "samples").axes[0].get_xlabel() == "samples"


def test_scale_warns_of_a_busy_machine(command, monkeypatch):
    monkeypatch.setattr(scale, "busy_cpus", lambda: 1.0)
    assert "other programs keep 1.0 CPUs busy" in command("scale toy --seconds 0.3 --workers 1 --no-compile")
