"""`hogwild train` and `hogwild resume`."""

import shlex
from pathlib import Path

from hogwild import trainer
from hogwild.checkpoint.folder import BEST, CHECKPOINT, MODEL
from hogwild.cli import jobs
from hogwild.cli.invocation import Invocation


def run(invocation: Invocation) -> None:
    arguments, command = jobs.invoke(invocation)
    if arguments.get("resume") and arguments.get("run_dir") and not invocation.has_record:  # the job names the folder
        with jobs.explained():
            completed = invocation.completed_from(Path(arguments["run_dir"]))
        if completed.has_record:
            arguments, command = jobs.invoke(completed)
    with jobs.explained():
        training = trainer.prepare(arguments)
    training.command = command
    try:
        with jobs.explained(lambda: training.counters is not None):
            training.run()
    except KeyboardInterrupt as interrupt:
        if training.counters is not None:
            interrupt.add_note(_what_is_saved(arguments.get("run_dir")))
        raise


def _what_is_saved(run_dir: str | Path | None) -> str:
    if run_dir is None:
        return "Nothing was saved. With --run-dir DIR, a run keeps its weights and can go on."
    folder = Path(run_dir).expanduser()
    if CHECKPOINT not in (saved := [name for name in (CHECKPOINT, MODEL, BEST) if (folder / name).exists()]):
        return f"{run_dir} holds no checkpoint."
    return f"{run_dir} holds {', '.join(saved)}. To go on: hogwild resume {shlex.quote(str(run_dir))}"
