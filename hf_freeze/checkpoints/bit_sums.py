"""Two sums over a tensor's fp32 bit patterns, which compare a live weight with a saved one without gathering it.

Both survive widening, and join up from the parts that ranks hold. The plain one also survives transposing and the
splitting of experts, and any changed element changes it. The other weighs each element by its place, so any two that
swap change it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

ROW = 1024
_WRAP = 2**64
SUMMABLE = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class BitSums:
    count: int = 0
    plain: int = 0
    by_place: int = 0

    def __add__(self, following: "BitSums") -> "BitSums":
        by_place = self.by_place + following.by_place + self.count * following.plain
        return BitSums(self.count + following.count, self.plain + following.plain, by_place % _WRAP)

    @classmethod
    def from_margins(cls, count: int, rows: Any, columns: Any, shift: int = 0) -> "BitSums":
        """From the row and column sums of the bits laid out in rows of ROW, which is quicker than multiplying each."""
        rows, columns = rows.astype(np.int64), columns.astype(np.int64)
        by_place = ROW * int(rows @ np.arange(len(rows))) + int(columns @ np.arange(ROW))
        return cls(count, sum(columns.tolist()) << shift, (by_place << shift) % _WRAP)

    @classmethod
    def of_bytes(cls, chunk: memoryview, dtype: str) -> "BitSums":
        """Of a chunk of at most 128 MiB, past which sums of bf16 could overflow."""
        widened = np.frombuffer(chunk, "<f2").astype("<f4") if dtype == "F16" else chunk
        bits = np.frombuffer(widened, "<i2" if dtype == "BF16" else "<i4")
        grid = (np.concatenate([bits, np.zeros(-len(bits) % ROW, bits.dtype)]) if len(bits) % ROW else bits).reshape(
            -1, ROW
        )
        wide, shift = (np.int32, 16) if dtype == "BF16" else (np.int64, 0)
        return cls.from_margins(len(bits), grid.sum(1, dtype=wide), grid.sum(0, dtype=wide), shift)
