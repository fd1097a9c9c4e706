"""`python -m hogwild`. Nothing here imports torch before the flags are known to be right."""

import argparse
import gc
import importlib
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from hogwild.cli import flags, jobs
from hogwild.errors import WorkerError
from hogwild.runtime.console import tell
from hogwild.runtime.process.interrupts import Interrupts
from hogwild.runtime.process.launcher import fork_server
from hogwild.worker import WORKER_MODULES

FAILED, USAGE, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return _complain("interrupted", INTERRUPTED)
    except jobs.UsageError as error:
        return _complain(f"error: {error}", USAGE)
    except (WorkerError, jobs.CommandError) as error:
        return _complain(f"error: {error}", FAILED)


def _run(argv: list[str]) -> int:
    parser, commands = flags.parsers()
    known, rest = parser.parse_known_args(argv)
    options = vars(known)
    command = options.pop("command")
    if command == "plot":
        parser.parse_args(argv)  # it has no job to take the rest
        importlib.import_module("hogwild.cli.plot").run(**options)
        return 0
    name = rest.pop(0) if rest and not rest[0].startswith("-") else None
    if options.pop("help", False):
        commands[command].print_help()
        if name:
            print(f"\nThe flags of {name}:\n", flush=True)
            jobs.call(jobs.find(name), ["--help"], {})
        return 0
    _check(commands[command], command, options)
    job = jobs.find(name or jobs.DEMO)
    with ExitStack() as stack:
        if command != "evaluate" and options.get("workers") != 0:
            # The workers' torch loads beside ours.
            stack.enter_context(fork_server(options.get("threads", 1), WORKER_MODULES))
        gc.disable()  # importing torch makes a million objects and no garbage
        with Interrupts():  # torch can swallow a Ctrl-C while it imports NumPy, and leave that half loaded
            module = importlib.import_module(f"hogwild.cli.{command}")
        gc.freeze()
        gc.enable()
        module.run(job, rest, options)
    return 0


def _check(parser: argparse.ArgumentParser, command: str, options: dict) -> None:
    if command == "evaluate" and "weights" not in options:
        parser.error("--weights FILE is required")
    if command == "evaluate" and not options["weights"].is_file():
        parser.error(f"--weights: {options['weights']} is not a file. Give a run's model.pt, best.pt or checkpoint.pt.")


def _complain(message: str, exit_code: int) -> int:
    tell(f"hogwild: {message}")
    return exit_code
