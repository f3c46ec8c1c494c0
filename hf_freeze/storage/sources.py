"""Where a weight's bytes come from: a range of a checkpoint's file, or else memory."""

import bisect
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.weak import WeakTensorKeyDictionary

from ..checkpoints.stored import Damaged
from ..checkpoints.tensor_reader import read_weight_file
from ..findings import Finding, FreezeError, tell
from ..models.lazy_weight import LazyWeight
from ..models.tensor_bytes import as_array, as_bytes
from . import process_memory
from .process_memory import PAGE_BYTES, FileMapping

_BLOCK_BYTES = 2**24
_sources = WeakTensorKeyDictionary()  # each mapped weight's WeightSource


class _Stamp(NamedTuple):
    size: int
    modified: int


class SourceFile:
    """A checkpoint's file that weights are read from. It stays open, so deleting or replacing it does no harm."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sources: weakref.WeakSet[WeightSource] = weakref.WeakSet()
        self._tensors = sorted(read_weight_file(path).tensors, key=lambda tensor: (tensor.offset, tensor.n_bytes))
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._stamp_now()
        self._checking = threading.Lock()

    def holds(self, offset: int, n_bytes: int) -> bool:
        """Whether the file's header has a tensor that covers this range."""
        position = bisect.bisect(self._tensors, offset, key=lambda tensor: tensor.offset)
        if position == 0:
            return False
        tensor = self._tensors[position - 1]
        return offset + n_bytes <= tensor.offset + tensor.n_bytes

    def is_still_at_its_path(self) -> bool:
        return self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._descriptor))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the buffer from the file, or as much of it as the file has."""
        done = 0
        while done < len(buffer):
            got = os.preadv(self._descriptor, [buffer[done:]], offset + done)
            if not got:
                return
            done += got

    def check(self) -> None:
        """Raise if the weights in the file have changed. A new time alone, as after `touch`, does not show that."""
        if self._stamp_now() == self._stamp:
            return
        with self._checking:
            stamp = self._stamp_now()
            if stamp == self._stamp:  # another thread has looked meanwhile
                return
            sources = list(self.sources)
            if stamp.size != self._stamp.size or not all(source.is_as_first_read() for source in sources):
                raise FreezeError(
                    f"{self.path} has changed since the model was loaded, and streamed weights are read from it. "
                    "Restore the file, load the model again, and resume from the last checkpoint."
                )
            self._stamp = stamp
        if not all(source.has_been_read() for source in sources):
            message = f"{self.path} was touched or written to before all of its streamed weights had been read."
            tell(Finding("source-touched", "warning", message, "If its contents changed, start the run again."))

    def _stamp_now(self) -> _Stamp:
        status = os.fstat(self._descriptor)
        return _Stamp(status.st_size, status.st_mtime_ns)


@dataclass(frozen=True, eq=False)
class WeightSource:
    """The range of a file that one weight is mapped from. Positions in its methods count from the weight's start."""

    file: SourceFile
    offset: int
    mapped: torch.Tensor  # the weight's bytes in memory; holding them keeps the address from being used again
    digests: dict[tuple[int, int], int] = field(default_factory=dict)  # of each range's first read, by start and end

    def read(self, start: int, into: torch.Tensor) -> None:
        """Fill a tensor of bytes with the weight's present value: from the file, or from memory where edited."""
        buffer = memoryview(into.numpy())
        end = start + len(into)
        self.file.read_into(buffer, self.offset + start)
        self.file.check()
        if (start, end) not in self.digests:
            self.digests[start, end] = xxhash.xxh3_64_intdigest(buffer)
        mapped = self.mapped[start:end]
        for stretch in process_memory.edited_stretches(mapped):
            into[stretch] = mapped[stretch]

    def is_unedited(self, part: slice = slice(None)) -> bool:
        """Whether the weight, or this part of its bytes, is still as the file has it."""
        self.file.check()
        return not process_memory.edited_stretches(self.mapped[part])

    def take_digests(self) -> None:
        """Read the weight through once, so that a later change to the file can be told from a touch."""
        if self.has_been_read():
            return
        length = len(self.mapped)
        buffer = torch.empty(min(length, _BLOCK_BYTES), dtype=torch.uint8)
        for start in range(0, length, _BLOCK_BYTES):
            self.read(start, buffer[: length - start])

    def has_been_read(self) -> bool:
        """Whether every byte of the weight has been read from the file at least once, and so has a digest."""
        reached = 0
        for start, end in sorted(self.digests.copy()):  # a copy, since other threads add to it
            if start <= reached:
                reached = max(reached, end)
        return reached == len(self.mapped)

    def is_as_first_read(self) -> bool:
        """Read again all that has been read, and say whether it is the same."""
        return all(self._digest_now(start, end) == digest for (start, end), digest in self.digests.copy().items())

    def digests_of_ends(self) -> tuple[int, int]:
        """The digests of the first and of the last page's worth of bytes in the file."""
        length = len(self.mapped)
        return self._digest_now(0, min(PAGE_BYTES, length)), self._digest_now(max(0, length - PAGE_BYTES), length)

    def _digest_now(self, start: int, end: int) -> int:
        buffer = memoryview(np.empty(end - start, np.uint8))
        self.file.read_into(buffer, self.offset + start)
        return xxhash.xxh3_64_intdigest(buffer)


def find_sources(weights: Iterable[torch.Tensor]) -> None:
    """Look for the files of these weights. From now on `source_of` knows those that are mapped from a checkpoint."""
    in_memory = (weight for weight in weights if not isinstance(weight, LazyWeight))
    candidates = [weight for weight in in_memory if weight.is_cpu and weight.numel() and weight.is_contiguous()]
    if not candidates:
        return
    mappings = process_memory.file_mappings()
    known_files = {source.file for source in _sources.values()}
    files: dict[Path, SourceFile | None] = {file.path: file for file in known_files if file.is_still_at_its_path()}
    for weight in candidates:
        mapping = _mapping_around(weight, mappings)
        if mapping is None or source_of(weight):
            continue
        if mapping.path not in files:
            files[mapping.path] = _opened(mapping.path)
        file = files[mapping.path]
        offset = mapping.offset + weight.data_ptr() - mapping.start
        if file is not None and file.holds(offset, weight.nbytes):
            _sources[weight] = WeightSource(file, offset, as_bytes(weight))
            file.sources.add(_sources[weight])


def _mapping_around(weight: torch.Tensor, mappings: list[FileMapping]) -> FileMapping | None:
    """The mapping in which all of the weight lies, if there is one."""
    position = bisect.bisect(mappings, weight.data_ptr(), key=lambda mapping: mapping.start)
    if position == 0 or weight.data_ptr() + weight.nbytes > mappings[position - 1].end:
        return None
    return mappings[position - 1]


def _opened(path: Path) -> SourceFile | None:
    """Open a checkpoint's file. None if it has been deleted, or is no checkpoint."""
    try:
        return SourceFile(path)
    except (OSError, Damaged):
        return None


def source_of(weight: torch.Tensor) -> WeightSource | None:
    """The weight's range of a file, or None if it is in memory only."""
    source: WeightSource | None = _sources.get(weight)
    if source is None:
        return None
    has_moved = source.mapped.data_ptr() != weight.data_ptr() or source.mapped.nbytes != weight.nbytes
    if has_moved:
        del _sources[weight]
        return None
    return source


def read_bytes(weight: torch.Tensor, start: int, into: torch.Tensor) -> None:
    """Fill a tensor of bytes with the weight's, from `start` on, whichever source it has."""
    if source := source_of(weight):
        source.read(start, into)
    else:
        # Through numpy, which takes one thread and leaves torch's to the computing.
        into.numpy()[:] = as_array(weight)[start : start + len(into)]


@contextmanager
def evicting_pages_after(*tensors: torch.Tensor) -> Iterator[None]:
    """A context that prefetches mapped tensors' pages, and frees the unedited ones afterwards.

    Use it around one read of the whole tensors. No other thread may write to them meanwhile.
    """
    if not len(_sources):
        yield
        return
    for source in filter(None, map(source_of, tensors)):
        source.file.check()
    in_memory = (tensor for tensor in tensors if not isinstance(tensor, LazyWeight))
    on_host = [tensor for tensor in in_memory if tensor.is_cpu and tensor.is_contiguous()]
    flats = [as_bytes(tensor) for tensor in on_host if tensor.nbytes > PAGE_BYTES]
    for flat in flats:
        process_memory.prefetch_pages(flat)
    yield
    for flat in flats:
        process_memory.evict_unedited_pages(flat)
