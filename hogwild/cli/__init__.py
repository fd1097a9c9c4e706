"""`python -m hogwild`. Nothing here imports torch before the flags are known to be right."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hogwild.checkpoint.record import RECORD, read_command
from hogwild.cli import flags, jobs
from hogwild.cli.invocation import Invocation
from hogwild.errors import WorkerError
from hogwild.runtime.console import tell
from hogwild.runtime.process.interrupts import Interrupts
from hogwild.runtime.process.launcher import fork_server
from hogwild.worker import WORKER_MODULES

FAILED, USAGE, INTERRUPTED = 1, 2, 130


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
    parser, _ = flags.parsers(with_later_flags=False)
    known, rest = parser.parse_known_args(argv)
    options = vars(known)
    command = options.pop("command")
    if command == "plot":
        parser.parse_args(argv)  # it has no job to take the rest
        importlib.import_module("hogwild.cli.plot").run(**options)
        return 0
    leading = flags.count_leading(rest)  # a job's own flags come after its name
    options |= flags.take_later_flags(rest[:leading], flags.LATER_FLAGS)[0]
    name = rest.pop(leading) if len(rest) > leading and not rest[leading].startswith("-") else None
    if options.pop("help", False):
        flags.parsers()[1][command].print_help()
        if name and command != "resume":
            print(f"\nThe flags of {name}:\n", flush=True)
            jobs.call(jobs.find(name), ["--help"], {})
        return 0
    with jobs.explained():
        invocation = _invocation(command, name, rest[leading:], options)
    command, options = "train" if command == "resume" else command, invocation.options
    with ExitStack() as stack:
        if command != "evaluate" and options.get("workers") != 0:
            # The workers' torch loads beside ours.
            stack.enter_context(fork_server(options.get("threads", 1), WORKER_MODULES))
        gc.disable()  # importing torch makes a million objects and no garbage
        with Interrupts():  # torch can swallow a Ctrl-C while it imports NumPy, and leave that half loaded
            module = importlib.import_module(f"hogwild.cli.{command}")
        gc.freeze()
        gc.enable()
        module.run(invocation)
    return 0


def _invocation(command: str, name: str | None, words: list[str], options: dict) -> Invocation:
    folder = Path(name or "").expanduser()
    is_run = name is not None and (folder / RECORD).is_file() and not (folder / "job.py").exists()
    if command == "resume" or (command == "evaluate" and is_run):
        if not (name and (recorded := read_command(folder))):
            raise jobs.UsageError(
                f"{name or 'RUN_DIR'} must be the folder of a run that `hogwild train` started, with its {RECORD}. "
                "For another run, name the job: train JOB --run-dir DIR --resume, or evaluate JOB --weights FILE."
            )
        files = [folder / each for each in ("best.pt", "model.pt", "checkpoint.pt")]
        weights = next(filter(Path.is_file, files), files[-1])
        own = {"run_dir": name, "resume": True} if command == "resume" else {"weights": weights}
        invocation = Invocation(recorded["job"], words, own | options).completed_from(folder)
        invocation = replace(invocation, job=jobs.find(recorded["job"]))
    else:
        invocation = Invocation(jobs.find(name or jobs.DEMO), words, options)
        if command == "evaluate" and "weights" not in options:
            raise jobs.UsageError("give a run's folder, or a job and --weights FILE.")
        if command == "evaluate" or (options.get("resume") and "run_dir" in options):
            folder = options["weights"].parent if command == "evaluate" else Path(options["run_dir"])
            invocation = invocation.completed_from(folder)
    if command == "evaluate" and not (path := invocation.options["weights"]).is_file():
        raise jobs.UsageError(f"{path} is not a file. Give --weights a run's model.pt, best.pt or checkpoint.pt.")
    return invocation


def _complain(message: str, exit_code: int) -> int:
    tell(f"hogwild: {message}")
    return exit_code
