"""How many cores this process may use. A container sees all of its host's, so its quota has to be read too."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
_MOUNTS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, _quotas())])


def _quotas() -> Iterator[float]:
    """In cores, of this process's group and those above it. In a container, the top one is the container's own."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        is_v1, own = bool(controllers), Path(path.lstrip("/"))
        mount, names = (_MOUNTS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if is_v1 else (_MOUNTS, ["cpu.max"])
        for group in (own, *own.parents):
            with suppress(OSError):  # not every group is visible, or has this controller
                quota, period = (word for name in names for word in (mount / group / name).read_text().split())
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
