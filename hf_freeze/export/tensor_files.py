"""Reading single tensors from files, and writing safetensors shards a tensor at a time.

The safetensors library takes a whole shard to write it, and a tensor that it has read stays in memory with its file.
"""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from io import BufferedReader
from itertools import accumulate
from pathlib import Path
from typing import IO

import torch
import xxhash
from tqdm import tqdm

from ..checkpoints.layout import SAFETENSORS_INDEX
from ..checkpoints.record import Digests
from ..checkpoints.scan import chunks
from ..checkpoints.stored import ITEM_SIZES, StoredTensor
from ..findings import FreezeError
from ..models.tensor_bytes import as_bytes

FLOATS = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_WHOLE_NUMBERS = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
TORCH_DTYPES = {**FLOATS, **_WHOLE_NUMBERS, "BOOL": torch.bool}
FILE_DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Piece:
    """One tensor to write. Its dtype is spelled as in safetensors."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    source: StoredTensor | Callable[[], torch.Tensor | Iterable[torch.Tensor]]  # whole, or in blocks of rows
    shard: Path | None = None  # pieces that name the same one share a file; any others fill files of 5 GB

    @property
    def n_bytes(self) -> int:
        if isinstance(self.source, StoredTensor) and self.is_copy:
            return self.source.n_bytes
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def is_copy(self) -> bool:
        """Whether its bytes are in a file as they are to be written."""
        return isinstance(self.source, StoredTensor) and self.source.dtype == self.dtype and self.source.in_order


def main_dtype(outlines: Iterable[tuple[str, tuple[int, ...]]]) -> str:
    """Return the floating-point dtype that most elements have, among tensors of these dtypes and shapes."""
    elements: Counter[str] = Counter()
    for dtype, shape in outlines:
        if dtype in FLOATS:
            elements[dtype] += math.prod(shape)
    return max(elements, key=elements.__getitem__, default="BF16")


def read_tensor(stored: StoredTensor) -> torch.Tensor:
    """Return a stored tensor, in memory of its own."""
    if not stored.in_order:  # a view in a PyTorch file
        return torch.load(stored.path, "cpu", weights_only=True)[stored.name].contiguous()
    return read_elements(stored, [range(stored.numel)]).view(stored.shape)


def read_elements(stored: StoredTensor, spans: list[range]) -> torch.Tensor:
    """Return some stretches of a stored tensor's elements, end to end."""
    if not stored.in_order:
        flat = read_tensor(stored).flatten()
        return torch.cat([flat[span.start : span.stop] for span in spans])
    with stored.path.open("rb") as file:
        return _read_spans(file, stored, spans)


def read_in_turn(stored: StoredTensor, lengths: list[int]) -> Iterator[torch.Tensor]:
    """Yield a stored tensor's elements in parts of these lengths. The file stays open, so the system reads ahead."""
    with stored.path.open("rb") as file:
        for length, end in zip(lengths, accumulate(lengths), strict=True):
            yield _read_spans(file, stored, [range(end - length, end)])


def _read_spans(file: BufferedReader, stored: StoredTensor, spans: list[range]) -> torch.Tensor:
    if stored.dtype not in TORCH_DTYPES:
        raise FreezeError(f"{stored.name} in {stored.path} has the dtype {stored.dtype}, which export cannot change.")
    values = torch.empty(sum(map(len, spans)), dtype=TORCH_DTYPES[stored.dtype])
    remaining = _buffer_of(values)
    for span in spans:
        n_bytes = len(span) * values.itemsize
        file.seek(stored.offset + span.start * values.itemsize)
        if file.readinto(remaining[:n_bytes]) != n_bytes:
            raise FreezeError(f"{stored.path} ends inside {stored.name}. Was it changed during the export?")
        remaining = remaining[n_bytes:]
    return values


def _buffer_of(tensor: torch.Tensor) -> memoryview:
    return memoryview(as_bytes(tensor).numpy())


def write_model(folder: Path, pieces: list[Piece]) -> Digests:
    """Write the pieces as from_pretrained expects them, and return each one's digest, by its file."""
    shards = _in_shards(pieces)
    if len(shards) == 1:
        return write_files(folder, {"model.safetensors": shards[0]})
    files = {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    digests = write_files(folder, files)
    index = {
        "metadata": {"total_size": sum(piece.n_bytes for piece in pieces)},
        "weight_map": {piece.key: name for name, shard in files.items() for piece in shard},
    }
    (folder / SAFETENSORS_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return digests


def _in_shards(pieces: list[Piece]) -> list[list[Piece]]:
    named: dict[Path, list[Piece]] = defaultdict(list)
    filled: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        if piece.shard is not None:
            named[piece.shard].append(piece)
            continue
        if not filled or piece.n_bytes > room:
            filled.append([])
            room = _SHARD_BYTES
        filled[-1].append(piece)
        room -= piece.n_bytes
    return [named[path] for path in sorted(named)] + filled


def write_files(folder: Path, files: dict[str, list[Piece]]) -> Digests:
    """Write safetensors files by name, with a progress bar, and wait until the disk has them."""
    total = sum(piece.n_bytes for pieces in files.values() for piece in pieces)
    digests = {}
    syncs: list[Future[None]] = []
    with (
        tqdm(total=total, unit="B", unit_scale=True, desc="writing", leave=False, mininterval=1) as bar,
        ThreadPoolExecutor(1) as disk,
    ):
        for name, pieces in files.items():
            with (folder / name).open("xb") as file:
                digests[name] = _write_safetensors(file, pieces, bar.update)
            syncs.append(disk.submit(_sync, folder / name))  # while the next file is made
    for sync in syncs:
        sync.result()
    return digests


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _write_safetensors(file: IO[bytes], pieces: list[Piece], advance: Callable[[int], object]) -> dict[str, str]:
    # The widest dtypes come first, so that each tensor is aligned.
    pieces = sorted(pieces, key=lambda piece: -ITEM_SIZES.get(piece.dtype, 1))
    file.write(_header(pieces))
    digests = {}
    with ThreadPoolExecutor(1) as writer:
        for piece in pieces:
            digest = xxhash.xxh3_64()
            writing = None
            for chunk in _bytes_of(piece):
                digest.update(chunk)
                advance(len(chunk))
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


def _header(pieces: list[Piece]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for piece in pieces:
        entries[piece.key] = {
            "dtype": piece.dtype,
            "shape": piece.shape,
            "data_offsets": [offset, offset + piece.n_bytes],
        }
        offset += piece.n_bytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _bytes_of(piece: Piece) -> Iterator[memoryview]:
    source = piece.source
    if not piece.n_bytes:
        return
    if isinstance(source, StoredTensor) and piece.is_copy:
        yield from chunks(source)
        return
    made = read_tensor(source) if isinstance(source, StoredTensor) else source()
    elements = 0
    for block in [made] if isinstance(made, torch.Tensor) else made:
        elements += block.numel() if tuple(block.shape[1:]) == piece.shape[1:] else 0
        yield _buffer_of(block.detach().to(TORCH_DTYPES[piece.dtype]).contiguous())
    if elements != math.prod(piece.shape):
        raise FreezeError(f"{piece.key} did not come out in its shape, {list(piece.shape)}.")
