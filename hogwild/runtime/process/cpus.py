"""How many CPUs this process may use."""

import math
import os
from pathlib import Path


def available_cpus() -> int:
    """The smaller of the affinity mask and the container's CPU quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(count, cgroup_quota())))


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest quota, in CPUs, on this process's cgroup or an ancestor; infinity if there is none."""
    quota = math.inf
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        leaf = Path(group.lstrip("/"))
        for folder in (root / controllers / part for part in (leaf, *leaf.parents)):
            version_1 = _read(folder / "cpu.cfs_quota_us") + " " + _read(folder / "cpu.cfs_period_us")
            fields = (_read(folder / "cpu.max") or version_1).split()
            if len(fields) == 2 and fields[0].isdigit():
                quota = min(quota, int(fields[0]) / int(fields[1]))
    return quota


def _read(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
