"""`python -m hogwild`. Nothing here imports torch before the flags are known to be right."""

import gc
import importlib
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hogwild.checkpoint.record import DEMO, RECORD, read_command
from hogwild.cli import flags, jobs
from hogwild.cli.invocation import Invocation, is_in_copy
from hogwild.errors import WorkerError
from hogwild.runtime.console import tell
from hogwild.runtime.process.interrupts import Interrupts
from hogwild.runtime.process.launcher import fork_server
from hogwild.worker import WORKER_MODULES

FAILED = 1
USAGE = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    folder = os.getcwd()
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt as interrupt:
        return _complain(". ".join(["interrupted", *getattr(interrupt, "__notes__", [])]), INTERRUPTED)
    except jobs.UsageError as error:
        return _complain(f"error: {error}", USAGE)
    except (WorkerError, jobs.CommandError) as error:
        return _complain(f"error: {error}", FAILED)
    finally:
        os.chdir(folder)


def _run(argv: list[str]) -> int:
    parser, _ = flags.parsers()
    known, rest = parser.parse_known_args(argv)
    options = vars(known)
    command = options.pop("command")
    if command == "plot":
        parser.parse_args(argv)  # it has no job to take the rest
        importlib.import_module("hogwild.cli.plot").run(**options)
        return 0
    name = rest.pop(0) if rest and not rest[0].startswith("-") else None  # a job's own flags come after its name
    if options.pop("help", False):
        flags.parsers()[1][command].print_help()
        if name and command != "resume":
            print(f"\nThe flags of {name}:\n", flush=True)
            jobs.call(jobs.find(name), ["--help"], {})
        return 0
    with jobs.explained():
        invocation = _invocation(command, name, rest, options)
    command = "train" if command == "resume" else command
    options = invocation.options
    with ExitStack() as stack:
        if command != "evaluate" and options.get("workers") != 0:
            # The workers' torch loads beside ours.
            stack.enter_context(fork_server(options.get("threads") or 1, WORKER_MODULES))
        gc.disable()  # importing torch makes a million objects and no garbage
        with Interrupts():  # torch can swallow a Ctrl-C while it imports NumPy, and leave that half loaded
            module = importlib.import_module(f"hogwild.cli.{command}")
        gc.freeze()
        gc.enable()
        module.run(invocation)
    return 0


def _invocation(command: str, name: str | None, words: list[str], options: dict) -> Invocation:
    folder = Path(name or "").expanduser()
    job = options.pop("job", None)
    is_run = (folder / RECORD).is_file() and (job or "weights" not in options or not (folder / "job.py").exists())
    if command == "resume" or (command == "evaluate" and name and is_run):
        invocation = _from_run_folder(command, name, job, words, options)
    else:
        invocation = Invocation(jobs.find(job or name or DEMO), words, options)
        if command == "evaluate" and "weights" not in options:
            raise jobs.UsageError("give a run's folder, or a job and --weights FILE.")
        if command == "evaluate":
            invocation = invocation.completed_if_same_job(options["weights"].parent)
        elif options.get("resume") and options.get("run_dir"):
            invocation = invocation.completed_from(Path(options["run_dir"]))
    weights = invocation.options.get("weights")
    if weights and not weights.exists():
        raise jobs.UsageError(f"{weights} is not a file. Give --weights a run's model.pt, best.pt or checkpoint.pt.")
    return invocation


def _from_run_folder(command: str, name: str | None, job: str | None, words: list[str], options: dict) -> Invocation:
    folder = Path(name or "").expanduser()
    recorded = read_command(folder) if name else None
    if recorded is None:
        raise jobs.UsageError(
            f"{name or 'RUN_DIR'} must be the folder of a run that `hogwild train` started, with its {RECORD}. "
            "For another run, name the job: train JOB --run-dir DIR --resume, or evaluate JOB --weights FILE."
        )
    named = jobs.find(job) if job else None
    recorded_job = recorded.trusted["job"] if recorded.trusted else DEMO if recorded.public["is_demo"] else None
    cure = f"hogwild {command} {shlex.quote(str(name))} --job JOB"
    if named is None:
        if recorded_job is None:
            raise jobs.UsageError(f"you have no record of the run in {folder}. If you have its job, name it: {cure}")
        if os.path.isabs(recorded_job) and not os.path.exists(recorded_job):
            raise jobs.UsageError(f"the run's job, {recorded_job!r:.300}, is gone. Say where it is now: --job JOB")
        if recorded.trusted and recorded_job != DEMO and is_in_copy(recorded.trusted, folder):
            raise jobs.UsageError(
                f"this run was started in {recorded.trusted['folder']}, and now lies in a copy of that folder. "
                f"Enter the one whose data you mean, and name its job: {cure}"
            )
        named = Path(recorded_job) if os.path.isabs(recorded_job) else recorded_job
    from_folder = {"run_dir": name, "resume": True} if command == "resume" else {"weights": folder}
    invocation = Invocation(named, words, from_folder | options).completed_from(folder)
    return replace(invocation, job=jobs.find(str(named)))  # a module is found from the folder that the run began in


def _complain(message: str, exit_code: int) -> int:
    tell(f"hogwild: {message}")
    return exit_code
