"""A weight's values, wherever they come from, to be read a block at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise

import torch

from ...checkpoints.files.stored_tensors import StoredTensor
from ...checkpoints.files.tensor_reader import file_dtype, read_spans, torch_dtype

_ELEMENTS_IN_A_BLOCK = 2**20
_LEAST_ROWS = 64  # a product of only a few has another kernel, and so other last bits


class Values(ABC):
    """A tensor that need not be in memory. Its dtype is spelled as in safetensors."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.dtype, self.numel = shape, dtype, math.prod(shape)

    def spans(self) -> list[range]:
        """Cut its elements into blocks that stay in the processor's cache. A matrix is cut between its rows."""
        unit = self.shape[1] if len(self.shape) == 2 else 1
        units = self.numel // max(1, unit)
        count = max(1, min(units // _LEAST_ROWS, self.numel // _ELEMENTS_IN_A_BLOCK))
        return [range(start, stop) for start, stop in pairwise(i * units // count * unit for i in range(count + 1))]

    @abstractmethod
    def blocks(self, spans: list[range]) -> Iterator[torch.Tensor]:
        """Yield these stretches of its elements, each flat and in memory of its own."""

    def all_blocks(self) -> Iterator[torch.Tensor]:
        return self.blocks(self.spans())

    def start(self, length: int) -> torch.Tensor:
        """Return its first elements."""
        (block,) = self.blocks([range(min(length, self.numel))])
        return block

    def whole(self, dtype: str) -> torch.Tensor:
        """Return it as one tensor of this dtype, in memory of its own."""
        return joined(self.all_blocks(), self.shape, dtype)


def joined(blocks: Iterator[torch.Tensor], shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    """Put flat blocks end to end, into one tensor."""
    flat, filled = torch.empty(math.prod(shape), dtype=torch_dtype(dtype)), 0
    for block in blocks:
        flat[filled : filled + len(block)] = block
        filled += len(block)
    return flat.view(shape)


class InFile(Values):
    """A tensor as a file has it."""

    def __init__(self, stored: StoredTensor) -> None:
        super().__init__(stored.shape, stored.dtype)
        self.stored = stored

    def blocks(self, spans: list[range]) -> Iterator[torch.Tensor]:
        return read_spans(self.stored, spans)


class InMemory(Values):
    """A tensor that had to be made whole."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tuple(tensor.shape), file_dtype(tensor.dtype))
        self._flat = tensor.detach().reshape(-1)

    def blocks(self, spans: list[range]) -> Iterator[torch.Tensor]:
        return (self._flat[span.start : span.stop].clone() for span in spans)


class Resized(Values):
    """A tensor with its last rows cut off, or with rows of zeros added."""

    def __init__(self, original: Values, shape: tuple[int, ...]) -> None:
        super().__init__(shape, original.dtype)
        self._original = original

    def blocks(self, spans: list[range]) -> Iterator[torch.Tensor]:
        end = self._original.numel
        there = [range(min(span.start, end), min(span.stop, end)) for span in spans]
        for span, block in zip(spans, self._original.blocks(there), strict=True):
            yield torch.cat([block, block.new_zeros(len(span) - len(block))])
