"""The table of contents of a safetensors file, held to the rules that its loader applies."""

from pathlib import Path
from typing import Any

from . import stored
from .stored import ITEM_SIZES, Contents, Damaged, StoredTensor

_MAX_DIMENSIONS = 64


def read_safetensors(path: Path) -> Contents:
    total = stored.file_size(path)
    with path.open("rb") as file:
        start = file.read(32)
        stored.reject_placeholder(start)
        length = int.from_bytes(start[:8], "little")
        if total > 8 and start[8:9] != b"{":
            raise Damaged("bad-header", "does not start with a safetensors header")
        if length > stored.MAX_HEADER_BYTES:
            raise Damaged("too-large", f"has a header of {length:,} bytes, which safetensors refuses")
        if 8 + length > total:
            raise Damaged("truncated", "ends inside its header")
        file.seek(8)
        header = file.read(length)
    entries = stored.parse_object(header, "bad-header")
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise Damaged("bad-header", "has metadata that is not text")
    end = 8 + length
    tensors = [_tensor(name, entry, path, end) for name, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.n_bytes))
    for tensor in tensors:
        if tensor.offset != end:
            raise Damaged("bad-header", f"has a gap or an overlap before {tensor.name}")
        end += tensor.n_bytes
    if end > total:
        first_cut = next(tensor.name for tensor in tensors if tensor.offset + tensor.n_bytes > total)
        raise Damaged("truncated", f"has {total:,} of its {end:,} bytes; it breaks off in {first_cut}")
    if end < total:
        raise Damaged("bad-header", f"has {total - end:,} bytes that its header does not account for")
    return Contents(tensors, header)


def _tensor(name: str, entry: Any, path: Path, data_start: int) -> StoredTensor:
    try:
        dtype, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        numbers_valid = all(type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end))
    except (KeyError, TypeError, ValueError):
        numbers_valid = False
    if not numbers_valid or not isinstance(dtype, str) or begin > end or len(shape) > _MAX_DIMENSIONS:
        raise Damaged("bad-header", f"has a malformed entry for {name}")
    tensor = StoredTensor(name, dtype, shape, path, data_start + begin, end - begin)
    if dtype not in ITEM_SIZES and not dtype.startswith(("F4", "F6_", "F8_")):
        raise stored.NotChecked("unknown-form", f"gives {name} the unknown type {dtype[:20]!r}")
    if dtype in ITEM_SIZES and tensor.numel * ITEM_SIZES[dtype] != tensor.n_bytes:
        raise Damaged("bad-header", f"gives {name} {tensor.n_bytes:,} bytes, which do not fit {dtype} {list(shape)}")
    return tensor
