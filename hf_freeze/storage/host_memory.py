"""The host's memory, within the limits of a container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ..engines import ranks

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Pinned pages cannot be evicted, so the data loader and the saves must still find room.
PINNABLE_SHARE = 0.7


def total() -> int:
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _limits())])


def room() -> int:
    """This process's share of what is free, or holds only cached files."""
    free = min([int(psutil.virtual_memory().available), *(limit - used for limit, used in _limits())])
    return free // min(ranks.on_this_machine(), ranks.world_size())


def _limits() -> Iterator[tuple[int, int]]:
    """The limit of each control group above this process, with what cannot be evicted from it."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller, "none")
        for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
            with suppress(OSError, ValueError):  # no such group here, or no limit
                limit = int((GROUPS / controller / group / name).read_text())
                used = dict(map(str.split, (GROUPS / controller / group / "memory.stat").read_text().splitlines()))
                kinds = ("total_rss", "total_shmem") if controller else ("anon", "shmem")
                yield limit, sum(int(used.get(kind, 0)) for kind in kinds)
