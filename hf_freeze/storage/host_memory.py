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

    limit: str
    unevictable: tuple[str, ...]  # lines of memory.stat


# By the controller that a line of the membership file names. Version 2 names none.
_FILES = {
    "": _GroupFiles("memory.max", ("anon", "shmem")),
    "memory": _GroupFiles("memory.limit_in_bytes", ("total_rss", "total_shmem")),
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
            if limit := _limit_of(GROUPS / controller / group, _FILES[controller]):
                yield limit


def _limit_of(folder: Path, files: _GroupFiles) -> _Limit | None:
    """None if the group is not visible here, or has no limit."""
    try:
        limit = int((folder / files.limit).read_text())
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return _Limit(limit, sum(int(statistics.get(kind, 0)) for kind in files.unevictable))
    except (OSError, ValueError):
        return None
