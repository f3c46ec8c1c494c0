"""Scanning the tensors of one save: each once, on several threads, and on all the ranks of a machine."""

import os
import socket
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from .layout import read_weight_file
from .scan import Scanned, scan
from .stored import Damaged, StoredTensor
from .torch_file import read_state_file

T = TypeVar("T")
_MOST_THREADS = 8  # no disk keeps more busy


def on_threads(job: Callable[[Any], T], items: Iterable[Any], processes: int = 1) -> list[T]:
    """With this process's share of the machine's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(max(1, min(_MOST_THREADS, cores // processes)))
    try:
        return list(pool.map(job, items))
    finally:
        pool.shutdown(cancel_futures=True)


class Scanner:
    """Make a new one for each save: it takes a file with the same inode and time to be as it was."""

    def __init__(self, with_sums: bool = False) -> None:
        self.with_sums = with_sums
        self._known: dict[Any, Scanned] = {}

    def scan(
        self,
        tensors: Sequence[StoredTensor],
        is_state: bool = False,
        advance: Callable[[int], Any] | None = None,
        processes: int = 1,
    ) -> list[Scanned]:
        files = {path: path.stat() for path in {tensor.path for tensor in tensors}}

        def once(tensor: StoredTensor) -> Scanned:
            file = files[tensor.path]
            # By inode and not by path, so that a hard link is known too. Some mounts give every file inode 0.
            key = (file.st_ino or tensor.path, file.st_mtime_ns, replace(tensor, path=Path(tensor.path.name)))
            if key not in self._known:
                self._known[key] = scan(tensor, self.with_sums and not is_state, advance)
            return replace(self._known[key], tensor=tensor)

        return on_threads(once, tensors, processes)

    def share_out(self, files: Callable[[], list[Path]], is_needed: bool) -> None:
        """All ranks call it. Those on a machine where the scans are needed take a share each, and hand it over."""
        from ..engines import ranks

        if ranks.world_size() == 1:
            return
        host = socket.gethostname()
        everyone = enumerate(ranks.gather((host, is_needed, self._known)))
        peers = {}
        for rank, (_, needs, known) in (item for item in everyone if item[1][0] == host):
            peers[rank], self._known = needs, self._known | known

        def scan_share() -> None:
            # What cannot be read here is met again by the check itself, which says why.
            for turn, path in enumerate(files() if any(peers.values()) and len(peers) > 1 else ()):
                with suppress(Damaged, OSError):
                    is_state = path.suffix != ".safetensors"
                    tensors = (read_state_file if is_state else read_weight_file)(path).tensors
                    by_size = sorted(tensors, key=lambda tensor: -tensor.n_bytes)
                    first = (list(peers).index(ranks.rank()) + turn) % len(peers)
                    self.scan(by_size[first :: len(peers)], is_state, processes=len(peers))

        ranks.run_without_timeout(scan_share)
        for rank, known in enumerate(ranks.gather(self._known)):
            self._known |= known if rank in peers else {}
