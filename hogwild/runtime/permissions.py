"""Code is loaded only from a cache that no other user can write to."""

import os
import stat
from pathlib import Path


def writable_by_others(path: Path) -> Path | None:
    """The file or folder, on the way to this one, through which another user could put something there."""
    real = path.resolve()
    for part in [real, *real.parents]:
        if not part.exists():
            continue
        status = part.stat()
        is_open = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid())
        is_sticky_parent = part != real and status.st_mode & stat.S_ISVTX  # as /tmp: others cannot replace our entries
        if status.st_uid not in (0, os.geteuid()) or (is_open and not is_sticky_parent):
            return part
    return None
