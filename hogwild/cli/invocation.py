"""What a command was asked to run, completed by what a run's `run.json` has recorded."""

import os
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hogwild.checkpoint.record import read_command

_PATHS = ("run_dir", "warm_start", "weights")


@dataclass(frozen=True)
class Invocation:
    job: Path | str
    flags: list[str] = field(default_factory=list)
    """The words that the command's own parser did not take."""
    options: dict[str, Any] = field(default_factory=dict)
    typed_in: Path = field(default_factory=Path.cwd)
    seed: int = field(default_factory=lambda: random.SystemRandom().randrange(2**31))
    """So that a job which splits its data at random makes the same split when it is picked up."""
    recorded_flags: list[str] = field(default_factory=list)
    recorded_values: dict[str, Any] = field(default_factory=dict)
    has_record: bool = False

    def completed_from(self, run_dir: Path) -> "Invocation":
        """Also enters the folder that the run was started in. A record of another job is left aside."""
        command = read_command(run_dir.expanduser())
        if command is None or not _is_same_job(command["job"], self.job):
            return self
        options = dict(self.options)
        if os.path.isdir(command["folder"]) and not self.typed_in.samefile(command["folder"]):
            options |= {name: self.typed_in / Path(options[name]).expanduser() for name in _PATHS if name in options}
            os.chdir(command["folder"])
        overruled = {"maximize", "minimize"} if options.keys() & {"maximize", "minimize"} else set()
        recorded = {name: value for name, value in command["options"].items() if name not in overruled}
        return replace(
            self,
            options=recorded | options,
            seed=command["seed"],
            recorded_flags=command["flags"],
            recorded_values=command["values"],
            has_record=True,
        )


def _is_same_job(recorded: str, job: Path | str) -> bool:
    has_moved = isinstance(job, Path) and not os.path.exists(recorded) and Path(recorded).parts[-2:] == job.parts[-2:]
    return has_moved or os.path.realpath(recorded) == os.path.realpath(job)
