"""Two checksums of a tensor's fp32 bit patterns, to compare a live weight with a saved one without gathering it.

Neither changes when a 16-bit tensor is widened to fp32, and both can be joined from the shards that ranks hold.
"""

from dataclasses import dataclass

import numpy as np

ROW = 1024
_WRAP = 2**64
SUMMABLE = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class BitSums:
    """The checksums of a run of elements, each read as the integer that its fp32 bits spell."""

    count: int = 0
    # sum(bits[i]). Any changed element changes it; transposing, or splitting experts, does not.
    plain: int = 0
    # sum(i * bits[i]) modulo 2**64. Swapping two different elements changes it.
    by_place: int = 0

    def __add__(self, following: "BitSums") -> "BitSums":
        """Return the sums of these elements followed by those of `following`. The order matters."""
        # Each following element moves `self.count` places to the right.
        by_place = self.by_place + following.by_place + self.count * following.plain
        return BitSums(self.count + following.count, self.plain + following.plain, by_place % _WRAP)

    @classmethod
    def from_margins(cls, count: int, rows: np.ndarray, columns: np.ndarray, shift: int = 0) -> "BitSums":
        """Compute the checksums from the row sums and column sums of the bits, laid out in rows of ROW.

        `shift` is how many bits each element must move left to become its fp32 pattern.
        """
        rows, columns = rows.astype(np.int64), columns.astype(np.int64)
        plain = sum(columns.tolist())
        # An element's index is ROW * row + column. Weighting the margins is quicker than weighting each element.
        by_row = int(rows @ np.arange(len(rows)))
        by_column = int(columns @ np.arange(ROW))
        by_place = ROW * by_row + by_column
        return cls(count, plain << shift, (by_place << shift) % _WRAP)

    @classmethod
    def of_bytes(cls, chunk: memoryview, dtype: str) -> "BitSums":
        """Compute the checksums of raw tensor bytes: at most 128 MiB, past which sums of bf16 could overflow."""
        if dtype == "BF16":
            # bf16 is the upper half of fp32, so the sums are shifted in place of every element.
            bits, sum_dtype, shift = np.frombuffer(chunk, "<i2"), np.int32, 16
        elif dtype == "F16":
            widened = np.frombuffer(chunk, "<f2").astype("<f4")
            bits, sum_dtype, shift = widened.view("<i4"), np.int64, 0
        else:
            bits, sum_dtype, shift = np.frombuffer(chunk, "<i4"), np.int64, 0
        grid = _padded_to_rows(bits)
        return cls.from_margins(len(bits), grid.sum(1, dtype=sum_dtype), grid.sum(0, dtype=sum_dtype), shift)


def _padded_to_rows(bits: np.ndarray) -> np.ndarray:
    """Reshape to rows of ROW, filling the last row with zeros."""
    padding = -len(bits) % ROW
    if padding:
        bits = np.concatenate([bits, np.zeros(padding, bits.dtype)])
    return bits.reshape(-1, ROW)
