"""What a command was asked to run, completed by what a run's `run.json` has recorded."""

import os
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hogwild.checkpoint.record import RECORD, Command, read_command
from hogwild.cli import flags, trust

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

    def completed_from(self, run_dir: Path, any_job: bool = True) -> "Invocation":
        """Also enters the folder that the run was started in, if this user started it."""
        command = read_command(run_dir.expanduser())
        if command is None or not (any_job or Path(command["job"]).name == Path(self.job).name):
            return self
        self._refuse_missing_credentials(command)
        unknown = command["options"].keys() - flags.RECORDED_OPTIONS
        if unknown:
            raise ValueError(
                f"{run_dir / RECORD} is damaged: {min(unknown)!r} is no flag. Delete it, and give all flags."
            )
        options = dict(self.options)
        folder = command["folder"]
        # Python imports from the working folder, so a stranger's record must not choose it.
        if trust.is_remembered(command) and os.path.isdir(folder) and not self.typed_in.samefile(folder):
            for name in _PATHS:
                if options.get(name):
                    options[name] = self.typed_in / Path(options[name]).expanduser()
            os.chdir(folder)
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

    def _refuse_missing_credentials(self, command: Command) -> None:
        typed = {word.partition("=")[0].replace("_", "-") for word in self.flags}
        for flag in command.get("withheld", []):
            if flag.replace("_", "-") not in typed:
                raise ValueError(f"the run was started with {flag}, which {RECORD} does not keep. Give it again.")
