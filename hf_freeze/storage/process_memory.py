"""Two things that only Linux's /proc can say of this process's memory.

from_pretrained maps a checkpoint's files copy-on-write, and leaves most weights as views of those mappings. We read
such a weight from its file, which is several times faster than faulting its pages in. That is right only if

1. it is that very file. transformers keeps no record of which files it opened, and a model's name does not lead to
   them after `cache_dir=`, or once they have been replaced. /proc/self/maps names the file behind an address.
2. nobody has edited the weight. A write through `.data` leaves no trace on the tensor, and comparing with the file
   would read every page. /proc/self/pagemap says which pages a write has made private.

Where either is missing, as the page map is under gVisor, a weight is read from memory.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..models.lazy_weight import LazyWeight
from ..models.tensor_bytes import as_bytes

PAGE_BYTES = mmap.PAGESIZE
_MAPS, _PAGE_MAP = Path("/proc/self/maps"), Path("/proc/self/pagemap")
# The page map has 64 bits for each page.
_ENTRY = np.dtype("<u8")
_IS_IN_MEMORY_OR_SWAP = np.uint64(0b11 << 62)
_IS_A_FILES_PAGE = np.uint64(1 << 61)


@dataclass(frozen=True)
class FileMapping:
    """The addresses from `start` up to `end` show the file at `path`, from `offset` on."""

    start: int
    end: int
    offset: int
    path: Path


def can_see_edits() -> bool:
    return os.access(_PAGE_MAP, os.R_OK)


def file_mappings() -> list[FileMapping]:
    """This process's copy-on-write mappings of files, in the order of their addresses."""
    if not _MAPS.exists():
        return []
    mappings = []
    for line in os.fsdecode(_MAPS.read_bytes()).split("\n")[:-1]:
        addresses, access, offset, _device, _inode, *path = line.split(maxsplit=5)
        if path and path[0].startswith("/") and access.endswith("p"):
            start, end = addresses.split("-")
            mappings.append(FileMapping(int(start, 16), int(end, 16), int(offset, 16), Path(path[0])))
    return mappings


def edited_stretches(flat: torch.Tensor) -> list[slice]:
    """The stretches of a tensor of bytes whose pages are this process's own, and no longer a file's."""
    return _stretches(flat, _edited_pages(flat))


@contextmanager
def evicting_pages_after(*tensors: torch.Tensor) -> Iterator[None]:
    """A context that prefetches tensors' pages, and afterwards frees those that a file can give back.

    Use it around one read of the whole tensors. No other thread may write to them meanwhile.
    """
    in_memory = (tensor for tensor in tensors if can_see_edits() and not isinstance(tensor, LazyWeight))
    on_host = [tensor for tensor in in_memory if tensor.is_cpu and tensor.is_contiguous()]
    flats = [as_bytes(tensor) for tensor in on_host if tensor.nbytes > PAGE_BYTES]
    for flat in flats:
        _advise(flat, mmap.MADV_WILLNEED)
    yield
    for flat in flats:
        for stretch in _stretches(flat, ~_edited_pages(flat)):
            _advise(flat[stretch], mmap.MADV_DONTNEED)


def _edited_pages(flat: torch.Tensor) -> np.ndarray:
    """For each page that the tensor touches, whether it is this process's own."""
    first_page = flat.data_ptr() // PAGE_BYTES
    end_page = _pages_for(flat.data_ptr() + len(flat))
    entries = np.empty(end_page - first_page, _ENTRY)
    with _PAGE_MAP.open("rb") as page_map:
        page_map.seek(first_page * _ENTRY.itemsize)
        page_map.readinto(memoryview(entries))
    is_present = (entries & _IS_IN_MEMORY_OR_SWAP) != 0
    is_a_files = (entries & _IS_A_FILES_PAGE) != 0
    return is_present & ~is_a_files


def _stretches(flat: torch.Tensor, is_chosen: np.ndarray) -> list[slice]:
    """Each run of chosen pages, as a slice of the tensor."""
    bytes_before_tensor = flat.data_ptr() % PAGE_BYTES
    # The choice flips at the first page of each run, and at the page after its last.
    flips = np.flatnonzero(np.diff(is_chosen, prepend=False, append=False))
    edges = flips * PAGE_BYTES - bytes_before_tensor
    return [slice(max(start, 0), end) for start, end in edges.reshape(-1, 2).tolist()]


def _advise(flat: torch.Tensor, advice: int) -> None:
    """Call madvise on the pages that lie wholly inside the tensor."""
    start = _pages_for(flat.data_ptr()) * PAGE_BYTES
    end = (flat.data_ptr() + len(flat)) // PAGE_BYTES * PAGE_BYTES
    if start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def _pages_for(n_bytes: int) -> int:
    """The number of pages, rounded up."""
    return (n_bytes + PAGE_BYTES - 1) // PAGE_BYTES
