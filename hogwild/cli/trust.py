"""Which records this user's own commands have written. Any other `run.json` may name any code."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from hogwild.checkpoint.record import Command


def remember(command: Command) -> None:
    """Where that fails, the job has to be named again."""
    with suppress(OSError, RuntimeError):
        mark = _mark_of(command)
        mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        mark.touch()


def is_remembered(command: Command) -> bool:
    try:
        return _mark_of(command).stat().st_uid == os.getuid()
    except (OSError, RuntimeError):
        return False


def _mark_of(command: Command) -> Path:
    """The command holds a random seed, so it stands for one run, wherever its folder is moved."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "hogwild/runs" / hashlib.sha256(json.dumps(command, sort_keys=True).encode()).hexdigest()
