"""`hogwild scale`: will workers help this job, and how many?"""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hogwild import trainer
from hogwild.commands import jobs
from hogwild.parts import batches, losses
from hogwild.parts.board import Board, Cell, Seat
from hogwild.parts.data import source_of
from hogwild.parts.feed import END, feed_of
from hogwild.parts.ledger import Share
from hogwild.parts.optimizers import Optimizers
from hogwild.run.training import Training
from hogwild.runtime.cpus import available_cpus

_SECONDS = 40.0
_NOISE = 1.1
_KEPT = "model data loss optimizer mode members batch_size shuffle collate clip_grad_norm stabilize tune seed"
_ROW = "{:<24}{:>11}{:>10}{:>11}{:>10}{:>7}{:>7}{:>11}"


@dataclass
class Trial:
    workers: int
    """0 for a plain loop."""
    threads: int
    rate: float
    seconds: list[float]
    """Spent on data, model and optimizer."""
    memory: int
    staleness: float | None = None

    @property
    def name(self) -> str:
        count, noun = (self.workers, "worker") if self.workers else (self.threads, "thread")
        return f"{'' if self.workers else 'plain loop, '}{count} {noun}{'s' * (count > 1)}"


def run(job: Path | str, flags: list[str], options: dict[str, Any]) -> None:
    cpus, budget = available_cpus(), options.pop("seconds", _SECONDS)
    most = options.pop("workers", cpus)
    arguments = {key: value for key, value in jobs.call(job, flags, options).items() if key in _KEPT.split()}
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    threads = sorted({cpus, 1}, reverse=True)
    seconds = budget / (len(counts) + len(threads))
    with jobs.explained():
        trainer.prepare(arguments)
    print(f"{cpus} CPUs, {arguments.get('mode', 'shared')} mode, {seconds:.1f} s a trial. Nothing is saved.\n")
    print(_ROW.format("", "samples/s", "speed-up", "staleness", "memory", "data", "model", "optimizer"))
    trials: list[Trial] = []
    with jobs.explained(started=lambda: True):
        for measure, count in [
            *((_plain_loop, each) for each in threads),
            *((_workers, each) for each in counts),
        ]:
            trials.append(measure(arguments, count, seconds))
            print(_row(trials[-1], trials[0]), flush=True)
    print("\n" + recommend(trials))


def recommend(trials: list[Trial]) -> str:
    """The fewest workers that are within noise of the fastest, if they beat the better plain loop."""
    plain = max((each for each in trials if not each.workers), key=lambda each: each.rate)
    fastest = max(each.rate for each in trials if each.workers)
    choice = min(
        (each for each in trials if each.workers and each.rate * _NOISE >= fastest),
        key=lambda each: each.workers,
    )
    if choice.rate < plain.rate * _NOISE:
        return f"Recommendation: a plain loop is as fast ({plain.name}). Workers will not speed this job up here."
    text = f"Recommendation: --workers {choice.workers}, {choice.rate / plain.rate:.1f} times as fast as a plain loop."
    if choice.seconds[0] > sum(choice.seconds) / 2:
        text += " Most of a step goes into data: tensors prepared once would be faster still."
    if (choice.staleness or 0) > 4:
        text += " At this staleness a sample teaches less, so compare the time to your target metric too."
    return text


def _row(trial: Trial, baseline: Trial) -> str:
    shares = [f"{part / sum(trial.seconds):.0%}" if sum(trial.seconds) else "-" for part in trial.seconds]
    staleness = "-" if trial.staleness is None else f"{trial.staleness:.1f}"
    memory = f"{trial.memory / 2**20:,.0f} MB" if trial.memory else "-"
    return _ROW.format(
        trial.name, f"{trial.rate:,.0f}", f"{trial.rate / baseline.rate:.2f}", staleness, memory, *shares
    )


def _plain_loop(arguments: dict[str, Any], threads: int, seconds: float) -> Trial:
    """The loop that a user would write, on the same batches: no tuning, no guards."""
    model = arguments["model"] if isinstance(arguments["model"], torch.nn.Module) else arguments["model"]()
    source = source_of(
        arguments["data"],
        arguments.get("batch_size", 64),
        arguments.get("shuffle", True),
        arguments.get("collate"),
    )
    feed = feed_of(source, Seat(0, 0, range(1), range(1)), 0, None, Board(bytearray(Board.size(1))).line(0))
    loss, optimizers = (
        losses.loss_of(arguments["loss"]),
        Optimizers(model, arguments.get("optimizer"), tune=False).all,
    )
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    spent, samples, steps = [0.0, 0.0, 0.0], 0, 0
    while sum(spent) < seconds:
        started = time.monotonic()
        if (item := feed.take(Share(0, 0), steps)) is END:
            raise ValueError("`data` is empty: data(worker) gave no batch in a whole epoch.")
        batch = source.load(item) if source.load else item
        loaded = time.monotonic()
        model.zero_grad()
        losses.scalar(loss(model, batch)).backward()
        computed = time.monotonic()
        for optimizer in optimizers:
            optimizer.step()
        feed.mark_trained()
        if steps:  # the first step loads libraries
            spent = [
                spent[0] + loaded - started,
                spent[1] + computed - loaded,
                spent[2] + time.monotonic() - computed,
            ]
            samples += len(item) if source.load else batches.count_samples(batch)
        steps += 1
    torch.set_num_threads(before)
    return Trial(0, threads, samples / sum(spent), spent, memory_of([os.getpid()]))


def _workers(arguments: dict[str, Any], workers: int, seconds: float) -> Trial:
    training = trainer.prepare({**arguments, "workers": workers, "seconds": seconds, "progress": False})
    memory, done = [0], threading.Event()
    sampler = threading.Thread(target=_sample_memory, args=(training, seconds / 3, done, memory))
    sampler.start()
    try:
        result = training.run()
    finally:
        done.set()
        sampler.join()
    totals = training.board.table.sum(0)
    staleness = (
        totals[Cell.STALENESS] / max(1, totals[Cell.STEPS]) if arguments.get("mode", "shared") == "shared" else None
    )
    spent = totals[Cell.DATA_SECONDS : Cell.UPDATE_SECONDS + 1].tolist()
    return Trial(workers, 1, totals[Cell.SAMPLES] / result.seconds, spent, max(memory), staleness)


def _sample_memory(training: Training, every: float, done: threading.Event, samples: list[int]) -> None:
    while not done.wait(every):
        samples.append(memory_of([os.getpid(), *training.pids()]))


def memory_of(pids: Iterable[int]) -> int:
    """Proportional set size, in bytes: a page that several processes share counts once. 0 off Linux."""
    total = 0
    for pid in set(pids):
        with suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0]) * 1024
    return total
