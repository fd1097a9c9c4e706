"""What a command was asked to run, completed by the user's own record of a run."""

import os
import random
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hogwild.checkpoint.record import RECORD, Command, Started, read_command
from hogwild.cli import flags
from hogwild.runtime.console import printable, tell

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
        """For a job that the user has named as that of this run. It may enter the folder that the run began in."""
        started = read_command(run_dir.expanduser())
        if started is None:
            return self
        trusted = started.trusted
        missing = self._not_typed(trusted.get("withheld", []) if trusted else started.public["names"])
        if missing:
            raise ValueError(f"{_unknown_flags(started, missing)} Give them again, or their defaults.")
        recorded = trusted["options"] if trusted else {} if "weights" in self.options else started.public["options"]
        unknown = recorded.keys() - flags.RECORDED_OPTIONS
        if unknown:
            raise ValueError(
                f"{run_dir / RECORD} is damaged: {min(unknown)!r} is no flag. Delete it, and give all flags."
            )
        options = self._enter_folder(trusted, run_dir) if trusted else self.options
        overruled = {"maximize", "minimize"} if options.keys() & {"maximize", "minimize"} else set()
        return replace(
            self,
            options={name: value for name, value in recorded.items() if name not in overruled} | options,
            seed=started.public["seed"],
            recorded_flags=trusted["flags"] if trusted else [],
            recorded_values=trusted["values"] if trusted else {},
            has_record=True,
        )

    def completed_if_same_job(self, run_dir: Path) -> "Invocation":
        """For weights that may be of any job."""
        started = read_command(run_dir.expanduser())
        if started is None:
            return self
        if started.trusted and _is_same_job(started.trusted["job"], self.job):
            return self.completed_from(run_dir)
        missing = self._not_typed(started.public["names"])
        if missing:
            tell(f"hogwild: {_unknown_flags(started, missing)} The job takes its defaults.")
        return replace(self, seed=started.public["seed"])

    def _not_typed(self, names: Iterable[str]) -> list[str]:
        typed = set(map(flags.parameter_of, self.flags))
        return [name for name in dict.fromkeys(names) if flags.parameter_of(name) not in typed]

    def _enter_folder(self, command: Command, run_dir: Path) -> dict[str, Any]:
        """Returns the options, with their paths as they are from there. Another job runs where it was named."""
        options = dict(self.options)
        folder = command["folder"]
        has_moved = os.path.isabs(command["job"]) and not os.path.exists(command["job"])
        is_same_file = isinstance(self.job, Path) and _is_same_job(command["job"], self.job)
        is_its_job = has_moved or _is_same_job(command["job"], self.job)
        if not is_its_job or not os.path.isdir(folder) or self.typed_in.samefile(folder):
            return options
        if is_in_copy(command, run_dir) and not (is_same_file and self.job.is_relative_to(folder)):  # type: ignore[union-attr]
            return options
        for name in _PATHS:
            if options.get(name):
                options[name] = self.typed_in / Path(options[name]).expanduser()
        os.chdir(folder)
        return options


def is_in_copy(command: Command, run_dir: Path) -> bool:
    """Whether the run's folder has been copied together with the project that it was started in."""
    project = Path(command["folder"])
    run_dir = run_dir.expanduser().resolve()
    first_run_dir = Path(command.get("run_dir", "/"))
    if run_dir == first_run_dir or not project.is_dir():
        return False
    job = Path(command["job"])
    if job.is_relative_to(project):
        parts = [job]
    else:
        parts = [entry for entry in project.iterdir() if not first_run_dir.is_relative_to(entry)]
    others = [folder for folder in run_dir.parents if not project.is_relative_to(folder)]
    return any((folder / part.relative_to(project)).exists() for folder in others for part in parts)


def _is_same_job(recorded: str, job: Path | str) -> bool:
    if isinstance(job, str):
        return recorded == job
    return os.path.isabs(recorded) and os.path.exists(recorded) and job.samefile(recorded)


def _unknown_flags(started: Started, missing: list[str]) -> str:
    shown = shlex.join(started.foreign_flags) if started.foreign_flags else ", ".join(missing)
    return f"the run was started with {printable(shown):.500}, but you have no record of those flags for this job."
