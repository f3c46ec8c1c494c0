"""Hidden states on disk, one file a sample. Anything wrong with an entry makes it a miss.

An entry under `v2/` is an 8-byte xxh3 digest, the row count and the dtype as 32-bit integers, and the raw hidden state.
"""

import os
import shutil
import struct
from contextlib import suppress
from pathlib import Path

import torch
import xxhash

from ..models.tensor_bytes import as_array

FORMAT = "v2"
_HEADER = struct.Struct("<8sII")  # digest of key and data, rows, index of the dtype
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Checkpoints need the disk more than the cache does.
_SHARE_OF_FREE_DISK = 0.5


class CacheStore:
    """A folder of entries, which several processes may share."""

    def __init__(self, folder: Path, cap: int, writers: int = 1) -> None:
        """Create the folder, and work out `self.room`, the bytes that this process may still write.

        The folder may grow to `cap` bytes. What is left of that is divided equally among `writers` processes.
        """
        self.folder = folder / FORMAT
        self.folder.mkdir(parents=True, exist_ok=True)
        used = 0
        for path in self.folder.glob("*/*"):
            with suppress(OSError):  # another process has renamed or deleted it
                used += path.stat().st_size
        usable_disk = shutil.disk_usage(self.folder).free * _SHARE_OF_FREE_DISK
        self.room = int(min(cap - used, usable_disk)) // writers
        self.full_because: str | None = None  # why no more entries are written

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key[2:]

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def get(self, key: str) -> torch.Tensor | None:
        """The entry as tokens by features, or None if it is missing or damaged."""
        try:
            data = bytearray(self._path(key).read_bytes())
            digest, rows, dtype = _HEADER.unpack_from(data)
            if digest != _digest(key, rows, dtype, memoryview(data)[_HEADER.size :]):
                return None
            return torch.frombuffer(data, dtype=_DTYPES[dtype], offset=_HEADER.size).view(rows, -1)
        except Exception:
            return None

    def put(self, key: str, hidden: torch.Tensor) -> None:
        """Write an entry, if there is room. It gets its name only when it is whole."""
        if self.full_because or hidden.dtype not in _DTYPES:
            return
        data = memoryview(as_array(hidden.cpu().contiguous()))
        if _HEADER.size + len(data) > self.room:
            self.full_because = "it has reached its cap, or half of the free disk"
            return
        rows, dtype = len(hidden), _DTYPES.index(hidden.dtype)
        path = self._path(key)
        unfinished = path.with_suffix(f".{os.getpid()}.tmp")
        try:
            path.parent.mkdir(exist_ok=True)
            with unfinished.open("wb") as file:
                file.write(_HEADER.pack(_digest(key, rows, dtype, data), rows, dtype))
                file.write(data)
            unfinished.replace(path)
            self.room -= _HEADER.size + len(data)
        except OSError as error:
            self.full_because = f"a write failed ({error.strerror})"
            with suppress(OSError):
                unfinished.unlink()

    def drop(self, key: str) -> None:
        with suppress(OSError):
            self._path(key).unlink()


def _digest(key: str, rows: int, dtype: int, data: memoryview) -> bytes:
    """The checksum in an entry's header. It covers the key too, so a file under another name is a miss."""
    digest = xxhash.xxh3_64(f"{key}:{rows}:{dtype}".encode())
    digest.update(data)
    return digest.digest()
