"""The memory and cores that this process may really use, which in a container or a batch job are not the machine's."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


@cache
def host_memory() -> int:
    """The bytes to plan around: the least of the machine's memory, its cgroups' limits and `ulimit -v`.

    It is worked out once, so that sizes which follow from it stay the same throughout a process.
    """
    return min(psutil.virtual_memory().total, *_cgroup_limits(), _address_space())


def usable_cores() -> int:
    """The cores that this process may be scheduled on."""
    return os.process_cpu_count() or 1


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroups and of their ancestors, in version 1 and 2 alike."""
    memberships = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.is_file() else []
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers:
            mount, limit_file = CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            mount, limit_file = CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        for level in [group, *group.parents]:
            with suppress(OSError, ValueError):  # a container hides some levels, and "max" means no limit
                yield int((mount / level / limit_file).read_text())


def _address_space() -> int:
    """What `ulimit -v` leaves. PyTorch's libraries alone map gigabytes, so what is mapped already is taken off."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return sys.maxsize
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return sys.maxsize if limit == psutil.RLIM_INFINITY else max(limit - process.memory_info().vms, 0)
