"""The flags of each command. One that is not given is absent, so that the job's value stands."""

import argparse
import difflib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hogwild import __version__

_JOB = (
    "JOB is a Python file, a folder that holds job.py, or a module name. It defines job(...), which returns "
    "the arguments of hogwild.train. Its typed parameters are flags too: put them after JOB, and list them "
    "with JOB --help. Without JOB, a demo on generated digits is used."
)


def _whole(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def number(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def interval(text: str) -> float | str:
    """`train` checks the words."""
    return text if "epoch" in text.lower() or "step" in text.lower() else number(text)


_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "workers": ("worker processes (default: measured; 0: none, for debuggers)", {"type": _whole(0), "metavar": "N"}),
    "threads": (
        "threads in each worker (default: large steps share the CPUs that get no worker)",
        {"type": _whole(1), "metavar": "N"},
    ),
    "members": ("size of an ensemble (default: workers)", {"type": _whole(1), "metavar": "N"}),
    "batch-size": ("samples in a batch (default: 64)", {"type": _whole(1), "metavar": "N"}),
    "shuffle": ("a new order each epoch (default: on)", _SWITCH),
    "epochs": ("stop after N passes over the data, by all workers together", {"type": _whole(1), "metavar": "N"}),
    "steps": ("stop after N updates", {"type": _whole(1), "metavar": "N"}),
    "seconds": ("stop after S seconds of training", {"type": number, "metavar": "S"}),
    "clip-grad-norm": ("clip each gradient to this norm", {"type": number, "metavar": "X"}),
    "stabilize": ("keep many workers from diverging (default: on)", _SWITCH),
    "tune": ("pick faster layouts and kernels (default: on)", _SWITCH),
    "compile": ("replay the step from the start, or say why not (default: from step 31)", _SWITCH),
    "keep-warm": ("leave the fork server idle for the job's next run (default: off)", _SWITCH),
    "eval-every": (
        'seconds between evaluations, or "epoch", "5 epochs" or "500 steps" (default: 5%% of CPU time)',
        {"type": interval, "metavar": "WHEN"},
    ),
    "patience": ("stop after N evaluations without a better metric", {"type": _whole(1), "metavar": "N"}),
    "scheduler-every": ("when the job's scheduler advances", {"choices": ["step", "epoch", "evaluation"]}),
    "drop-last": ("leave out the short last batch of each epoch (default: off)", _SWITCH),
    "warm-start": ("start from the weights and optimizer state of another run", {"metavar": "DIR", "type": Path}),
    "maximize": ("best.pt is the snapshot with the highest of this metric", {"metavar": "METRIC"}),
    "minimize": ("best.pt is the snapshot with the lowest of this metric", {"metavar": "METRIC"}),
    "run-dir": ("folder for weights, checkpoint and metrics (default: a new one under runs/)", {"metavar": "DIR"}),
    "resume": ("go on from the checkpoint in --run-dir", _SWITCH),
    "restarts": ("how many killed workers may be replaced (default: 0)", {"type": _whole(0), "metavar": "N"}),
    "average-every": ("under torchrun, seconds between averagings", {"type": number, "metavar": "S"}),
    "tensorboard": ("also write TensorBoard events into --run-dir", _SWITCH),
    "seed": ("seed of the weights, the data order and all draws", {"type": int, "metavar": "N"}),
    "device": ("cpu (default) or cuda", {}),
    "progress": ("show a bar and a summary (default: on)", _SWITCH),
}


RECORDED_OPTIONS = {"mode", *(flag.replace("-", "_") for flag in _FLAGS)} - {"run_dir", "resume"}


def parameter_of(word: str) -> str | None:
    """The name that a flag sets."""
    if not word.startswith("--"):
        return None
    return word.partition("=")[0].removeprefix("--").replace("-", "_").removeprefix("no_")


def nearest(word: str, job_parameters: Iterable[str]) -> str | None:
    """The flag that was probably meant, unless this is one of the job's."""
    job_flags = [name.replace("_", "-") for name in job_parameters]
    name = word.partition("=")[0].removeprefix("--").replace("_", "-")
    if (
        not word.startswith("--")
        or "." in name
        or name.removeprefix("no-") in [*job_flags, "help"]
        or name in job_flags
    ):
        return None
    known = [
        *job_flags,
        *_FLAGS,
        "mode",
        "ensemble",
        *(f"no-{flag}" for flag, (_, kind) in _FLAGS.items() if kind is _SWITCH),
    ]
    found = next((f"--{match}" for match in difflib.get_close_matches(name, known, 1, 0.75)), None)
    return None if found == word.partition("=")[0] else found


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser("hogwild", description="Train a PyTorch model on all the cores of a machine.")
    parser.add_argument("--version", action="version", version=f"hogwild {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def job_command(name: str, summary: str, usage: str, shared_flags: Iterable[str]) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary.capitalize()}. {_JOB}",
            usage=f"hogwild {name} {usage} [flags]",
            add_help=False,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        command.add_argument("-h", "--help", action="store_true", help="show this help, and that of JOB")
        if name != "evaluate":
            modes = command.add_mutually_exclusive_group()
            modes.add_argument("--mode", choices=["shared", "independent", "sync"], help="default: shared")
            modes.add_argument(
                "--ensemble", dest="mode", action="store_const", const="independent", help="--mode independent"
            )
        for flag in shared_flags:
            command.add_argument(f"--{flag}", help=_FLAGS[flag][0], **_FLAGS[flag][1])
            if flag == "compile":
                replay = "the same as --compile"
                command.add_argument("--replay", dest=flag, action="store_const", const="replay", help=replay)
        return command

    train = job_command("train", "train a job", "[JOB]", _FLAGS)
    train.add_argument("--no-run-dir", dest="run_dir", action="store_const", const=None, help="save nothing")
    resume = job_command(
        "resume",
        "go on with a run, by its own job and flags",
        "RUN_DIR",
        (flag for flag in _FLAGS if flag not in ("run-dir", "resume")),
    )
    evaluate = job_command("evaluate", "score saved weights", "RUN_DIR | [JOB] --weights FILE", ["seed", "device"])
    for command in (resume, evaluate):
        command.add_argument("--job", metavar="JOB", help="the job of RUN_DIR, if you did not start that run yourself")
    evaluate.add_argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help="a run's model.pt, best.pt or checkpoint.pt (default: the best in RUN_DIR)",
    )
    scale = job_command(
        "scale", "measure how many workers help a job", "[JOB]", ["members", "batch-size", "tune", "seed", "compile"]
    )
    scale.add_argument("--workers", type=_whole(1), metavar="N", help="the most workers to try (default: one a CPU)")
    scale.add_argument("--seconds", type=number, metavar="S", help="time for all trials together (default: 40)")
    plot = commands.add_parser("plot", help="draw runs", description="Draw the loss, metrics and throughput of runs.")
    plot.add_argument("run_dirs", nargs="+", type=Path, metavar="RUN_DIR")
    plot.add_argument("--out", type=Path, metavar="FILE", help="default: plot.png, inside RUN_DIR if there is one only")
    plot.add_argument("--x", choices=["seconds", "steps", "samples"], default="seconds", help="default: seconds")
    return parser, commands.choices
