"""Lets multiprocessing's resource tracker outlive a child, so that it can remove what the child has named."""

import subprocess
from collections.abc import Sequence
from multiprocessing import util

_trackers: list[subprocess.Popen] = []


def start_trackers_outside_group() -> None:
    """A child's whole process group is killed when it ends. A tracker in it would leave semaphores in /dev/shm.

    A `DataLoader`'s processes need them unless they are forked, and from Python 3.14 on that is not the default.
    The tracker exits by itself when the last process that uses it is gone.
    """
    spawn = util.spawnv_passfds

    def spawn_outside(path: bytes, args: Sequence, passfds: Sequence[int]) -> int:
        if "multiprocessing.resource_tracker" not in str(args[-1]):
            return spawn(path, args, passfds)
        # Without its output, which would call the cleaning up a leak.
        quiet = subprocess.DEVNULL
        _trackers.append(subprocess.Popen(args, pass_fds=passfds, process_group=0, stdout=quiet, stderr=quiet))
        return _trackers[-1].pid

    util.spawnv_passfds = spawn_outside  # type: ignore[assignment]
