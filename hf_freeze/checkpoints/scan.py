"""One streaming pass over a tensor's bytes: its digest, its largest magnitude, and whether it is finite."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from .bit_sums import SUMMABLE, BitSums
from .stored import ITEM_SIZES, Damaged, StoredTensor

# Small enough to stay in the processor's cache between passes, and large enough that threads seldom wait for the GIL.
CHUNK_BYTES = 2**21
# With the sign bit cleared, floats order like integers, so one integer maximum finds NaN, inf and the peak.
_FIRST_NON_FINITE = {"F64": 0x7FF << 52, "F32": 0x7F800000, "BF16": 0x7F80, "F16": 0x7C00, "F8_E5M2": 0x7C}
_FIRST_NON_FINITE["F8_E4M3"] = 0x7F


@dataclass(frozen=True)
class Scanned:
    tensor: StoredTensor
    digest: str
    peak: float | None  # largest magnitude: NaN or inf if the tensor holds one; None if it is not floating point
    checksum_ok: bool
    sums: BitSums | None = None

    @property
    def finite(self) -> bool:
        return self.peak is None or math.isfinite(self.peak)


def chunks(tensor: StoredTensor, chunk_bytes: int = CHUNK_BYTES) -> Iterator[memoryview]:
    """Each chunk overwrites the one before."""
    buffer = memoryview(bytearray(min(chunk_bytes, tensor.n_bytes)))
    with tensor.path.open("rb", buffering=0) as file:
        file.seek(tensor.offset)
        for done in range(0, tensor.n_bytes, chunk_bytes):
            chunk = buffer[: tensor.n_bytes - done]
            filled = 0
            while filled < len(chunk):
                got = file.readinto(chunk[filled:])
                if not got:
                    raise Damaged("truncated", f"ends inside {tensor.name}")
                filled += got
            yield chunk


def scan(tensor: StoredTensor, with_sums: bool = False, advance: Callable[[int], Any] | None = None) -> Scanned:
    digest, crc, top = xxhash.xxh3_64(), 0, 0
    is_float = tensor.dtype in _FIRST_NON_FINITE
    sums = BitSums() if with_sums and tensor.dtype in SUMMABLE and tensor.in_order else None
    for chunk in chunks(tensor):
        digest.update(chunk)
        if tensor.crc:
            crc = zlib.crc32(chunk, crc)
        if is_float:
            top = max(top, _largest_bits(chunk, ITEM_SIZES[tensor.dtype]))
        if sums is not None:
            sums += BitSums.of_bytes(chunk, tensor.dtype)
        if advance:
            advance(len(chunk))
    peak = _decode(top, tensor.dtype) if is_float else None
    return Scanned(tensor, digest.hexdigest(), peak, crc == tensor.crc, sums)


def summarize(data: memoryview, dtype: str) -> tuple[BitSums, float]:
    """The sums and the peak of bytes in memory."""
    parts = [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]
    sums, top = BitSums(), 0
    for part in parts:
        sums, top = sums + BitSums.of_bytes(part, dtype), max(top, _largest_bits(part, ITEM_SIZES[dtype]))
    return sums, _decode(top, dtype)


def _largest_bits(chunk: memoryview, item_size: int) -> int:
    positive = int(np.frombuffer(chunk, f"<i{item_size}").max())
    negative = int(np.frombuffer(chunk, f"<u{item_size}").max()) - 2 ** (8 * item_size - 1)
    return max(positive, negative)


def _decode(bits: int, dtype: str) -> float:
    if bits >= _FIRST_NON_FINITE[dtype]:
        return math.inf if bits == _FIRST_NON_FINITE[dtype] and dtype != "F8_E4M3" else math.nan
    if dtype.startswith("F8"):
        return float(bits > 0)  # its scale is stored elsewhere, so only zero or not has a meaning
    bits, width = (bits << 16, 4) if dtype == "BF16" else (bits, ITEM_SIZES[dtype])
    return float(np.frombuffer(bits.to_bytes(width, "little"), f"<f{width}")[0])
