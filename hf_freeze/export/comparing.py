"""Holding a weight of one saved model beside the same weight of another, however each lays it out."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..checkpoints.base_samples import roundings_of
from ..checkpoints.stored import StoredTensor
from .model_files import ModelFiles
from .tensor_files import read_elements

_ELEMENTS_AT_A_TIME = 2**20


class Values(NamedTuple):
    """A tensor's elements, in a file or in memory."""

    source: StoredTensor | torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def read(self, spans: list[range]) -> torch.Tensor:
        """Return these stretches of the flat tensor, end to end."""
        if isinstance(self.source, StoredTensor):
            return read_elements(self.source, spans)
        flat = self.source.reshape(-1)
        return torch.cat([flat[span.start : span.stop] for span in spans])


def values_of(files: ModelFiles, name: str) -> Values:
    """Return a weight as the model has it. It is read now only if loading has to convert it."""
    return Values(files.stored_as_it_is(name) or files.read(name))


def paired(tuned: ModelFiles, base: ModelFiles, name: str) -> Iterator[tuple[Values, Values]]:
    """Yield a weight of the one model and of the other: in parts, if both have the same parts on disk."""
    keys = tuned.group_of[name].keys
    if keys == base.group_of[name].keys:
        stored = [(tuned.slots[key].stored, base.slots[key].stored) for key in keys]
        parts = [(Values(ours), Values(theirs)) for ours, theirs in stored if ours and theirs]
        if len(parts) == len(keys):
            yield from parts
            return
    yield values_of(tuned, name), values_of(base, name)


def in_chunks(numel: int) -> Iterator[range]:
    """Cut so many elements into stretches that take little memory."""
    for start in range(0, numel, _ELEMENTS_AT_A_TIME):
        yield range(start, min(numel, start + _ELEMENTS_AT_A_TIME))


def is_base_there(tuned: Values, base: Values, span: range) -> bool:
    """Whether these elements are the base's, perhaps rounded as a run in 16 bits loads them."""
    ours = tuned.read([span]).float().view(torch.int32)  # as bits, so that NaN equals NaN
    return any(torch.equal(ours, rounded.view(torch.int32)) for rounded in roundings_of(base.read([span])))


def is_unchanged(tuned: ModelFiles, base: ModelFiles, name: str) -> bool:
    """Whether every element of a weight is the base's."""
    for ours, theirs in paired(tuned, base, name):
        if ours.shape != theirs.shape or not all(is_base_there(ours, theirs, span) for span in in_chunks(ours.numel)):
            return False
    return True
