"""python -m benchmarks.soak [--runs N]: short runs, each hit by one fault at a seeded moment, then resumed."""

import argparse
import collections
import contextlib
import functools
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import psutil
import torch

import hogwild
from benchmarks import soak_job
from benchmarks.measuring import heading, row
from hogwild.checkpoint.folder import read
from hogwild.reporting.metrics import read_metrics

EXIT_CODES = {"kill a worker": 1, "kill the evaluator": 1, "kill the caller": -9, "Ctrl-C": 130, "a failing save": 1}
STEPS = soak_job.EPOCHS * soak_job.SAMPLES // soak_job.BATCH_SIZE
KINDS = get_args(soak_job.Kind)
PATIENCE = 60


def outcome_of(folder):
    """What a run with one worker must repeat: its weights, and its history without the seconds."""
    checkpoint = read(folder / "run" / "checkpoint.pt")
    history = [
        (own["step"], own["samples"], own["metrics"], round(own["train"]["loss"], 9)) for own in checkpoint["history"]
    ]
    return {name: weight.tolist() for name, weight in checkpoint["model"].items()}, history


@functools.cache
def unbroken():
    with tempfile.TemporaryDirectory() as name:
        problems = []
        output = finish(start(Path(name), "one-worker"), Path(name), problems)
        assert not problems and "replayed step" in output, output
        return outcome_of(Path(name))


def start(folder, kind):
    command = [sys.executable, "-m", "hogwild", "train", soak_job.__file__]
    command += ["--kind", kind, "--notes", folder, "--run-dir", folder / "run"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [*command, "--resume"], env={**os.environ, "SOAK": str(folder)}, start_new_session=True, **streams
    )


def family(folder):
    """Every process of this run, orphans too: they inherit its mark."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("SOAK") == str(folder):
                found.append(process)
    return found


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.015)
    return met


def trained_samples(folder, without=()):
    return [int(word) for path in folder.glob("worker-*") if path not in without for word in path.read_text().split()]


def strike(fault, caller, folder, draw, members):
    """The moment is a number of samples; for a tenth of the faults that hit the caller it is in start-up."""
    if fault in ("kill the caller", "Ctrl-C") and draw.random() < 0.1:
        time.sleep(draw.uniform(0.5, 2))
    else:
        moment = draw.uniform(0.01, 0.9) * members * STEPS * soak_job.BATCH_SIZE
        wait_until(lambda: len(trained_samples(folder)) >= moment, PATIENCE)
    if fault == "Ctrl-C":
        os.killpg(caller.pid, signal.SIGINT)
    elif fault == "kill the caller":
        caller.kill()
    elif fault == "a failing save":
        resource.prlimit(caller.pid, resource.RLIMIT_FSIZE, (draw.randrange(10_000, 70_000),) * 2)
    else:
        victims = wait_until(lambda: sorted(folder.glob(f"{fault.split()[-1]}-*")), PATIENCE)
        pid = int(draw.choice(victims).name.partition("-")[2])
        next(process for process in family(folder) if process.pid == pid).kill()


def finish(caller, folder, problems):
    try:
        output = caller.communicate(timeout=PATIENCE)[0]
    except subprocess.TimeoutExpired:
        problems.append("hang")
        output = ""
    if not wait_until(lambda: not family(folder), 5):
        problems.append("leftover process")
        for process in family(folder):
            process.kill()
    for path in (folder / "run").glob("*.pt"):
        try:
            read(path)
        except ValueError:
            problems.append(f"unreadable {path.name}")
    return output


def one_run(fault, kind, draw):
    """What went wrong, the seconds from the fault to the exit, and the share of samples trained again."""
    problems = []
    members = len(soak_job.RATES) if kind == "sweep" else 1
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        caller = start(folder, kind)
        strike(fault, caller, folder, draw, members)
        struck = time.monotonic()
        wait_until(lambda: caller.poll() is not None, PATIENCE)
        seconds, output = time.monotonic() - struck, finish(caller, folder, problems)
        if caller.returncode != EXIT_CODES[fault]:
            problems.append(f"{'false success' if caller.returncode == 0 else 'wrong exit code'}: {output[-600:]}")
        resumed = start(folder, kind)
        output = finish(resumed, folder, problems)
        counts = collections.Counter(trained_samples(folder))
        if resumed.returncode or read_metrics(folder / "run")[-1]["step"] != STEPS:
            return [*problems, f"failed to resume: {output[-600:]}"], seconds, 0
        if len(counts) < members * soak_job.SAMPLES or min(counts.values()) < soak_job.EPOCHS:
            problems.append("skipped samples")
        if kind == "one-worker":
            for what, own, right in zip(("weights", "history"), outcome_of(folder), unbroken(), strict=True):
                if own != right:
                    problems.append(f"not the {what} of an unbroken run")
        if kind.startswith("replayed") and torch.load(folder / "run/model.pt")["counts.weight"].min() < soak_job.EPOCHS:
            problems.append("an update is missing from the weights")
        job = soak_job.job(folder, kind)
        model = hogwild.Ensemble([job["model"]() for _ in range(members)]) if members > 1 else job["model"]()
        scores = [line["metrics"]["accuracy"] for line in read_metrics(folder / "run") if "metrics" in line]
        model.load_state_dict(torch.load(folder / "run" / "best.pt"))
        if job["evaluate"](model.eval())["accuracy"] != max(scores):
            problems.append("best.pt is not the best that was recorded")
    return problems, seconds, counts.total() / (members * STEPS * soak_job.BATCH_SIZE) - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in a background job the runs would ignore Ctrl-C
    torch.set_num_threads(1)
    shared_before = set(os.listdir("/dev/shm"))
    unbroken()
    outcomes = collections.defaultdict(list)

    def numbered_run(number):
        # Five faults and seven kinds have no common factor, so 35 runs try every pair.
        fault = list(EXIT_CODES)[number % len(EXIT_CODES)]
        kind = KINDS[number % len(KINDS)]
        outcome = one_run(fault, kind, random.Random(f"{options.seed} {number}"))
        outcomes[fault].append(outcome)
        print(f"run {number}, {kind}, {fault}: {'; '.join(outcome[0]) or 'ok'}", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(numbered_run, range(options.runs)))
    leftovers = set(os.listdir("/dev/shm")) - shared_before
    heading("fault", "runs", "with a problem", "slowest exit", "most samples trained again")
    for fault, runs in outcomes.items():
        problems, seconds, repeated = zip(*runs, strict=True)
        row(fault, len(runs), sum(map(bool, problems)), f"{max(seconds):.1f} s", f"{max(repeated):.0%}")
    print(f"\nLeftovers in shared memory: {len(leftovers)}.")
    sys.exit(bool(leftovers) or any(problems for runs in outcomes.values() for problems, _, _ in runs))
