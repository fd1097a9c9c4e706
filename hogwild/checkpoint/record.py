"""How a run was started: `run.json`, and the user's private record. Both are read before torch is imported."""

import hashlib
import json
import math
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from hogwild import __version__
from hogwild.checkpoint import private
from hogwild.checkpoint.atomic import replacing
from hogwild.runtime.console import tell

if TYPE_CHECKING:
    from hogwild.config import TrainConfig

RECORD = "run.json"
DEMO = "hogwild.demo"
PLAIN_TYPES = (bool, int, float, str, type(None))
_LARGEST_BYTES = 1 << 24
_PATHS = ("run_dir", "warm_start")


class Command(TypedDict):
    """Only the private record has it."""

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
    run_dir: NotRequired[str]
    names: NotRequired[list[str]]
    """Of the job's flags that were given."""
    withheld: NotRequired[list[str]]
    """The flags that release 0.3.0 took for credentials and did not record."""


class PublicCommand(TypedDict):
    """What `run.json` says of the command."""

    is_demo: bool
    names: list[str]
    options: dict[str, object]
    seed: int


@dataclass(frozen=True)
class Started:
    """The command that started a run, as far as it is known."""

    public: PublicCommand
    trusted: Command | None
    """None unless this user gave it."""
    foreign_flags: list[str] | None = None
    """Those in a `run.json` of an earlier release. They are only shown, and never used."""


@dataclass(frozen=True)
class RunRecord:
    options: dict[str, object]
    settings: list[dict]
    command: Command | None
    """None for a run that a script started."""

    @classmethod
    def of(cls, config: "TrainConfig", seed: int, command: Command | None, batching: dict[str, object]) -> "RunRecord":
        given = {field.name: getattr(config, field.name) for field in fields(config)}
        given |= {"seed": seed, "device": str(config.device), "compile": config.compile, **batching}
        given["threads"] = None if config.most_cpus else config.threads
        options = {name: value for name, value in given.items() if isinstance(value, PLAIN_TYPES)}
        return cls(_without_paths(options), config.settings, command)

    def write(self, run_dir: Path, resumes: bool) -> None:
        """A script that resumes a command's run keeps the command."""
        started = Started(_public_part(self.command), self.command) if self.command else None
        run_id = private.new_id()
        with suppress(ValueError):
            started = started or (read_command(run_dir) if resumes else None)
            earlier_id = _read(run_dir).get("id")
            if private.read(earlier_id).get("run_dir") == str(run_dir):  # a copy must not replace the original's
                run_id = str(earlier_id)
        options = dict(self.options)
        if self.settings:
            options["members"] = with_text_as(lambda text: "(text)", self.settings)
        settings = with_text_as(str, self.settings)
        if (started and started.trusted) or settings != options.get("members", []):
            _write_private(
                run_id, {"run_dir": str(run_dir), "command": started and started.trusted, "settings": settings}
            )
        versions = {"hogwild": __version__, "python": platform.python_version()}
        versions |= {name: str(sys.modules[name].__version__) for name in ("torch", "numpy")}
        content = {"id": run_id, "command": started and started.public, "options": options, "versions": versions}
        with replacing(run_dir / RECORD) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")


def with_text_as(replace: Callable[[str], str], value: object) -> Any:
    """Settings in a form that JSON can hold."""
    if isinstance(value, dict):
        return {name: with_text_as(replace, part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [with_text_as(replace, part) for part in value]
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    return replace(value) if isinstance(value, str) else value


def digest_of(text: str) -> str:
    """Long enough to show that a text has changed, and too short to single out a password."""
    return f"(text {hashlib.blake2s(text.encode(errors='backslashreplace'), digest_size=3).hexdigest()})"


def read_command(run_dir: Path) -> Started | None:
    """None if the folder has no record, or a script started its run."""
    try:
        record = _read(run_dir)
        command = record["command"] if record else None
        if command is None:
            return None
        if "job" not in command:
            _check(command, {"is_demo": bool, "names": list, "options": dict, "seed": int})
            command["options"] = _without_paths(command["options"])
            return Started(command, private.read(record.get("id")).get("command"))
        _check(command, {"job": str, "folder": str, "flags": list, "values": dict, "options": dict, "seed": int})
        names = [word.partition("=")[0] for word in command["flags"] if word.startswith("--")]
        trusted = command if private.has_mark(command) else None
        public = _public_part(command) | {"names": names + command.get("withheld", [])}
        return Started(public, trusted, None if trusted else command["flags"])  # type: ignore[arg-type]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{run_dir / RECORD} is damaged ({error!r:.200}). Delete it, and give the job and all its flags."
        ) from None


def read_settings(run_dir: Path) -> list[dict]:
    """Those of a sweep's members. A record that lacks them or is damaged gives none, as they only label a plot."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = _read(run_dir)
        return list(map(dict, private.read(record.get("id")).get("settings") or record["options"]["members"]))
    return []


def _read(run_dir: Path) -> dict[str, Any]:
    path = run_dir / RECORD
    if not path.is_file():
        return {}
    if path.stat().st_size > _LARGEST_BYTES:
        raise ValueError(f"it has over {_LARGEST_BYTES >> 20} MB")
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None


def _write_private(run_id: str, content: dict[str, Any]) -> None:
    try:
        private.write(run_id, content)
    except (OSError, RuntimeError) as error:
        if content["command"]:
            tell(f"hogwild: the flags could not be recorded ({error}). To resume, give the job and its flags again.")


def _public_part(command: Command) -> PublicCommand:
    options = _without_paths(command["options"])
    return PublicCommand(
        is_demo=command["job"] == DEMO, names=command.get("names", []), options=options, seed=command["seed"]
    )


def _without_paths(options: dict[str, Any]) -> dict[str, object]:
    return {name: value for name, value in options.items() if name not in _PATHS}


def _check(command: dict, kinds: dict[str, type]) -> None:
    for key, kind in kinds.items():
        if type(command[key]) is not kind:
            raise TypeError(f"`{key}` is no {kind.__name__}")
    words = [word for key in ("flags", "names", "withheld") for word in command.get(key, [])]
    if not all(type(word) is str for word in words):
        raise TypeError("a flag is not text")
    values = [*command.get("values", {}).values(), *command["options"].values()]
    if not all(type(value) in PLAIN_TYPES for value in values):
        raise TypeError("a value is not plain")
    if not 0 <= command["seed"] < 2**63:
        raise ValueError("`seed` is out of range")
