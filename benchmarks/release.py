"""This checkout against the last release, which is taken from git. Both run this same file."""

import contextlib
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import workloads
from benchmarks.measuring import REPOSITORY, heading, in_turns, python, ratio, row

RELEASE = "23d82fc"
ENSEMBLE = {"mode": "independent", "members": 16}
ratings = functools.partial(workloads.example, "ratings")
CASES = {
    "MNIST CNN": (workloads.cnn, {"steps": 600}),
    "MNIST MLP": (workloads.mlp, {"steps": 8000}),
    "small MLP, eager": (workloads.small_mlp, {"steps": 3000, "compile": False}),
    "small MLP": (workloads.small_mlp, {"steps": 45_000}),
    "the same with LayerNorm": (workloads.layer_norm, {"steps": 40_000}),
    "unrolled LSTM cell": (workloads.lstm_cell, {"steps": 6000}),
    "16 MNIST MLPs": (workloads.mlp, {"steps": 500, **ENSEMBLE}),
    "ratings": (ratings, {"epochs": 60}),
}
FIRST_RUNS = {"small_mlp": 45_000, "tabular_with_embedding": 53_000, "padded_gru": 16_000}


def serve(data):
    """Answers each case's name with its rate, so that the two versions take turns without starting again."""
    from hogwild import Pool

    with Pool(workers=1):  # it keeps the fork server up
        for name in sys.stdin:
            job, options = CASES[name.strip()]
            print(workloads.rate(job(data), **options), flush=True)


@contextlib.contextmanager
def checkout():
    """A folder with the release's package, and today's benchmarks and examples."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", RELEASE, "hogwild"], cwd=REPOSITORY, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for name in ("benchmarks", "examples"):
            shutil.copytree(REPOSITORY / name, Path(folder, name))
        yield folder


def mnist_command(folder, data):
    arguments = ["train", "examples/mnist", "--data-dir", data / "mnist", "--epochs", 2, "--workers", 2]
    with tempfile.TemporaryDirectory() as run_dir:
        return python("-m", "hogwild", *arguments, "--run-dir", run_dir, cwd=folder)[0]


def run(data, repeats):
    with checkout() as folder:
        heading("", "samples/s", f"against commit {RELEASE}")
        with _server(folder, data) as old, _server(REPOSITORY, data) as new:
            for name in CASES:
                contenders = {server: lambda turn, own=server, case=name: _ask(own, case) for server in (old, new)}
                rates = in_turns(contenders, repeats)
                row(name, f"{median(rates[new]):,.0f}", ratio(rates[new], rates[old]))
        whole_processes(folder, data, repeats)


def first_run(folder, name):
    return python("-c", f"from benchmarks.first_run import ours; ours({name!r}, {FIRST_RUNS[name]})", cwd=folder)[0]


def whole_processes(release, data, repeats):
    cases = {name: functools.partial(first_run, name=name) for name in FIRST_RUNS}
    cases["the MNIST command"] = functools.partial(mnist_command, data=data)
    for name, case in cases.items():
        sides = {folder: lambda turn, folder=folder, case=case: case(folder) for folder in (release, REPOSITORY)}
        seconds = in_turns(sides, repeats)
        row(f"{name}, whole process", "", ratio(seconds[release], seconds[REPOSITORY]))


def _server(folder, data):
    code = f"from benchmarks.release import serve; serve({str(data)!r})"
    return subprocess.Popen(
        [sys.executable, "-c", code], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _ask(server, case):
    print(case, file=server.stdin, flush=True)
    return float(server.stdout.readline())
