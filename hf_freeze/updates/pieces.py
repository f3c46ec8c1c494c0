"""Cutting the weights that an optimizer has to step into pieces, and grouping those into parts."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..engines.tensors import local_tensor
from .stochastic_rounding import NOISE_PERIOD

# With Adam a part takes 16 bytes an element. Smaller parts would keep a GPU waiting for Python.
PART_ELEMENTS = 512 * NOISE_PERIOD
_FEWEST_PARTS_OF_THE_HOST = 64  # several are on the device at once, and that is short of room
State = dict[str, Any]  # what an optimizer keeps for one weight


def part_size(elements_on_host: int) -> int:
    """The most elements in a part, where so many have their state on the host."""
    if not elements_on_host:
        return PART_ELEMENTS
    periods = math.ceil(elements_on_host / _FEWEST_PARTS_OF_THE_HOST / NOISE_PERIOD)
    return min(PART_ELEMENTS, periods * NOISE_PERIOD)


@dataclass(frozen=True, eq=False)
class Piece:
    """A weight, or a run of its elements, as it is before the step."""

    weight: torch.Tensor
    gradient: torch.Tensor
    state: State
    key: str  # of its noise
    is_rounded: bool  # it is stepped in fp32, and rounded stochastically
    elements: slice | None = None  # None for the whole weight

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """This piece of the weight, or of a tensor that goes with it."""
        local = local_tensor(tensor)
        return local if self.elements is None else local.view(-1)[self.elements]

    def in_slices(self, size: int) -> list["Piece"]:
        """Cut a whole weight that is larger than a part, if all its tensors lie flat."""
        n_elements = local_tensor(self.weight).numel()
        if n_elements <= size or not _are_flat(self.weight, self.gradient, *self.state.values()):
            return [self]
        return [replace(self, elements=slice(start, start + size)) for start in range(0, n_elements, size)]


def _are_flat(*values: object) -> bool:
    """Whether each tensor among the values can be sliced as one run of elements."""
    tensors = [local_tensor(value) for value in values if isinstance(value, torch.Tensor)]
    return all(not tensor.is_sparse and tensor.is_contiguous() for tensor in tensors)


def in_parts(pieces: Iterable[Piece], most: int) -> Iterator[list[Piece]]:
    """Group consecutive pieces into parts of at most so many elements. A larger piece is a part by itself."""
    part: list[Piece] = []
    n_elements = 0
    for piece in pieces:
        size = piece.of(piece.weight).numel()
        if part and n_elements + size > most:
            yield part
            part, n_elements = [], 0
        part.append(piece)
        n_elements += size
    if part:
        yield part
