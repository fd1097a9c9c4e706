"""`run.json`: how a run was started. It is read before torch is imported."""

import json
import os
import platform
import sys
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from hogwild import __version__

if TYPE_CHECKING:
    from hogwild.config import TrainConfig

RECORD = "run.json"
PLAIN_TYPES = (bool, int, float, str, type(None))


class Command(TypedDict):
    job: str
    """The absolute path of a file, or a module's name."""
    folder: str
    """The working folder, from which the job finds its data."""
    flags: list[str]
    """The job's own, as they were typed."""
    values: dict[str, object]
    """Those of the job's parameters that are plain, with its defaults."""
    options: dict[str, object]
    """The options of `train` that were given as flags."""
    seed: int
    """That of the global generators while the job was loaded."""


class Record(TypedDict):
    command: Command | None
    """None for a run that a script started."""
    options: dict[str, object]
    versions: dict[str, str]


def run_record(config: "TrainConfig", seed: int, command: Command | None) -> Record:
    given = {each.name: getattr(config, each.name) for each in fields(config)} | {
        "seed": seed,
        "device": str(config.device),
    }
    options = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in given.items()
        if isinstance(value, (*PLAIN_TYPES, os.PathLike))
    }
    versions = {"hogwild": __version__, "python": platform.python_version()}
    versions |= {name: str(sys.modules[name].__version__) for name in ("torch", "numpy")}
    return {"command": command, "options": options, "versions": versions}


def read_command(run_dir: Path) -> Command | None:
    """None if the folder has no record, or a script started its run."""
    if not (path := run_dir / RECORD).is_file():
        return None
    try:
        command = json.loads(path.read_text(encoding="utf-8-sig"))["command"]
        if command is not None and (missing := Command.__required_keys__ - command.keys()):
            raise KeyError(*missing)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Delete it, and give the job and all its flags.") from None
    return command
