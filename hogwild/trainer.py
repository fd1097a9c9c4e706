"""`train`, the main entry."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
from torch import Tensor, nn

from hogwild.config import TrainConfig
from hogwild.misnamed import naming_what_was_meant
from hogwild.results import Evaluation, Result
from hogwild.runtime.process.imports import collector_paused
from hogwild.runtime.process.launcher import fork_server
from hogwild.worker import WORKER_MODULES

if TYPE_CHECKING:
    from hogwild.driver.training import Training


@dataclass(frozen=True, repr=False)
class _Default:
    """Tells an option that was left out from one that was given with the same value, which a DataLoader may lack."""

    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


_BATCH_SIZE = cast(int, _Default(64))
_SHUFFLE = cast(bool, _Default(True))
_DROP_LAST = cast(bool, _Default(False))


@naming_what_was_meant
def train(
    model: nn.Module | Callable[[], nn.Module] | Sequence[nn.Module],
    data: Any,
    loss: nn.Module | Callable[[Any, Any], Tensor | Mapping[str, Any] | None] | None = None,
    *,
    optimizer: Callable[[list[nn.Parameter]], Any] | None = None,
    mode: str = "shared",
    workers: int | None = None,
    threads: int | None = None,
    members: int | Sequence[Mapping[str, Any]] | None = None,
    batch_size: int = _BATCH_SIZE,
    shuffle: bool = _SHUFFLE,
    collate: Callable[[list], Any] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    schedule: Callable[[float], float] | None = None,
    clip_grad_norm: float | None = None,
    stabilize: bool = True,
    tune: bool = True,
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
    eval_every: float | str | None = None,
    maximize: str | None = None,
    minimize: str | None = None,
    callback: Callable[[Evaluation], Any] | None = None,
    run_dir: str | os.PathLike | None = None,
    resume: bool = False,
    restarts: int = 0,
    average_every: float | None = None,
    tensorboard: bool = False,
    seed: int | None = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
    compile: bool | Literal["replay"] | None = None,
    keep_warm: bool = False,
    step: Callable[[Any, Any, Any], Any] | None = None,
    scheduler: Callable[[Any], Any] | None = None,
    scheduler_every: str | None = None,
    patience: int | None = None,
    drop_last: bool = _DROP_LAST,
    subsets: Sequence[Any] | None = None,
    warm_start: str | os.PathLike | None = None,
) -> Result:
    """Train a model on all the cores of this machine, or of all machines under torchrun.

    Ctrl-C stops the workers, saves, leaves the trained weights in the model and raises KeyboardInterrupt.
    A failed child raises WorkerError; the model keeps the updates made so far, and `run_dir` a checkpoint
    to resume from, if one was due. No process outlives the call.

    Args:
        model: A module, trained in place, or a function without arguments that builds one. In independent
            mode also a list of modules, which are the members.
        data: A tuple or dict of columns, a dataset, a list or a DataLoader, of which an epoch is each
            sample once over all workers. Or `data(worker)`, which returns one worker's batches of one epoch.
        loss: `loss(model, batch)`, which returns a scalar, or a loss module for `(model(x), y)`.
            A dict has that scalar under "loss", and its other numbers are logged. None skips the batch.
        optimizer: `optimizer(params)` builds one or a list, in each worker. Default: Adam at 1e-3.
        mode: "shared" (Hogwild), "independent" (an ensemble) or "sync" (one exact update a batch).
        workers: Default: as many as train at once without changing the result, measured during the run.
            0 trains in the caller, for debuggers.
        threads: Threads in each worker. By default the CPUs that get no worker go to the threads of large steps.
        members: The size of an ensemble, or a dict of settings for each member. Default: `workers`.
        batch_size, shuffle, collate: For data that is batched here. `collate=list` keeps samples as they are.
        epochs, steps, seconds: The first limit reached ends the run; with none, one epoch.
        schedule: `schedule(progress)` multiplies the learning rate; progress runs from 0 to 1.
        clip_grad_norm: Clips each worker's gradient to this norm.
        stabilize: Corrects for staleness if `workers` is above four. False is textbook Hogwild.
        tune: Picks faster layouts and kernels that leave results equal up to rounding.
        evaluate: `evaluate(snapshot)` returns a dict of numbers, during training and once after it.
        eval_every: Seconds between evaluations, or "epoch", "5 epochs" or "500 steps". Default: paced by cost.
        maximize, minimize: The metric that chooses `best.pt`.
        callback: `callback(evaluation)` runs in the caller; a true result stops the run.
        run_dir, resume: The folder for weights, checkpoint and metrics; go on from its checkpoint.
        restarts: How many workers that a signal kills may be replaced.
        average_every: Under torchrun, seconds between averagings. Default: paced by their cost.
        tensorboard: Also write TensorBoard events into `run_dir`.
        seed: Covers torch, NumPy, `random` and the data order. Default: one draw from torch's generator.
        device: "cpu" or a CUDA device.
        progress: Show a bar and a summary.
        compile: None replays the step once that pays. True, or "replay", replays it from the start or raises an error
            that says why not. False always runs your Python.
        keep_warm: Leaves the fork server idle after the run, so that the next `train` or `Pool` starts at once.
        step: In place of `loss`: `step(model, batch, optimizer)` does its own backward pass and optimizer steps.
        scheduler: `scheduler(optimizer)` builds one of torch's learning-rate schedulers, or a list.
        scheduler_every: When it advances: "step", "epoch" or "evaluation".
        patience: Stops after this many evaluations without a better metric, and leaves the best weights.
            They go by epochs, unless `eval_every` counts something else.
        drop_last: Leaves out the short last batch of each epoch.
        subsets: In independent mode, an array of sample indices for each member.
        warm_start: A run's folder or checkpoint, from whose weights and optimizer state a new run starts.
    """
    arguments = locals()
    with ExitStack() as stack:
        # The workers' torch loads beside the rest of this package, which only a first call still has to import.
        if "hogwild.driver.training" not in sys.modules and config_of(arguments).workers != 0:
            stack.enter_context(fork_server(int(threads or 1), WORKER_MODULES))
        return prepare(arguments).run()


def prepare(arguments: dict[str, Any]) -> "Training":
    """What `train(**arguments)` would run, for a caller that looks inside."""
    with collector_paused():
        from hogwild.driver.training import Training

    return Training(arguments["model"], arguments["data"], arguments.get("loss"), config_of(arguments))


def config_of(arguments: dict[str, Any]) -> TrainConfig:
    options = {name: arguments.get(name, default) for name, default in (train.__kwdefaults__ or {}).items()}
    given = frozenset(name for name, value in options.items() if not (value is None or isinstance(value, _Default)))
    values = {name: value.value if isinstance(value, _Default) else value for name, value in options.items()}
    return TrainConfig(**values, given=given)
