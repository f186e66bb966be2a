"""How many CPUs this process may use. `os.cpu_count()` gives the host's, even in a container."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    """Return the least of the CPU affinity and the cgroups' quotas, rounded up."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    quotas = (_quota(directory) for directory in _cgroup_directories())
    return math.ceil(min([len(os.sched_getaffinity(0)), *quotas]))


def _cgroup_directories() -> Iterator[Path]:
    """Yield this process's cgroups and their ancestors, since a quota on any of them applies."""
    for line in _read(MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 has one hierarchy, which names no controllers.
        if not controllers or "cpu" in controllers.split(","):
            root = CGROUPS / "cpu" if controllers else CGROUPS
            own = Path(path.lstrip("/"))
            yield from (root / each for each in (own, *own.parents))


def _quota(directory: Path) -> float:
    """Return the CPUs that one cgroup allows, which is infinite if it sets no quota."""
    fields = _read(directory / "cpu.max").split() or [
        _read(directory / "cpu.cfs_quota_us"),
        _read(directory / "cpu.cfs_period_us"),
    ]
    # No quota is written as "max" in version 2, and as "-1" in version 1.
    if not all(field.isdigit() for field in fields):
        return math.inf
    quota, period = map(int, fields)
    return quota / period


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        # A container sees only some of its cgroups, and each has the files of only one version.
        return ""
