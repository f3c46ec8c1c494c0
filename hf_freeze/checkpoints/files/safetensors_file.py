"""Reading the header of a safetensors file, and checking it by the rules that its loader applies.

A file is 8 bytes that give the header's length, the header as JSON, and then the tensors' bytes with no gaps.
"""

from pathlib import Path
from typing import Any

from . import stored_tensors
from .stored_tensors import ITEM_SIZES, Damaged, StoredTensor, TensorFile

_LENGTH_BYTES = 8
_MAX_DIMENSIONS = 64
_SMALL_FLOAT_PREFIXES = ("F4", "F6_", "F8_")


def read_safetensors(path: Path) -> TensorFile:
    """Return where each tensor lies in a safetensors file, in file order. Raise Damaged if it would not load."""
    file_bytes = stored_tensors.file_size(path)
    header = _read_header(path, file_bytes)
    entries = stored_tensors.parse_object(header, "bad-header")
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise Damaged("bad-header", "has metadata that is not text")
    data_start = _LENGTH_BYTES + len(header)
    tensors = [_parse_entry(name, entry, path, data_start) for name, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.n_bytes))
    _check_tensors_fill_file(tensors, data_start, file_bytes)
    return TensorFile(tensors, header)


def _read_header(path: Path, file_bytes: int) -> bytes:
    with path.open("rb") as file:
        start = file.read(32)
        stored_tensors.reject_placeholder(start)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if file_bytes > _LENGTH_BYTES and not start[_LENGTH_BYTES:].startswith(b"{"):
            raise Damaged("bad-header", "does not start with a safetensors header")
        if length > stored_tensors.MAX_HEADER_BYTES:
            raise Damaged("too-large", f"has a header of {length:,} bytes, which safetensors refuses")
        if _LENGTH_BYTES + length > file_bytes:
            raise Damaged("truncated", "ends inside its header")
        file.seek(_LENGTH_BYTES)
        return file.read(length)


def _check_tensors_fill_file(tensors: list[StoredTensor], data_start: int, file_bytes: int) -> None:
    """Raise Damaged unless the tensors lie end to end, from the header to the last byte."""
    end = data_start
    for tensor in tensors:
        if tensor.offset != end:
            raise Damaged("bad-header", f"has a gap or an overlap before {tensor.name}")
        end += tensor.n_bytes
    for tensor in tensors:
        if tensor.offset + tensor.n_bytes > file_bytes:
            raise Damaged("truncated", f"has {file_bytes:,} of its {end:,} bytes; it breaks off in {tensor.name}")
    if end < file_bytes:
        raise Damaged("bad-header", f"has {file_bytes - end:,} bytes that its header does not account for")


def _parse_entry(name: str, entry: Any, path: Path, data_start: int) -> StoredTensor:
    """Check one entry of the header, which may be any JSON value, and return the tensor that it describes."""
    try:
        dtype = entry["dtype"]
        shape = tuple(entry["shape"])
        begin, end = entry["data_offsets"]
        numbers_valid = all(type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end))
    except (KeyError, TypeError, ValueError):
        numbers_valid = False
    if not numbers_valid or not isinstance(dtype, str) or begin > end or len(shape) > _MAX_DIMENSIONS:
        raise Damaged("bad-header", f"has a malformed entry for {name}")
    tensor = StoredTensor(name, dtype, shape, path, offset=data_start + begin, n_bytes=end - begin)
    if dtype not in ITEM_SIZES and not dtype.startswith(_SMALL_FLOAT_PREFIXES):
        raise stored_tensors.NotChecked("unknown-form", f"gives {name} the unknown type {dtype[:20]!r}")
    if dtype in ITEM_SIZES and tensor.numel * ITEM_SIZES[dtype] != tensor.n_bytes:
        raise Damaged("bad-header", f"gives {name} {tensor.n_bytes:,} bytes, which do not fit {dtype} {list(shape)}")
    return tensor
