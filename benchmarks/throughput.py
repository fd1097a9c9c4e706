"""Samples a second in shared mode, and what start-up, the evaluator, checkpoints and a worker cost."""

import contextlib
import os
import pty
import tempfile
import threading
import time
from statistics import median

import psutil
import torch

import hogwild
from benchmarks import baselines, workloads
from benchmarks.measuring import fresh, heading, in_turns, rates_table, ratio, row
from hogwild.cli.scale import memory_of


def cnn_data_parallel(data):
    job = workloads.cnn(data)
    return baselines.data_parallel(job, lambda rank, count: baselines.batches(job["data"], 64, 0, rank, count), 200)[0]


def seconds_to_first_step(data, workers):
    """From the call of `train` until every worker has had its first step."""
    job, started = workloads.cnn(data), time.monotonic()
    workloads.train(job, workers=workers, steps=workers)
    return time.monotonic() - started


def memory_with(workers, rows, replays):
    data, peak = (torch.randn(rows, 784), torch.randint(10, (rows,))), []

    def measure(evaluation):
        peak.append(memory_of([os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]))
        return evaluation.samples > 600_000  # by then every page of the data has been read

    options = {"evaluate": lambda model: {}, "callback": measure, "progress": False, "compile": replays}
    hogwild.train(torch.nn.Linear(784, 10), data, torch.nn.CrossEntropyLoss(), workers=workers, seconds=60, **options)
    return peak[-1] / 2**20


def rate_on_a_terminal(job, **options):
    screen, terminal = pty.openpty()

    def drain():
        with contextlib.suppress(OSError):
            while os.read(screen, 4096):
                pass

    threading.Thread(target=drain, daemon=True).start()
    with open(terminal, "w") as file, contextlib.redirect_stderr(file), contextlib.redirect_stdout(file):
        return workloads.rate(job, progress=True, **options)


def rate_with_checkpoints(job, **options):
    with tempfile.TemporaryDirectory() as folder:
        return workloads.rate(job, run_dir=folder, **options)


def run(data, repeats):
    cnn, mlp = workloads.cnn(data), workloads.mlp(data)
    contenders = {
        "plain loop, 2 threads": lambda turn: baselines.job_loop(cnn, 300, 2)[0],
        "hogwild, CNN": lambda turn: workloads.rate(cnn, steps=938),
        "loop tuned by hand, 2 threads": lambda turn: baselines.hand_tuned_cnn(cnn, 400),
        "DistributedDataParallel, 2 processes": lambda turn: fresh(cnn_data_parallel, data, nodes=2),
    }
    rates_table(in_turns(contenders, 2 * repeats - 1), "hogwild, CNN")
    contenders = {
        "plain loop, 1 thread": lambda turn: baselines.job_loop(mlp, 1500, 1)[0],
        "hogwild, MLP": lambda turn: workloads.rate(mlp, seconds=2),
        "plain loop, 2 threads": lambda turn: baselines.job_loop(mlp, 1500, 2)[0],
    }
    rates_table(in_turns(contenders, 2 * repeats - 1), "hogwild, MLP")

    heading("cost", "ratio")
    contenders = {
        "evaluator and bar": lambda turn: rate_on_a_terminal(cnn, epochs=2, evaluate=cnn["evaluate"]),
        "bare": lambda turn: workloads.rate(cnn, epochs=2),
        "checkpoints and metrics": lambda turn: rate_with_checkpoints(cnn, epochs=2),
    }
    rates = in_turns(contenders, 2 * repeats - 1)
    for name in ("evaluator and bar", "checkpoints and metrics"):
        row(f"samples/s with {name}, against without", ratio(rates[name], rates["bare"]))
    waits = in_turns({count: lambda turn, n=count: fresh(seconds_to_first_step, data, n) for count in (2, 8)}, repeats)
    row(f"time to the first step, 8 workers against 2 ({median(waits[2]):.1f} s)", ratio(waits[8], waits[2]))
    heading("data", "PSS that one more worker adds", "with a replayed step")
    for rows in (20_000, 200_000):
        added = [fresh(memory_with, 4, rows, on) - fresh(memory_with, 2, rows, on) for on in (False, True)]
        row(f"{rows * 784 * 4 / 2**20:.0f} MB", *(f"{megabytes / 2:.0f} MB" for megabytes in added))
