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
DEFAULT = {"workers": None}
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
    "small MLP, `workers` left out": (workloads.small_mlp, {"steps": 45_000, **DEFAULT}),
    "tabular net, `workers` left out": (workloads.tabular_with_embedding, {"steps": 25_000, **DEFAULT}),
    "GRU on 25 lengths, `workers` left out": (workloads.padded_gru, {"steps": 8000, **DEFAULT}),
}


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
        contenders = {own: lambda turn, own=own: mnist_command(own, data) for own in (folder, REPOSITORY)}
        seconds = in_turns(contenders, repeats)
        row("the MNIST command, whole process", "", ratio(seconds[folder], seconds[REPOSITORY]))


def _server(folder, data):
    code = f"from benchmarks.release import serve; serve({str(data)!r})"
    return subprocess.Popen(
        [sys.executable, "-c", code], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _ask(server, case):
    print(case, file=server.stdin, flush=True)
    return float(server.stdout.readline())
