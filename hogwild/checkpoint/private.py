"""The user's private records. They hold what was typed for a run, since its folder may be passed around."""

import functools
import hashlib
import hmac
import json
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

_ID = re.compile("[0-9a-f]{32}")


def new_id() -> str:
    return secrets.token_hex(16)


def write(run_id: str, content: dict[str, Any]) -> None:
    """Raises OSError or, without a home folder, RuntimeError."""
    _write(_folder() / "runs" / f"{run_id}.json", json.dumps(content).encode(), replace=True)


def read(run_id: object) -> dict[str, Any]:
    """Empty for a run of someone else's."""
    if isinstance(run_id, str) and _ID.fullmatch(run_id):
        with suppress(OSError, RuntimeError, ValueError):
            return dict(json.loads(_read_own(_folder() / "runs" / f"{run_id}.json")))
    return {}


def has_mark(command: object) -> bool:
    """Release 0.3.0 kept the command in the run's folder, and only its digest here."""
    name = hashlib.sha256(json.dumps(command, sort_keys=True).encode()).hexdigest()
    with suppress(OSError, RuntimeError):
        return _read_own(_folder() / "runs" / name) == b""
    return False


def signature(content: bytes) -> bytes:
    """Shows later that this user has written it. It is empty where no key can be kept."""
    with suppress(OSError, RuntimeError):
        return hmac.digest(_key(_folder() / "key"), content, "sha256")
    return b""


@functools.cache
def _key(path: Path) -> bytes:
    if not path.exists():
        with suppress(FileExistsError):  # another process was faster
            _write(path, secrets.token_bytes(32), replace=False)
    return _read_own(path)


def _folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "hogwild"


def _read_own(path: Path) -> bytes:
    if path.stat().st_uid != os.getuid():
        raise PermissionError(f"{path} is another user's")
    return path.read_bytes()


def _write(path: Path, content: bytes, replace: bool) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_name(f".{new_id()}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            partial.replace(path)
        else:
            path.hardlink_to(partial)
    finally:
        partial.unlink(missing_ok=True)
