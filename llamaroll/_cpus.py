"""Counts the processors that this process may use, within its affinity mask and its container's CPU quota."""

import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

from llamaroll._process import run

_ROOT = Path("/")


def cores() -> int:
    """Returns how many independent jobs, such as compilers, should run at once."""
    return math.ceil(min(len(_allowed()), _quota()))


def threads() -> int:
    """Returns how many threads should decode together.

    Those threads wait for each other at every node of a graph. One that shares a physical core, or that the quota has
    stopped, therefore slows them all.
    """
    return max(1, int(min(_physical(), _quota())))


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _physical() -> int:
    """Efficiency cores do not count, unless the process has no others."""
    if sys.platform == "darwin":
        return int(run("/usr/sbin/sysctl", "-i", "-n", "hw.perflevel0.physicalcpu", "hw.physicalcpu").split()[0])
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _read(_ROOT / "sys/devices/cpu_atom/cpus"))
    efficient = {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}
    folder, fast = _ROOT / "sys/devices/system/cpu", _allowed() - efficient or _allowed()
    return len({_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})


def _quota() -> float:
    """Returns the smallest quota, in processors, of this process's control group and of the groups above it."""
    quotas = [math.inf]
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 of control groups names its controllers, and version 2 does not.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        top, group = _ROOT / "sys/fs/cgroup" / ("cpu" if controllers else ""), PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(ValueError):  # The files are absent, or say "max".
                quota, period = map(int, " ".join(_read(top / folder / file) for file in files).split())
                quotas.append(quota / period)
    return min(quota for quota in quotas if quota > 0)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
