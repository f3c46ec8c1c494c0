"""Where a weight's bytes come from: a range of a checkpoint's file, or else memory."""

import bisect
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.weak import WeakTensorKeyDictionary

from ..checkpoints.files.stored_tensors import Damaged
from ..checkpoints.files.tensor_reader import read_weight_file
from ..findings import Finding, FreezeError, tell
from ..models.lazy_weight import LazyWeight
from ..models.tensor_bytes import as_array, as_bytes
from . import process_memory
from .process_memory import PAGE_BYTES, FileMapping

_BLOCK_BYTES = 2**24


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
        self.identity = os.fstat(self._descriptor)[1:3]  # its inode and its device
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
    is_private: bool  # only a conversion has the tensor, so nobody can edit it
    digests: dict[tuple[int, int], int] = field(default_factory=dict)  # of each range's first read, by start and end

    def read(self, start: int, into: torch.Tensor) -> None:
        """Fill a tensor of bytes with the weight's present value: from the file, or from memory where edited."""
        buffer = memoryview(into.numpy())
        end = start + len(into)
        self.file.read_into(buffer, self.offset + start)
        self.file.check()
        if (start, end) not in self.digests:
            self.digests[start, end] = xxhash.xxh3_64_intdigest(buffer)
        if self.is_private:
            return
        mapped = self.mapped[start:end]
        for stretch in process_memory.edited_stretches(mapped):
            into[stretch] = mapped[stretch]

    def is_unedited(self, part: slice = slice(None)) -> bool:
        """Whether the weight, or this part of its bytes, is still as the file has it."""
        self.file.check()
        return self.is_private or not process_memory.edited_stretches(self.mapped[part])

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


class Run:
    """Tensors that lie end to end in one buffer of the device: a weight, or the experts that it is stacked from."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = tensors
        self.edges = [0, *accumulate(tensor.nbytes for tensor in tensors)]
        self.n_bytes = self.edges[-1]


class Sources:
    """The range of a file that each of some tensors is mapped from."""

    def __init__(self) -> None:
        self._table = WeakTensorKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """The weights of a model's copy are in memory."""
        return Sources, ()

    def find(self, tensors: Iterable[torch.Tensor], are_private: bool = False) -> None:
        """Look for the files of these tensors. `are_private` says that nobody else has them, and so can edit them."""
        in_memory = (tensor for tensor in tensors if not isinstance(tensor, LazyWeight) and not self.of(tensor))
        candidates = [tensor for tensor in in_memory if tensor.is_cpu and tensor.numel() and tensor.is_contiguous()]
        if not candidates or not (are_private or process_memory.can_see_edits()):
            return
        mappings = process_memory.file_mappings()
        known_files = {source.file for source in self._table.values()}
        files: dict[Path, SourceFile | None] = {file.path: file for file in known_files if file.is_still_at_its_path()}
        for tensor in candidates:
            mapping = _mapping_around(tensor, mappings)
            if mapping is None:
                continue
            if mapping.path not in files:
                files[mapping.path] = _opened(mapping.path)
            file = files[mapping.path]
            offset = mapping.offset + tensor.data_ptr() - mapping.start
            if file is not None and file.holds(offset, tensor.nbytes):
                self._table[tensor] = WeightSource(file, offset, as_bytes(tensor), are_private)
                file.sources.add(self._table[tensor])

    def take_over(self, other: "Sources") -> None:
        """Know all that another one knows."""
        self._table.update(other._table)

    def of(self, tensor: torch.Tensor) -> WeightSource | None:
        """The tensor's range of a file, or None if it is in memory only."""
        source: WeightSource | None = self._table.get(tensor)
        if source and (source.mapped.data_ptr() != tensor.data_ptr() or source.mapped.nbytes != tensor.nbytes):
            self._table.pop(tensor, None)  # it has moved
            return None
        return source

    def is_unedited(self, tensor: torch.Tensor, part: slice = slice(None)) -> bool:
        """Whether the tensor is mapped from a file, and it or this part of its bytes is still as the file has it."""
        source = self.of(tensor)
        return source is not None and source.is_unedited(part)

    def if_all_unedited(self, tensors: Sequence[torch.Tensor]) -> list[WeightSource]:
        """The sources of these tensors, or none unless each is as its file has it."""
        return [self._table[tensor] for tensor in tensors] if all(map(self.is_unedited, tensors)) else []

    def check(self, tensors: Iterable[torch.Tensor]) -> None:
        """Raise if a file of these tensors has changed."""
        for source in filter(None, map(self.of, tensors)):
            source.file.check()

    def reading(self, *tensors: torch.Tensor) -> AbstractContextManager[None]:
        """A context for one read of whole tensors, which then take no more memory than before."""
        self.check(tensors)
        return process_memory.evicting_pages_after(*tensors)

    def read_run(self, run: Run, start: int, into: torch.Tensor) -> None:
        """Fill a tensor of bytes with the run's, from `start` on, whichever source each of its tensors has."""
        index, done = bisect.bisect(run.edges, start) - 1, 0
        while done < len(into):
            tensor, skipped = run.tensors[index], start + done - run.edges[index]
            part = into[done : done + tensor.nbytes - skipped]
            if source := self.of(tensor):
                source.read(skipped, part)
            else:
                # Through numpy, which takes one thread and leaves torch's to the computing.
                part.numpy()[:] = as_array(tensor)[skipped : skipped + len(part)]
            index, done = index + 1, done + len(part)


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
