"""The one writer of safetensors files, a block of a tensor at a time. The library takes a whole shard to write it."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch
import xxhash
from huggingface_hub import split_state_dict_into_shards_factory

from ...findings import FreezeError
from ...models.tensor_bytes import as_array
from ..records.record import Digests
from .stored_tensors import ITEM_SIZES, StoredTensor
from .tensor_reader import read_chunks, read_tensor, torch_dtype


@dataclass(frozen=True)
class Piece:
    """One tensor to write. Its dtype is spelled as in safetensors."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    source: StoredTensor | Callable[[], Iterable[torch.Tensor]]  # the function gives its elements in order, in blocks

    @property
    def n_bytes(self) -> int:
        if isinstance(self.source, StoredTensor) and self.is_copy:
            return self.source.n_bytes
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def is_copy(self) -> bool:
        """Whether its bytes are in a file as they are to be written."""
        return isinstance(self.source, StoredTensor) and self.source.dtype == self.dtype and self.source.in_order


Shards = dict[str, list[Piece]]  # by file name


def split_by_size(pieces: list[Piece], most_bytes: int | str = "5GB") -> list[list[Piece]]:
    """Deal pieces into shards of this size at most. A larger piece gets a shard of its own."""
    by_key = {piece.key: piece for piece in pieces}
    split = split_state_dict_into_shards_factory(
        by_key, get_storage_size=lambda piece: piece.n_bytes, filename_pattern="{suffix}", max_shard_size=most_bytes
    )
    return [[by_key[key] for key in keys] for keys in split.filename_to_tensors.values()]


def numbered(shards: list[list[Piece]], stem: str) -> Shards:
    """Name shards as in model-00001-of-00004.safetensors."""
    return {f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


class ShardWriter:
    """Writes safetensors files into a folder, and keeps the digest of each tensor.

    With `is_durable`, it waits until the disk has them. `advance` is given the number of bytes just written.
    """

    def __init__(
        self,
        folder: Path,
        metadata: Mapping[str, str] | None = None,
        is_durable: bool = False,
        advance: Callable[[int], object] = int,
    ) -> None:
        self.folder = folder
        self.digests: Digests = {}
        self._metadata = dict(metadata or {"format": "pt"})
        self._is_durable, self._advance = is_durable, advance

    def write_model(self, shards: list[list[Piece]], stem: str = "model", index_name: str | None = None) -> None:
        """Write a model as from_pretrained expects it: as one file, or as numbered ones and their index."""
        if len(shards) == 1:
            self.write({f"{stem}.safetensors": shards[0]})
            return
        files = numbered(shards, stem)
        self.write(files)
        self.write_index(files, index_name or f"{stem}.safetensors.index.json")

    def write(self, files: Shards) -> None:
        """Write these files. None may exist, since it could be a link to another checkpoint's."""
        syncs: list[Future[None]] = []
        with ThreadPoolExecutor(1) as disk:
            for name, pieces in files.items():
                with (self.folder / name).open("xb") as file:
                    self.digests[name] = self._write_file(file, pieces)
                if self._is_durable:
                    syncs.append(disk.submit(_sync, self.folder / name))  # while the next file is made
        for sync in syncs:
            sync.result()

    def write_index(self, files: Shards, name: str) -> None:
        """Write the index that tells from_pretrained which of these files has each key."""
        index = {
            "metadata": {"total_size": sum(piece.n_bytes for pieces in files.values() for piece in pieces)},
            "weight_map": {piece.key: file for file, pieces in files.items() for piece in pieces},
        }
        (self.folder / name).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def _write_file(self, file: IO[bytes], pieces: list[Piece]) -> dict[str, str]:
        # The widest dtypes come first, so that each tensor is aligned.
        pieces = sorted(pieces, key=lambda piece: -ITEM_SIZES.get(piece.dtype, 1))
        file.write(self._header(pieces))
        digests = {}
        with ThreadPoolExecutor(1) as writer:
            for piece in pieces:
                digest = xxhash.xxh3_64()
                writing = None
                for chunk in _bytes_of(piece):
                    digest.update(chunk)
                    self._advance(len(chunk))
                    if writing:
                        writing.result()
                    if piece.is_copy:
                        file.write(chunk)  # at once, since the next chunk overwrites it
                    else:
                        writing = writer.submit(file.write, chunk)  # while the next is computed
                if writing:
                    writing.result()
                digests[piece.key] = digest.hexdigest()
        return digests

    def _header(self, pieces: list[Piece]) -> bytes:
        entries: dict[str, object] = {"__metadata__": self._metadata}
        offset = 0
        for piece in pieces:
            end = offset + piece.n_bytes
            entries[piece.key] = {"dtype": piece.dtype, "shape": piece.shape, "data_offsets": [offset, end]}
            offset = end
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _bytes_of(piece: Piece) -> Iterator[memoryview]:
    source = piece.source
    if not piece.n_bytes:
        return
    if isinstance(source, StoredTensor) and piece.is_copy:
        yield from read_chunks(source)
        return
    elements = 0
    for block in [read_tensor(source)] if isinstance(source, StoredTensor) else source():
        elements += block.numel()
        yield memoryview(as_array(block.detach().to("cpu", torch_dtype(piece.dtype)).contiguous()))
    if elements != math.prod(piece.shape):
        raise FreezeError(f"{piece.key} did not come out in its shape, {list(piece.shape)}.")
