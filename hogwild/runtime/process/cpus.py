"""How many CPUs and how much memory this process may use."""

import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def available_cpus() -> int:
    """The smaller of the affinity mask and the container's CPU quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(count, cgroup_quota())))


def busy_cpus(seconds: float = 0.3) -> float:
    """How many of our CPUs others use while we sleep. 0 where the system does not say."""
    allowed = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)} if hasattr(os, "sched_getaffinity") else set()

    def ticks() -> tuple[int, int]:
        lines = map(str.split, _read(Path("/proc/stat")).splitlines())
        rows = [list(map(int, line[1:9])) for line in lines if line[0] in allowed]
        return sum(map(sum, rows)), sum(row[3] + row[4] for row in rows)

    total, idle = ticks()
    time.sleep(seconds)
    later_total, later_idle = ticks()
    free = len(allowed) * (later_idle - idle) / (later_total - total) if later_total > total else math.inf
    return max(0.0, available_cpus() - free)


def available_memory(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """Bytes that could still be had, swap included. Infinity where the system does not say."""
    fields = dict(line.split()[:2] for line in _read(Path("/proc/meminfo")).splitlines())
    free = 1024 * (float(fields.get("MemAvailable:", math.inf)) + float(fields.get("SwapFree:", 0)))
    for folder in _cgroups("memory", root, membership):
        statistics = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = _read(folder / limit_file).strip()
            if limit.isdigit():
                # Cached files count as used, but the system gives that memory up when it is needed.
                cached = sum(int(statistics.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
                used = int(_read(folder / usage_file) or 0) - cached
                free = min(free, max(0, int(limit) - used))
    return free


def cgroup_quota(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The tightest quota, in CPUs, on this process's cgroup or an ancestor; infinity if there is none."""
    quota = math.inf
    for folder in _cgroups("cpu", root, membership):
        version_1 = _read(folder / "cpu.cfs_quota_us") + " " + _read(folder / "cpu.cfs_period_us")
        fields = (_read(folder / "cpu.max") or version_1).split()
        if len(fields) == 2 and fields[0].isdigit():
            quota = min(quota, int(fields[0]) / int(fields[1]))
    return quota


def _cgroups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Version 1 may mount its controllers in another order than it lists them, as in cpu,cpuacct.
        mounts = (
            [folder for folder in root.glob("*") if controller in folder.name.split(",")] if controllers else [root]
        )
        leaf = Path(group.lstrip("/"))
        yield from (mount / part for mount in mounts for part in (leaf, *leaf.parents))


def _read(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
