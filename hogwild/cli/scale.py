"""`hogwild scale`: will workers help this job, and how many?"""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from hogwild import trainer
from hogwild.cli import jobs
from hogwild.cli.invocation import Invocation
from hogwild.context import Context, Worker
from hogwild.data.cursors import cursor_of
from hogwild.data.sources import source_of
from hogwild.driver.training import Training
from hogwild.model import losses
from hogwild.runtime.process.cpus import available_cpus, busy_cpus
from hogwild.scheduling.counters import Counter, SharedCounters
from hogwild.scheduling.placement import Placement
from hogwild.scheduling.scheduler import Assignment
from hogwild.strategies import STRATEGIES
from hogwild.worker.context import LearnerContext
from hogwild.worker.loop import TrainingLoop
from hogwild.worker.optimizers import Optimizers
from hogwild.worker.step import Step, clock, load_batch
from hogwild.worker.task import Task, WorkerConfig

_SECONDS = 40.0
_NOISE = 1.1
_KEPT = (
    "model data loss step optimizer mode members subsets batch_size shuffle collate drop_last clip_grad_norm "
    "stabilize tune seed"
)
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


def run(invocation: Invocation) -> None:
    options = dict(invocation.options)
    cpus = available_cpus()
    budget = options.pop("seconds", _SECONDS)
    most = options.pop("workers", cpus)
    given = jobs.invoke(replace(invocation, options=options))[0]
    arguments = {key: value for key, value in given.items() if key in _KEPT.split()}
    if "compile" in given:
        arguments["compile"] = given["compile"]
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    threads = sorted({cpus, 1}, reverse=True)
    seconds = budget / (len(counts) + len(threads))
    with jobs.explained():
        trainer.prepare(arguments)
    print(f"{cpus} CPUs, {arguments.get('mode', 'shared')} mode, {seconds:.1f} s a trial. Nothing is saved.\n")
    print(_ROW.format("", "samples/s", "speed-up", "staleness", "memory", "data", "model", "optimizer"))
    trials: list[Trial] = []
    busy = 0.0
    with jobs.explained(started=lambda: True):
        measures: list[tuple[Callable[..., Trial], int]] = [(_plain_loop, thread) for thread in threads]
        for measure, count in [*measures, *((_workers, count) for count in counts)]:
            trials.append(measure(arguments, count, seconds))
            print(_row(trials[-1], trials[0]), flush=True)
            if trials[-1].workers == 1:  # by now our own start-up is over
                busy = busy_cpus()
    print(f"\n{recommend(trials)}")
    busy = max(busy, busy_cpus())
    if busy >= 0.4:
        print(f"Warning: other programs keep {busy:.1f} CPUs busy, so these figures mislead. Try again later.")


def recommend(trials: list[Trial]) -> str:
    """The fewest workers that are within noise of the fastest, if they beat the better plain loop."""
    plain = max((trial for trial in trials if not trial.workers), key=lambda trial: trial.rate)
    fastest = max(trial.rate for trial in trials if trial.workers)
    choice = min(
        (trial for trial in trials if trial.workers and trial.rate * _NOISE >= fastest), key=lambda trial: trial.workers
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


class _PlainStep(Step):
    """The step that a user would write: no tuning, no guards."""

    def __init__(self, task: Task, own_step: Callable | None) -> None:
        self._task = task
        self._own_step = own_step
        self._optimizers = Optimizers(task.model, task.optimizer, allow_closures=own_step is not None)

    def load(self, item: Any) -> tuple[Any, int]:
        return load_batch(self._task, item)

    def __call__(self, batch: Any, rate_scale: float) -> tuple[float, float]:
        if self._own_step:
            self._own_step(self._task.model, batch, self._optimizers.built)
            return 0.0, 0.0
        self._task.model.zero_grad()
        loss = losses.split(self._task.loss(self._task.model, batch))[0]
        if loss is not None:
            loss.backward()
        computed = clock()
        for optimizer in self._optimizers.all:
            optimizer.step()
        return 0.0, clock() - computed


def _plain_loop(arguments: dict[str, Any], threads: int, seconds: float) -> Trial:
    config = trainer.config_of(arguments)
    first_member = Context(Worker(0, 1, 0, 0, 0, config.settings_of(0)))
    model = arguments["model"][0] if isinstance(arguments["model"], list | tuple) else arguments["model"]
    if not isinstance(model, torch.nn.Module):
        with first_member.active():
            model = model()
    data = arguments["data"]
    source = source_of(data, config.batch_size, config.shuffle, config.collate, config.drop_last, config.given)
    loss = config.step or losses.loss_of(arguments["loss"])
    source.use_type_of(model, isinstance(loss, losses.Supervised))
    with first_member.active():
        step = _PlainStep(Task(model, source, loss, config.optimizer), config.step)
    counters = SharedCounters(bytearray(SharedCounters.size(1)))
    placement = Placement.alone(settings=config.settings_of(0))
    view = counters.view(placement)
    threads_before = torch.get_num_threads()
    cursor = cursor_of(source, placement, 0, None, view.row)
    loop = TrainingLoop(cursor, view, LearnerContext(WorkerConfig(), view, cursor))
    torch.set_num_threads(threads)
    loop.run(step, Assignment(0, 1), 0, math.inf)  # the first step loads libraries
    first = counters.table[0].copy()
    loop.run(step, Assignment(0, sys.maxsize), 0, clock() + seconds)
    torch.set_num_threads(threads_before)
    if view.row[Counter.ENDED]:
        raise ValueError("`data` is empty: data(worker) gave no batch in a whole epoch.")
    totals = counters.table[0] - first
    spent = totals[Counter.DATA_SECONDS : Counter.UPDATE_SECONDS + 1].tolist()
    return Trial(0, threads, totals[Counter.SAMPLES] / sum(spent), spent, memory_of([os.getpid()]))


def _workers(arguments: dict[str, Any], workers: int, seconds: float) -> Trial:
    options = {"workers": workers, "seconds": seconds, "progress": False}
    training = trainer.prepare({**arguments, **options})
    memory = [0]
    done = threading.Event()
    sampler = threading.Thread(target=_sample_memory, args=(training, seconds / 3, done, memory))
    sampler.start()
    try:
        result = training.run()
    finally:
        done.set()
        sampler.join()
    assert training.counters is not None
    totals = training.counters.table.sum(0)
    stale = STRATEGIES[arguments.get("mode", "shared")].shares_updates
    staleness = totals[Counter.STALENESS] / max(1, totals[Counter.STEPS]) if stale else None
    spent = totals[Counter.DATA_SECONDS : Counter.UPDATE_SECONDS + 1].tolist()
    return Trial(workers, 1, totals[Counter.SAMPLES] / result.seconds, spent, max(memory), staleness)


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
