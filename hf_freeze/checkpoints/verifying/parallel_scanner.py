"""Scanning the tensors of one save: each once, on several threads, and on all the ranks of a machine."""

import os
import socket
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ..files.stored_tensors import Damaged, StoredTensor
from ..files.tensor_reader import read_weight_file
from ..files.torch_file import read_state_file
from .tensor_pass import Progress, Scanned, scan

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 8  # no disk keeps more busy


def on_threads(job: Callable[[Item], Result], items: Iterable[Item], processes: int = 1) -> list[Result]:
    """Map `job` over `items` on threads, sharing the machine's cores among `processes` processes."""
    threads = min(_MOST_THREADS, _usable_cores() // processes)
    pool = ThreadPoolExecutor(max(1, threads))
    try:
        return list(pool.map(job, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Scanner:
    """Scans stored tensors and remembers the results, so that each is read only once.

    Make a new one for each save: it takes a file with the same inode and modification time to be unchanged.
    """

    def __init__(self, with_sums: bool = False) -> None:
        self.with_sums = with_sums
        self._results: dict[Hashable, Scanned] = {}

    def scan(
        self,
        tensors: Sequence[StoredTensor],
        is_state: bool = False,
        advance: Progress | None = None,
        processes: int = 1,
    ) -> list[Scanned]:
        """Return the scan of each tensor, reading those not seen before. Training state gets no BitSums."""
        paths = {tensor.path for tensor in tensors}
        statuses = {path: path.stat() for path in paths}
        with_sums = self.with_sums and not is_state

        def scan_once(tensor: StoredTensor) -> Scanned:
            key = _identity(tensor, statuses[tensor.path])
            if key not in self._results:
                self._results[key] = scan(tensor, with_sums, advance)
            return replace(self._results[key], tensor=tensor)

        return on_threads(scan_once, tensors, processes)

    def scan_across_ranks(self, files: Callable[[], list[Path]], is_needed: bool) -> None:
        """Split the scanning of `files()` among the ranks of each machine, and give each rank their results.

        All ranks must call it. A machine scans nothing unless one of its ranks passes `is_needed`.
        """
        from ...engines import ranks

        if ranks.world_size() == 1:
            return
        this_host = socket.gethostname()
        local_ranks = []
        is_needed_here = False
        for rank, (host, needs, results) in enumerate(ranks.gather((this_host, is_needed, self._results))):
            if host == this_host:
                local_ranks.append(rank)
                is_needed_here = is_needed_here or needs
                self._results = self._results | results

        def scan_own_share() -> None:
            if is_needed_here and len(local_ranks) > 1:
                self._scan_share(files(), local_ranks.index(ranks.rank()), len(local_ranks))

        ranks.run_without_timeout(scan_own_share)
        for rank, results in enumerate(ranks.gather(self._results)):
            if rank in local_ranks:
                self._results |= results

    def _scan_share(self, files: list[Path], share: int, n_shares: int) -> None:
        """Deal each file's tensors out into `n_shares`, largest first, and scan share number `share`."""
        for file_index, path in enumerate(files):
            # What cannot be read here is met again by the check itself, which says why.
            with suppress(Damaged, OSError):
                is_state = path.suffix != ".safetensors"
                read = read_state_file if is_state else read_weight_file
                largest_first = sorted(read(path).tensors, key=lambda tensor: -tensor.n_bytes)
                first = (share + file_index) % n_shares  # the ranks take turns at a file's largest tensor
                self.scan(largest_first[first::n_shares], is_state, processes=n_shares)


def _identity(tensor: StoredTensor, status: os.stat_result) -> Hashable:
    """Return a key for a tensor's bytes that is the same through a hard link in another folder."""
    file_id = status.st_ino or tensor.path  # some mounts give every file inode 0
    without_folder = replace(tensor, path=Path(tensor.path.name))
    return file_id, status.st_mtime_ns, without_folder
