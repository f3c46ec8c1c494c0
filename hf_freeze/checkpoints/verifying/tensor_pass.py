"""One streaming pass over a tensor's bytes: its digest, its largest magnitude, and whether it is finite."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xxhash

from ..files.stored_tensors import ITEM_SIZES, StoredTensor
from ..files.tensor_reader import CHUNK_BYTES, read_chunks
from .bit_sums import SUMMABLE, BitSums

# With the sign bit cleared, floats order like integers, so one integer maximum finds NaN, inf and the peak.
# These are the smallest bit patterns that are not finite: inf, or NaN for F8_E4M3, which has no inf.
_FIRST_NON_FINITE = {
    "F64": 0x7FF << 52,
    "F32": 0x7F800000,
    "BF16": 0x7F80,
    "F16": 0x7C00,
    "F8_E5M2": 0x7C,
    "F8_E4M3": 0x7F,
}

Progress = Callable[[int], object]  # is called with the number of bytes just read


@dataclass(frozen=True)
class Scanned:
    """What one pass over a stored tensor's bytes found."""

    tensor: StoredTensor
    digest: str
    peak: float | None  # largest magnitude: NaN or inf if the tensor holds one; None if it is not floating point
    checksum_ok: bool
    sums: BitSums | None = None

    @property
    def finite(self) -> bool:
        """Whether the tensor is free of NaN and inf."""
        return self.peak is None or math.isfinite(self.peak)


def scan(tensor: StoredTensor, with_sums: bool = False, advance: Progress | None = None) -> Scanned:
    """Read a tensor once, and return its digest, its peak and, if asked for and possible, its BitSums."""
    digest = xxhash.xxh3_64()
    crc = 0
    peak_bits = 0
    is_float = tensor.dtype in _FIRST_NON_FINITE
    sums = None
    if with_sums and tensor.dtype in SUMMABLE and tensor.in_order:
        sums = BitSums()
    for chunk in read_chunks(tensor):
        digest.update(chunk)
        if tensor.crc:
            crc = zlib.crc32(chunk, crc)
        if is_float:
            peak_bits = max(peak_bits, _largest_bits(chunk, ITEM_SIZES[tensor.dtype]))
        if sums is not None:
            sums += BitSums.of_bytes(chunk, tensor.dtype)
        if advance:
            advance(len(chunk))
    peak = _bits_to_float(peak_bits, tensor.dtype) if is_float else None
    return Scanned(tensor, digest.hexdigest(), peak, checksum_ok=crc == tensor.crc, sums=sums)


def summarize(data: memoryview, dtype: str) -> tuple[BitSums, float]:
    """Return the BitSums and the largest magnitude of a tensor's bytes in memory."""
    sums = BitSums()
    peak_bits = 0
    for start in range(0, len(data), CHUNK_BYTES):
        chunk = data[start : start + CHUNK_BYTES]
        sums += BitSums.of_bytes(chunk, dtype)
        peak_bits = max(peak_bits, _largest_bits(chunk, ITEM_SIZES[dtype]))
    return sums, _bits_to_float(peak_bits, dtype)


def _largest_bits(chunk: memoryview, item_size: int) -> int:
    """Return the bit pattern, without its sign, of the float of largest magnitude in a chunk."""
    sign_bit = 2 ** (8 * item_size - 1)
    # Read as signed integers, positive floats come out on top; read as unsigned, negative ones do.
    positive = int(np.frombuffer(chunk, f"<i{item_size}").max())
    negative = int(np.frombuffer(chunk, f"<u{item_size}").max()) - sign_bit
    return max(positive, negative)


def _bits_to_float(bits: int, dtype: str) -> float:
    """Return the value of a bit pattern that has no sign."""
    if bits == _FIRST_NON_FINITE[dtype] and dtype != "F8_E4M3":
        return math.inf
    if bits >= _FIRST_NON_FINITE[dtype]:
        return math.nan
    if dtype.startswith("F8"):
        return float(bits > 0)  # its scale is stored elsewhere, so only zero or not has a meaning
    if dtype == "BF16":
        bits, dtype = bits << 16, "F32"  # numpy has no bf16, which is the upper half of fp32
    width = ITEM_SIZES[dtype]
    return float(np.frombuffer(bits.to_bytes(width, "little"), f"<f{width}")[0])
