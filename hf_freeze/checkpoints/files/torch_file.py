"""Reading the table of contents of what torch.save and torch.distributed.checkpoint write, running none of it."""

import io
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from ...text import cause
from .inert_pickle import Inert, load_inert
from .stored_tensors import (
    ITEM_SIZES,
    MAX_INDEX_BYTES,
    Damaged,
    NotChecked,
    StoredTensor,
    TensorFile,
    file_size,
    refuse_past_limit,
    reject_placeholder,
)

_DTYPES = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "ComplexFloatStorage": "C64",
}
# What a pickle of plain tensors may import.
_TENSOR_MODULES = ("torch.", "collections.", "_codecs.", "numpy.", "__builtin__.set", "builtins.set")
_MALFORMED = (zipfile.BadZipFile, struct.error, LookupError, ValueError, TypeError, AttributeError, ArithmeticError)
_ZIP_MAGIC = b"PK"
_PICKLE_MAGIC = b"\x80\x02"
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
# What precedes each member of a zip: a signature, fields that we skip, and the lengths of its name and extra field.
_ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LONGEST_NAME = 500

# How torch's pickles refer to a storage: ("storage", its class, its key, its device, its length).
_StorageId = Sequence[Any]


class _Extent(NamedTuple):
    """Where a storage's bytes lie in a file."""

    offset: int
    n_bytes: int
    crc: int = 0  # if the file has one


class _Archive(NamedTuple):
    """What one call of torch.save wrote."""

    root: Any  # the saved object, made inert
    imports: set[str]
    extents: dict[str, _Extent]  # by storage key
    header: bytes


class DistributedItem(NamedTuple):
    """One value in a file of a distributed checkpoint. Each is a whole torch.save of its own."""

    name: str
    offset: int
    length: int


class PlainPickle(Damaged):
    """A pickle that torch.save did not write, and so not weights that from_pretrained could load."""


def read_state_file(path: Path) -> TensorFile:
    """Return the table of contents of a file of optimizer or engine state."""
    try:
        return read_torch_file(path)
    except PlainPickle as error:
        # Not damage: an optimizer or an engine may keep its state in any form.
        raise NotChecked("unknown-form", str(error)) from error


def read_torch_file(path: Path, start: int = 0, length: int | None = None) -> TensorFile:
    """Return where each tensor lies in what torch.save wrote to a file, or to `length` bytes of it from `start`."""
    total = file_size(path)
    end = total if length is None else start + length
    if end > total:
        raise Damaged("truncated", f"has {total:,} bytes where at least {end:,} are expected")
    with path.open("rb") as file:
        archive = _read_archive(_FileSlice(file, start, end))
    try:
        tensors = [_locate(name, call, archive.extents, path, start) for name, call in _tensor_calls(archive.root)]
    except _MALFORMED as error:
        problem = f"lays its tensors out in a way that we do not know ({cause(error)})"
        raise NotChecked("unknown-form", problem) from error
    if any(tensor.offset + tensor.n_bytes > end for tensor in tensors):
        raise Damaged("truncated", "ends before its tensors do")
    foreign_code = sorted(name for name in archive.imports if not name.startswith(_TENSOR_MODULES))
    return TensorFile(tensors, archive.header, foreign_code)


def distributed_items(metadata: Path) -> dict[str, list[DistributedItem]]:
    """Read a distributed checkpoint's .metadata, and return its items by the name of the file that holds them."""
    refuse_past_limit(file_size(metadata), "a size", MAX_INDEX_BYTES)
    with metadata.open("rb") as file:
        root = load_inert(file, MAX_INDEX_BYTES).root
    items: dict[str, list[DistributedItem]] = {}
    try:
        for index, place in root.state["storage_data"].items():
            item = DistributedItem(str(index.state["fqn"]), int(place.state["offset"]), int(place.state["length"]))
            file_name = Path(place.state["relative_path"]).name
            items.setdefault(file_name, []).append(item)
    except _MALFORMED as error:
        raise NotChecked("unknown-form", f"is an index of a kind that we do not know ({cause(error)})") from error
    return items


def read_distributed_file(path: Path, items: list[DistributedItem]) -> TensorFile:
    """Return one table of contents for all the items in a file of a distributed checkpoint."""
    read = cache(partial(_read_item, path))  # items that name the same bytes are read once
    tensors, headers = [], []
    for item in items:
        contents = read(item.offset, item.length)
        headers.append(contents.header)
        for tensor in contents.tensors:
            tensors.append(replace(tensor, name=item.name + tensor.name))
    return TensorFile(tensors, b"".join(headers))


def _read_item(path: Path, start: int, length: int) -> TensorFile:
    """Return the table of contents of one item of a distributed checkpoint."""
    is_complete = file_size(path) >= start + length
    with path.open("rb") as file:
        file.seek(start)
        magic = file.read(2)
    # A writer may compress its items, or store them as safetensors. Zeros or a short file are damage, though.
    if is_complete and any(magic) and magic not in (_ZIP_MAGIC, _PICKLE_MAGIC):
        raise NotChecked("unknown-form", "holds items in a form that we do not know")
    return read_torch_file(path, start, length)


class _FileSlice:
    """A range of a file's bytes that reads like a whole file."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self.file = file
        self.start = start
        self.length = end - start
        file.seek(start)

    def tell(self) -> int:
        return self.file.tell() - self.start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self.tell()
        elif whence == os.SEEK_END:
            offset += self.length
        self.file.seek(self.start + max(0, offset))
        return self.tell()

    def read(self, n_bytes: int = -1) -> bytes:
        left = max(0, self.length - self.tell())
        if n_bytes < 0 or n_bytes > left:
            n_bytes = left
        refuse_past_limit(n_bytes, "a table of contents")
        return self.file.read(n_bytes)

    def readline(self, limit: int) -> bytes:
        return self.file.readline(limit)


def _read_archive(file: _FileSlice) -> _Archive:
    """Read either of torch.save's two formats."""
    magic = file.read(32)
    reject_placeholder(magic)
    file.seek(0)
    try:
        if magic.startswith(_ZIP_MAGIC):
            return _read_zip(file)
        return _read_legacy(file)
    except (*_MALFORMED, NotImplementedError, OSError) as error:
        raise Damaged("truncated", f"is cut short or not a PyTorch file ({cause(error)})") from error


def _read_zip(file: _FileSlice) -> _Archive:
    """Read the current format: a zip of the pickled object, data.pkl, and of data/KEY for each storage."""
    members = _zip_members(file)
    pickled = members["data.pkl"]
    file.seek(pickled.offset)
    header = file.read(pickled.n_bytes)
    if pickled.crc and zlib.crc32(header) != pickled.crc:
        raise Damaged("bad-checksum", "has a table of contents that fails its checksum")
    saved = load_inert(io.BytesIO(header))
    extents = {name.removeprefix("data/"): extent for name, extent in members.items()}
    return _Archive(saved.root, saved.imports, extents, header)


def _zip_members(file: _FileSlice) -> dict[str, _Extent]:
    """Return where each member's bytes lie, by its name inside the zip's one top folder."""
    members = {}
    for member in zipfile.ZipFile(cast(IO[bytes], file)).infolist():
        file.seek(member.header_offset)
        signature, name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
        if signature != b"PK\x03\x04":
            raise ValueError(f"{member.filename} is damaged")
        if member.compress_type != zipfile.ZIP_STORED:
            raise NotChecked("unknown-form", "is compressed")
        data_start = member.header_offset + _ZIP_LOCAL_HEADER.size + name_length + extra_length
        name = member.filename.partition("/")[2]
        members[name] = _Extent(data_start, member.file_size, member.CRC)
    return members


def _read_legacy(file: _FileSlice) -> _Archive:
    """Read the format from before torch 1.6: five pickles, and then each storage's length and bytes."""
    next_pickle = partial(load_inert, cast(IO[bytes], file))
    if next_pickle().root != _LEGACY_MAGIC_NUMBER:
        raise PlainPickle("bad-header", "is a plain pickle and not a PyTorch file; it was not run")
    next_pickle()  # the format's version
    next_pickle()  # the byte order and the sizes of C's types
    saved = next_pickle()
    storage_keys = next_pickle().root
    dtypes = {_storage_key(storage): _storage_dtype(storage) for storage in saved.storages}
    extents = {}
    for key in storage_keys:
        (n_elements,) = struct.unpack("<q", file.read(8))
        n_bytes = n_elements * ITEM_SIZES[dtypes[key]]
        extents[key] = _Extent(file.tell(), n_bytes)
        file.seek(n_bytes, os.SEEK_CUR)
        if file.tell() > file.length:
            raise ValueError("it ends before its storages do")
    return _Archive(saved.root, saved.imports, extents, header=b"")


def _tensor_calls(root: object) -> Iterator[tuple[str, Inert]]:
    """Walk an unpickled object, and yield each tensor's dotted name and the call that would rebuild it."""
    # No recursion, and no container twice: a pickle may be very deep, or contain itself.
    pending = [("", root)]
    seen = set()
    while pending:
        name, value = pending.pop()
        if isinstance(value, Inert) and value.origin.startswith("torch._utils._rebuild_tensor"):
            yield name, value
        elif isinstance(value, Inert) and value.origin.startswith("torch._utils._rebuild_parameter"):
            pending.append((name, value.args[0]))
        elif isinstance(value, (dict, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            children = [(_child_name(name, key), item) for key, item in items]
            pending.extend(reversed(children))  # so that they are popped in order


def _child_name(parent: str, key: object) -> str:
    """Return the dotted name of a container's item, cut to its last _LONGEST_NAME characters."""
    name = str(key) if isinstance(key, (str, int)) else "?"
    if parent:
        name = f"{parent}.{name}"
    return name[-_LONGEST_NAME:]


def _storage_key(storage: _StorageId) -> str:
    return storage[2]


def _storage_dtype(storage: _StorageId) -> str:
    """Return a storage's dtype as safetensors spells it. A class that we do not know counts as plain bytes."""
    class_name = storage[1].origin.rpartition(".")[2]
    return _DTYPES.get(class_name, "U8")


def _locate(name: str, call: Inert, extents: dict[str, _Extent], path: Path, archive_start: int) -> StoredTensor:
    """Work out which bytes of the file a tensor covers, from the arguments of the call that would rebuild it."""
    storage, first_element, shape, strides = call.args[:4]
    if not all(type(number) is int and number >= 0 for number in (first_element, *shape, *strides)):
        raise ValueError(f"{name} has a malformed shape")
    extent = extents[_storage_key(storage)]
    dtype = _storage_dtype(storage)
    n_bytes = _elements_spanned(shape, strides) * ITEM_SIZES[dtype]
    offset = archive_start + extent.offset
    if n_bytes:
        skipped_bytes = first_element * ITEM_SIZES[dtype]
        if skipped_bytes + n_bytes > extent.n_bytes:
            raise ValueError(f"{name} reaches past its storage")
        offset += skipped_bytes
    crc = extent.crc if n_bytes == extent.n_bytes else 0  # the CRC is of the whole storage
    return StoredTensor(name, dtype, tuple(shape), path, offset, n_bytes, crc, _is_contiguous(shape, strides))


def _elements_spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements of its storage lie from a tensor's first element to its last."""
    last_index = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if 0 in shape:
        return 0
    return last_index + 1


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    for axis, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        if length != 1 and stride != math.prod(shape[axis + 1 :]):
            return False
    return True
