"""Weights that from_pretrained has left mapped from their files, and reading them without keeping them in memory.

It rests on Linux's /proc. Elsewhere no weight counts as mapped, and each is read from memory.
"""

import bisect
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ..findings import FreezeError

_PAGE, _PAGE_MAP = mmap.PAGESIZE, "/proc/self/pagemap"
_spans = WeakTensorKeyDictionary()


class SourceFile:
    """It stays open, so deleting it or renaming another onto it does no harm."""

    def __init__(self, path: str) -> None:
        self.path, self.descriptor = Path(path), os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._stamp = self._stamp_now()

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def is_at(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(path.stat(), os.fstat(self.descriptor))

    def check(self) -> None:
        if self._stamp_now() != self._stamp:
            raise FreezeError(
                f"{self.path} has changed since the model was loaded, and streamed weights are read from it. "
                "Restore the file, load the model again, and resume from the last checkpoint."
            )


@dataclass(frozen=True, eq=False)
class FileSpan:
    file: SourceFile
    offset: int
    mapped: torch.Tensor  # its bytes; holding them keeps the address from being used again

    def read(self, start: int, into: torch.Tensor) -> None:
        """From the file, since faults on a cold mapping are far slower; but a page that was written to, from memory."""
        buffer, done = memoryview(into.numpy()), 0
        while done < len(buffer) and (
            got := os.preadv(self.file.descriptor, [buffer[done:]], self.offset + start + done)
        ):
            done += got
        self.file.check()
        mapped = self.mapped[start : start + len(into)]
        for run in _runs(mapped, written=True):
            into[run] = mapped[run]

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
