"""How many CPUs this process may use. `os.cpu_count()` gives the host's, even in a container."""

import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from .logs import logger
from .workers import this_process

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")

# The seconds that ECS's metadata endpoint has to answer, and the most bytes that are read from it.
METADATA_TIMEOUT = 2
MAX_METADATA_BYTES = 2**20


def usable_cpus() -> int:
    """Return the least of the CPU affinity, the cgroups' quotas and ECS's limit, rounded up."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    quotas = (_quota(directory) for directory in _cgroup_directories())
    return math.ceil(min([len(os.sched_getaffinity(0)), *quotas, _ecs_task_limit()]))


def own_share_of_cpus() -> int:
    """Return this process's part of `usable_cpus`, which the workers of one run divide up."""
    if worker := this_process.worker:
        return max(1, (usable_cpus() + worker.count - worker.slot) // worker.count)
    return usable_cpus()


def _ecs_task_limit() -> float:
    """Return the CPUs of this ECS task, which is infinite if it has no limit or this is not ECS.

    ECS sets the quota on the task's cgroup, which a container may not see. The figure of the
    container itself is in shares, and limits nothing.
    """
    if not (uri := os.environ.get("ECS_CONTAINER_METADATA_URI_V4")):
        return math.inf
    # This is imported late because every worker imports this module.
    import urllib.error
    import urllib.request

    # The endpoint is on the task's own host, so no proxy applies.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"{uri}/task", timeout=METADATA_TIMEOUT) as response:
            task = json.loads(response.read(MAX_METADATA_BYTES))
        cpus = float((task.get("Limits") or {}).get("CPU") or 0)
    except Exception as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        logger.warning(
            "ECS did not give the task's CPU limit (%s), so there may be too many workers; "
            "give their number",
            type(error).__name__,
        )
        return math.inf
    return cpus if cpus > 0 else math.inf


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
