"""Where tensors lie in a file, and the limits on what is read to find out."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...text import cause, size

MAX_HEADER_BYTES = 100_000_000  # a JSON file, a pickle, or a safetensors header, for which it is the loader's limit too
MAX_INDEX_BYTES = 2**30  # of a distributed checkpoint: 205 bytes a tensor a rank, so 200 MB for 70B on 512 ranks

ITEM_SIZES = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 8),
    **dict.fromkeys(("F32", "I32", "U32"), 4),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 2),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0", "I8", "U8", "BOOL"), 1),
}


class Damaged(Exception):
    """A file that cannot be what its name says. The text completes a sentence that starts with the file's name."""

    def __init__(self, code: str, problem: str) -> None:
        super().__init__(problem)
        self.code = code


class NotChecked(Damaged):
    """A file that is past a limit of ours, or in a form that we do not know. It may be sound."""


@dataclass(frozen=True)
class StoredTensor:
    """Where one tensor's bytes lie in a file. Its dtype is spelled as in safetensors, such as "BF16"."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    n_bytes: int
    crc: int = 0  # where the container keeps one for exactly these bytes
    in_order: bool = True  # the bytes are the elements in row-major order, and nothing else

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


@dataclass
class TensorFile:
    """A file of tensors: where each lies, and the raw header that says so. `tensor_reader` reads them."""

    tensors: list[StoredTensor]
    header: bytes
    foreign_code: list[str] = field(default_factory=list)  # what a pickle would have imported, beyond tensors


def refuse_past_limit(n_bytes: int, what: str, limit: int = MAX_HEADER_BYTES) -> None:
    """Raise NotChecked if `what`, a part of a file, is too large to read into memory."""
    if n_bytes > limit:
        raise NotChecked("too-large", f"has {what} of {size(n_bytes)}, past our limit of {size(limit)}")


def parse_object(data: bytes, code: str) -> dict[str, Any]:
    """Parse a JSON object, or raise Damaged with the finding code `code`."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Damaged(code, f"holds no valid JSON ({cause(error)})") from error
    if not isinstance(value, dict):
        raise Damaged(code, "holds JSON that is not an object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object, or raise Damaged."""
    refuse_past_limit(file_size(path), "a size")
    return parse_object(path.read_bytes(), "bad-json")


def json_in(folder: Path, name: str) -> dict[str, Any]:
    """Return what a JSON file holds. One that is absent or damaged, which the verification reports, is empty."""
    try:
        return read_json(folder / name)
    except (Damaged, OSError):
        return {}


def file_size(path: Path) -> int:
    """Return a file's size in bytes. Raise Damaged if it is missing or empty."""
    if not path.is_file():
        raise Damaged("missing-file", "is missing")
    n_bytes = path.stat().st_size
    if not n_bytes:
        raise Damaged("truncated", "is empty")
    return n_bytes


def reject_placeholder(start: bytes) -> None:
    """Raise Damaged if a file's first bytes are all zeros, or those of a Git LFS pointer."""
    if not any(start):
        raise Damaged("zero-filled", "starts with nothing but zeros")
    if start.startswith(b"version https://git-lfs"):
        raise Damaged("bad-header", "is a Git LFS pointer and not the data (run `git lfs pull`)")
