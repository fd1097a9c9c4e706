"""`run.json`: how a run was started. It is read before torch is imported."""

import json
import os
import platform
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

from hogwild import __version__
from hogwild.checkpoint.credentials import public_settings

if TYPE_CHECKING:
    from hogwild.config import TrainConfig

RECORD = "run.json"
_LARGEST_BYTES = 1 << 24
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
    withheld: NotRequired[list[str]]
    """The flags that held a credential, and so must be typed again."""


class Record(TypedDict):
    command: Command | None
    """None for a run that a script started."""
    options: dict[str, object]
    versions: dict[str, str]


def run_record(config: "TrainConfig", seed: int, command: Command | None, batching: dict[str, object]) -> Record:
    given = {field.name: getattr(config, field.name) for field in fields(config)}
    given |= {"seed": seed, "device": str(config.device), "compile": config.compile.value, **batching}
    options: dict[str, object] = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in given.items()
        if isinstance(value, (*PLAIN_TYPES, os.PathLike))
    }
    if config.settings:
        options["members"] = public_settings(config.settings)
    versions = {"hogwild": __version__, "python": platform.python_version()}
    versions |= {name: str(sys.modules[name].__version__) for name in ("torch", "numpy")}
    return {"command": command, "options": options, "versions": versions}


def read_command(run_dir: Path) -> Command | None:
    """None if the folder has no record, or a script started its run."""
    path = run_dir / RECORD
    if not path.is_file():
        return None
    try:
        if path.stat().st_size > _LARGEST_BYTES:
            raise ValueError(f"it has over {_LARGEST_BYTES >> 20} MB")
        command = json.loads(path.read_text(encoding="utf-8-sig"))["command"]
        if command is not None:
            _check(command)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged ({error!r:.200}). Delete it, and give the job and all its flags."
        ) from None
    return command


def read_settings(run_dir: Path) -> list[dict]:
    """Those of a sweep's members. A record that lacks them or is damaged gives none, as they only label a plot."""
    path = run_dir / RECORD
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if path.stat().st_size <= _LARGEST_BYTES:
            return [dict(own) for own in json.loads(path.read_text(encoding="utf-8-sig"))["options"]["members"]]
    return []


def _check(command: dict) -> None:
    kinds = {"job": str, "folder": str, "flags": list, "values": dict, "options": dict, "seed": int}
    for key, kind in kinds.items():
        if type(command[key]) is not kind:
            raise TypeError(f"`{key}` is no {kind.__name__}")
    if not all(type(word) is str for word in command["flags"] + command.get("withheld", [])):
        raise TypeError("a flag is not text")
    if not all(type(value) in PLAIN_TYPES for value in [*command["values"].values(), *command["options"].values()]):
        raise TypeError("a value is not plain")
    if not 0 <= command["seed"] < 2**63:
        raise ValueError("`seed` is out of range")
