"""The host's memory, within the limits of a container."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from ..engines import ranks

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Pinned pages cannot be evicted, so the data loader and the saves must still find room.
PINNABLE_SHARE = 0.7


class _GroupFiles(NamedTuple):
    """What one version of control groups calls things."""

    limits: tuple[str, ...]  # above memory.high a process is throttled, and above the others killed
    unevictable: tuple[str, ...]  # lines of memory.stat


# By the controller that a line of the membership file names. Version 2 names none.
_FILES = {
    "": _GroupFiles(("memory.max", "memory.high"), ("anon", "shmem")),
    "memory": _GroupFiles(("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
}


class _Limit(NamedTuple):
    limit: int
    used: int  # by what cannot be evicted


def total() -> int:
    """The bytes that this machine or container has."""
    limits = [group.limit for group in _limits()]
    return min([int(psutil.virtual_memory().total), *limits])


def room() -> int:
    """This process's share of the bytes that are free, or hold only cached files."""
    free_in_groups = [group.limit - group.used for group in _limits()]
    free = min([int(psutil.virtual_memory().available), *free_in_groups])
    return free // min(ranks.local_world_size(), ranks.world_size())


def room_to_pin(free: float, reserved: float) -> float:
    """How many of so many free bytes may go to pinned weights, if `reserved` bytes are for waiting activations."""
    return max(0, PINNABLE_SHARE * free - reserved)


def _limits() -> Iterator[_Limit]:
    """Yield the limit of each control group that this process is in, and of each group above those."""
    if not MEMBERSHIP.exists():
        return
    for line in MEMBERSHIP.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        own_group = Path(path.lstrip("/"))
        for group in (own_group, *own_group.parents):
            files = _FILES[controller]
            for name in files.limits:
                if limit := _read_limit(GROUPS / controller / group / name, files.unevictable):
                    yield limit


def _read_limit(path: Path, unevictable: tuple[str, ...]) -> _Limit | None:
    """Read one limit of a group. None if the group is not visible here, or does not set that limit."""
    try:
        limit = int(path.read_text())
        statistics = dict(line.split() for line in path.with_name("memory.stat").read_text().splitlines())
        return _Limit(limit, sum(int(statistics.get(kind, 0)) for kind in unevictable))
    except (OSError, ValueError):
        return None
