"""This checkout against the last release, which is taken from git. Both run this same file."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import workloads
from benchmarks.measuring import REPOSITORY, heading, in_turns, ratio, row

RELEASE = "4f88a61"
CASES = {
    "MNIST CNN": (workloads.cnn, {"steps": 1200}, None),
    "MNIST MLP, eager": (workloads.mlp, {"steps": 8000}, False),
    "16 MNIST MLPs, eager": (workloads.mlp, {"steps": 400, "mode": "independent", "members": 16}, False),
    "ratings, eager": (lambda data: workloads.example("ratings", data), {"epochs": 60}, False),
    "ratings at batch 256, compiled": (
        lambda data: workloads.example("ratings", data),
        {"epochs": 40, "batch_size": 256},
        True,
    ),
}


def serve(data, is_release):
    """Answers each case's name with its rate, so that the two versions take turns without starting again."""
    from hogwild import Pool

    with Pool(workers=1):  # it keeps the fork server up
        for name in sys.stdin:
            job, options, compiled = CASES[name.strip()]
            print(workloads.rate(job(data), **options, **{} if is_release else {"compile": compiled}), flush=True)


def run(data, repeats):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", RELEASE, "hogwild"], cwd=REPOSITORY, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for name in ("benchmarks", "examples"):
            shutil.copytree(REPOSITORY / name, Path(folder, name))
        with _server(folder, data) as old, _server(REPOSITORY, data) as new:
            heading("", "samples/s", f"against commit {RELEASE}")
            for name in CASES:
                contenders = {server: lambda turn, own=server, case=name: _ask(own, case) for server in (old, new)}
                rates = in_turns(contenders, 2 * repeats + 1)
                row(name, f"{median(rates[new]):,.0f}", ratio(rates[new], rates[old]))


def _server(folder, data):
    code = f"from benchmarks.release import serve; serve({str(data)!r}, {folder != REPOSITORY})"
    return subprocess.Popen(
        [sys.executable, "-c", code], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _ask(server, case):
    print(case, file=server.stdin, flush=True)
    return float(server.stdout.readline())
