"""Weights that from_pretrained has left mapped from their files, and reading them without keeping them in memory.

It rests on Linux's /proc. Elsewhere no weight counts as mapped, and each is read from memory.
"""

import bisect
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch.utils.weak import WeakTensorKeyDictionary

from ..findings import Finding, FreezeError, tell

_PAGE, _PAGE_MAP = mmap.PAGESIZE, "/proc/self/pagemap"
_BLOCK_BYTES = 2**24
_spans = WeakTensorKeyDictionary()


class SourceFile:
    """It stays open, so deleting it or renaming another onto it does no harm."""

    def __init__(self, path: str) -> None:
        self.path, self.descriptor = Path(path), os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.spans: weakref.WeakSet[FileSpan] = weakref.WeakSet()
        self._stamp = self._stamp_now()
        self._checking = threading.Lock()

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def is_at(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(path.stat(), os.fstat(self.descriptor))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        done = 0
        while done < len(buffer) and (got := os.preadv(self.descriptor, [buffer[done:]], offset + done)):
            done += got

    def check(self) -> None:
        """Raise if the weights in the file have changed. A new time alone, as after `touch`, does not show that."""
        if self._stamp_now() == self._stamp:
            return
        with self._checking:
            stamp, spans = self._stamp_now(), list(self.spans)
            if stamp == self._stamp:  # another thread has looked
                return
            is_resized = stamp[0] != self._stamp[0]
            if is_resized or not all(span.is_as_first_read() for span in spans):
                raise FreezeError(
                    f"{self.path} has changed since the model was loaded, and streamed weights are read from it. "
                    "Restore the file, load the model again, and resume from the last checkpoint."
                )
            self._stamp = stamp
        if not all(span.has_been_read() for span in spans):
            message = f"{self.path} was touched or written to before all of its streamed weights had been read."
            tell(Finding("source-touched", "warning", message, "If its contents changed, start the run again."))


@dataclass(frozen=True, eq=False)
class FileSpan:
    file: SourceFile
    offset: int
    mapped: torch.Tensor  # its bytes; holding them keeps the address from being used again
    digests: dict[tuple[int, int], int] = field(default_factory=dict)  # of each range's first read, by start and end

    def read(self, start: int, into: torch.Tensor) -> None:
        """From the file, since faults on a cold mapping are far slower; but a page that was written to, from memory."""
        buffer, end = memoryview(into.numpy()), start + len(into)
        self.file.read_into(buffer, self.offset + start)
        self.file.check()
        if (start, end) not in self.digests:
            self.digests[start, end] = xxhash.xxh3_64_intdigest(buffer)
        mapped = self.mapped[start:end]
        for run in _runs(mapped, written=True):
            into[run] = mapped[run]

    def read_once(self) -> None:
        """Take the digests of a weight that is otherwise read only through its mapping."""
        if not self.has_been_read():
            buffer = torch.empty(min(len(self.mapped), _BLOCK_BYTES), dtype=torch.uint8)
            for start in range(0, len(self.mapped), _BLOCK_BYTES):
                self.read(start, buffer[: len(self.mapped) - start])

    def has_been_read(self) -> bool:
        """Whether every byte is in some digest."""
        reached = 0
        for start, end in sorted(self.digests.copy()):
            if start <= reached:
                reached = max(reached, end)
        return reached == len(self.mapped)

    def is_as_first_read(self) -> bool:
        """Read again all that has been read, and compare."""
        return all(self._digest_now(start, end) == digest for (start, end), digest in self.digests.copy().items())

    def digest_of_ends(self) -> int:
        """A digest of the first and the last page's worth of bytes in the file."""
        length = len(self.mapped)
        return hash((self._digest_now(0, min(_PAGE, length)), self._digest_now(max(0, length - _PAGE), length)))

    def _digest_now(self, start: int, end: int) -> int:
        buffer = memoryview(np.empty(end - start, np.uint8))
        self.file.read_into(buffer, self.offset + start)
        return xxhash.xxh3_64_intdigest(buffer)

    def is_untouched(self, part: slice = slice(None)) -> bool:
        self.file.check()
        return not _runs(self.mapped[part], written=True)


def find_files(weights: Iterable[torch.Tensor]) -> None:
    """From now on `span_of` knows those of these weights that are mapped."""
    if not os.access(_PAGE_MAP, os.R_OK):
        return
    regions = _regions()
    files = {str(span.file.path): span.file for span in _spans.values() if span.file.is_at(span.file.path)}
    for weight in (weight for weight in weights if weight.is_cpu and weight.numel() and not span_of(weight)):
        start, end, offset, path = regions[bisect.bisect(regions, (weight.data_ptr() + 1,)) - 1]
        if path.startswith("/") and weight.data_ptr() + weight.nbytes <= end and weight.is_contiguous():
            with suppress(OSError):  # it has been deleted
                files[path] = files.get(path) or SourceFile(path)
                _spans[weight] = FileSpan(files[path], offset + weight.data_ptr() - start, as_bytes(weight))
                files[path].spans.add(_spans[weight])


def _regions() -> list[tuple[int, int, int, str]]:
    """Of this process's memory: start, end, and for a private mapping its offset and its file."""
    regions = []
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]:
        addresses, access, offset, _, _, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split("-"))
        regions.append((start, end, int(offset, 16), path[0] if path and access.endswith("p") else ""))
    return regions


def span_of(weight: torch.Tensor) -> FileSpan | None:
    span = _spans.get(weight)
    if span and (span.mapped.data_ptr(), span.mapped.nbytes) != (weight.data_ptr(), weight.nbytes):
        del _spans[weight]
        return None
    return span


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The bytes of a tensor on the host, to read. `numpy()` would fix its storage's size for good, and FSDP resizes."""
    return np.from_dlpack(as_bytes(tensor))


@contextmanager
def passing_over(*tensors: torch.Tensor) -> Iterator[None]:
    """Around one read of whole tensors, which no other thread writes to. Pages of files leave the process after it."""
    flats = [as_bytes(t) for t in tensors if t.is_cpu and t.is_contiguous() and t.nbytes > _PAGE and len(_spans)]
    for span in filter(None, map(span_of, tensors) if flats else ()):
        span.file.check()
    for flat in flats:
        _advise(flat, mmap.MADV_WILLNEED)
    yield
    for flat in flats:
        for run in _runs(flat, written=False):
            _advise(flat[run], mmap.MADV_DONTNEED)


def _runs(flat: torch.Tensor, written: bool) -> list[slice]:
    """The stretches of pages that have, or have not, become this process's own by a write."""
    first, lead = divmod(flat.data_ptr(), _PAGE)
    entries = np.empty(-(-(lead + len(flat)) // _PAGE), "<u8")
    with open(_PAGE_MAP, "rb") as page_map:
        page_map.seek(8 * first)
        page_map.readinto(memoryview(entries))
    # The top three bits say: in memory, swapped out, a page of a file.
    flags = entries >> np.uint64(61)
    is_own = (flags > 1) & (flags % 2 == 0)
    edges = np.flatnonzero(np.diff(is_own == written, prepend=False, append=False)) * _PAGE - lead
    return [slice(max(start, 0), end) for start, end in edges.reshape(-1, 2).tolist()]


def _advise(flat: torch.Tensor, advice: int) -> None:
    """Of the pages that lie wholly inside it."""
    start, end = -(-flat.data_ptr() // _PAGE) * _PAGE, (flat.data_ptr() + len(flat)) // _PAGE * _PAGE
    if start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
