"""The table of contents of what torch.save and torch.distributed.checkpoint write, without running any of it."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from ..text import cause
from .inert_pickle import Inert, load_inert
from .stored import (
    ITEM_SIZES,
    MAX_INDEX_BYTES,
    Contents,
    Damaged,
    NotChecked,
    StoredTensor,
    file_size,
    refuse_past_limit,
    reject_placeholder,
)

_DTYPES = {
    **{"DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"},
    **{"LongStorage": "I64", "IntStorage": "I32", "ShortStorage": "I16", "ComplexFloatStorage": "C64"},
}
_TENSOR_MODULES = ("torch.", "collections.", "_codecs.", "numpy.", "__builtin__.set", "builtins.set")
_MALFORMED = (zipfile.BadZipFile, struct.error, LookupError, ValueError, TypeError, AttributeError, ArithmeticError)

# Where a storage's bytes start, how many there are, and their CRC if the file has one.
Extents = dict[str, tuple[int, int, int]]


class PlainPickle(Damaged):
    """Not weights that from_pretrained could load."""


def read_state_file(path: Path) -> Contents:
    """An optimizer or an engine may keep its state in any form."""
    try:
        return read_torch_file(path)
    except PlainPickle as error:
        raise NotChecked("unknown-form", str(error)) from error


def read_torch_file(path: Path, start: int = 0, length: int | None = None) -> Contents:
    total = file_size(path)
    end = total if length is None else start + length
    if end > total:
        raise Damaged("truncated", f"has {total:,} bytes where at least {end:,} are expected")
    with path.open("rb") as whole:
        file: Any = _Window(whole, start, end)
        magic = file.read(32)
        reject_placeholder(magic)
        file.seek(0)
        try:
            root, imports, extents, header = (_read_zip if magic.startswith(b"PK") else _read_legacy)(file)
        except (*_MALFORMED, NotImplementedError, OSError) as error:
            raise Damaged("truncated", f"is cut short or not a PyTorch file ({cause(error)})") from error
    try:
        tensors = [_locate(name, call, extents, path, start) for name, call in _tensors(root)]
    except _MALFORMED as error:
        raise NotChecked(
            "unknown-form", f"lays its tensors out in a way that we do not know ({cause(error)})"
        ) from error
    if any(tensor.offset + tensor.n_bytes > end for tensor in tensors):
        raise Damaged("truncated", "ends before its tensors do")
    return Contents(tensors, header, sorted(name for name in imports if not name.startswith(_TENSOR_MODULES)))


def distributed_items(metadata: Path) -> dict[str, list[tuple[str, int, int]]]:
    """For each file of a distributed checkpoint, its items' names, offsets and lengths."""
    refuse_past_limit(file_size(metadata), "a size", MAX_INDEX_BYTES)
    with metadata.open("rb") as file:
        root = load_inert(file, MAX_INDEX_BYTES)[0]
    items: dict[str, list[tuple[str, int, int]]] = {}
    try:
        for index, place in root.state["storage_data"].items():
            item = (str(index.state["fqn"]), int(place.state["offset"]), int(place.state["length"]))
            items.setdefault(Path(place.state["relative_path"]).name, []).append(item)
    except _MALFORMED as error:
        raise NotChecked("unknown-form", f"is an index of a kind that we do not know ({cause(error)})") from error
    return items


def read_distributed_file(path: Path, items: list[tuple[str, int, int]]) -> Contents:
    read = cache(partial(_read_item, path))
    parts = [(name, read(start, length)) for name, start, length in items]
    tensors = [replace(tensor, name=name + tensor.name) for name, part in parts for tensor in part.tensors]
    return Contents(tensors, b"".join(part.header for _, part in parts))


def _read_item(path: Path, start: int, length: int) -> Contents:
    """A writer may compress its items, or store them as safetensors."""
    is_there = file_size(path) >= start + length
    with path.open("rb") as file:
        file.seek(start)
        magic = file.read(2)
    if is_there and any(magic) and magic not in (b"PK", b"\x80\x02"):
        raise NotChecked("unknown-form", "holds items in a form that we do not know")
    return read_torch_file(path, start, length)


class _Window:
    """A stretch of a file that reads like a whole one."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self.file, self.start, self.length = file, start, end - start
        file.seek(start)

    def tell(self) -> int:
        return self.file.tell() - self.start

    def seek(self, offset: int, whence: int = 0) -> int:
        self.file.seek(self.start + max(0, (0, self.tell(), self.length)[whence] + offset))
        return self.tell()

    def read(self, n_bytes: int = -1) -> bytes:
        left = max(0, self.length - self.tell())
        n_bytes = left if n_bytes < 0 else min(n_bytes, left)
        refuse_past_limit(n_bytes, "a table of contents")
        return self.file.read(n_bytes)

    def readline(self, limit: int) -> bytes:
        return self.file.readline(limit)


def _read_zip(file: IO[bytes]) -> tuple[Any, set[str], Extents, bytes]:
    members: Extents = {}
    for member in zipfile.ZipFile(file).infolist():
        file.seek(member.header_offset)
        signature, name_length, extra_length = struct.unpack("<4s22xHH", file.read(30))
        if signature != b"PK\x03\x04":
            raise ValueError(f"{member.filename} is damaged")
        if member.compress_type != zipfile.ZIP_STORED:
            raise NotChecked("unknown-form", "is compressed")
        data_start = member.header_offset + 30 + name_length + extra_length
        members[member.filename.partition("/")[2]] = (data_start, member.file_size, member.CRC)
    offset, n_bytes, crc = members["data.pkl"]
    file.seek(offset)
    header = file.read(n_bytes)
    if crc and zlib.crc32(header) != crc:
        raise Damaged("bad-checksum", "has a table of contents that fails its checksum")
    root, imports, _ = load_inert(io.BytesIO(header))
    return root, imports, {name.removeprefix("data/"): extent for name, extent in members.items()}, header


def _read_legacy(file: Any) -> tuple[Any, set[str], Extents, bytes]:
    """Before torch 1.6: three pickles about the format, the object, the storages' keys, and then their bytes."""
    if load_inert(file)[0] != 0x1950A86A20F9469CFC6C:
        raise PlainPickle("bad-header", "is a plain pickle and not a PyTorch file; it was not run")
    _, _, (root, imports, storages), (keys, *_) = (load_inert(file) for _ in range(4))
    dtypes = {storage[2]: _dtype(storage) for storage in storages}
    extents: Extents = {}
    for key in keys:
        n_bytes = struct.unpack("<q", file.read(8))[0] * ITEM_SIZES[dtypes[key]]
        extents[key] = (file.tell(), n_bytes, 0)
        file.seek(n_bytes, 1)
        if file.tell() > file.length:
            raise ValueError("it ends before its storages do")
    return root, imports, extents, b""


def _tensors(root: Any) -> Iterator[tuple[str, Inert]]:
    pending, seen = [("", root)], set()
    while pending:
        name, value = pending.pop()
        if isinstance(value, Inert) and value.origin.startswith("torch._utils._rebuild_tensor"):
            yield name, value
        elif isinstance(value, Inert) and value.origin.startswith("torch._utils._rebuild_parameter"):
            pending.append((name, value.args[0]))
        elif isinstance(value, (dict, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            labelled = [(key if isinstance(key, (str, int)) else "?", item) for key, item in items]
            pending += [((f"{name}.{key}" if name else str(key))[-500:], item) for key, item in labelled[::-1]]


def _dtype(storage: Any) -> str:
    return _DTYPES.get(storage[1].origin.rpartition(".")[2], "U8")


def _locate(name: str, call: Inert, extents: Extents, path: Path, start: int) -> StoredTensor:
    storage, first, shape, strides = call.args[:4]
    if not all(type(number) is int and number >= 0 for number in (first, *shape, *strides)):
        raise ValueError(f"{name} has a malformed shape")
    offset, n_bytes, crc = extents[storage[2]]
    item_size = ITEM_SIZES[_dtype(storage)]
    dimensions = list(zip(shape, strides, strict=True))
    span = 1 + sum((length - 1) * stride for length, stride in dimensions) if all(shape) else 0
    if span and (first + span) * item_size > n_bytes:
        raise ValueError(f"{name} reaches past its storage")
    in_order = all(length == 1 or stride == math.prod(shape[i + 1 :]) for i, (length, stride) in enumerate(dimensions))
    crc = crc if span * item_size == n_bytes else 0
    offset += start + (first * item_size if span else 0)
    return StoredTensor(name, _dtype(storage), tuple(shape), path, offset, span * item_size, crc, in_order)
