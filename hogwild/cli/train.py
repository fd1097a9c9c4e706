"""`hogwild train` and `hogwild resume`."""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hogwild import trainer
from hogwild.checkpoint.folder import BEST, CHECKPOINT, MODEL, new_folder
from hogwild.checkpoint.record import Command
from hogwild.cli import jobs
from hogwild.cli.invocation import Invocation
from hogwild.distributed import cluster


def run(invocation: Invocation) -> None:
    arguments, command = jobs.invoke(invocation)
    if arguments.get("resume") and arguments.get("run_dir") and not invocation.has_record:  # the job names the folder
        with jobs.explained():
            completed = invocation.completed_from(Path(arguments["run_dir"]))
        if completed.has_record:
            arguments, command = jobs.invoke(completed)
    if arguments.get("run_dir") is None and not (arguments.get("resume") or "run_dir" in invocation.options):
        with _default_folder(invocation.job) as folder:
            _train(arguments | {"run_dir": folder}, command)
    else:
        _train(arguments, command)


def _train(arguments: dict[str, Any], command: Command) -> None:
    with jobs.explained():
        training = trainer.prepare(arguments)
    training.command = command
    if arguments.get("run_dir"):
        command["run_dir"] = str(Path(arguments["run_dir"]).expanduser().resolve())
    try:
        with jobs.explained(lambda: training.counters is not None):
            training.run()
    except KeyboardInterrupt as interrupt:
        if training.counters is not None:
            interrupt.add_note(_what_is_saved(arguments.get("run_dir")))
        raise


@contextmanager
def _default_folder(job: Path | str) -> Iterator[Path]:
    """It is removed again if the run is refused before it has written anything."""
    if isinstance(job, str):
        name = job.rpartition(".")[2]
    else:
        name = job.parent.name if job.name == "job.py" else job.stem
    folder = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    if cluster.is_launched() and os.environ.get("RANK", "0") != "0":  # only the leader writes
        yield folder
        return
    try:
        folder = new_folder(folder)
    except OSError as error:
        raise jobs.UsageError(f"{folder} cannot be made ({error.strerror}). Give --run-dir, or --no-run-dir.") from None
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()
            folder.parent.rmdir()


def _what_is_saved(run_dir: str | Path | None) -> str:
    if run_dir is None:
        return "Nothing was saved."
    folder = Path(run_dir).expanduser()
    saved = [name for name in (CHECKPOINT, MODEL, BEST) if (folder / name).exists()]
    if CHECKPOINT not in saved:
        return f"{run_dir} holds no checkpoint."
    return f"{run_dir} holds {', '.join(saved)}. To go on: hogwild resume {shlex.quote(str(run_dir))}"
