"""Holding a weight of one saved model beside the same weight of another, however each lays it out."""

from collections.abc import Iterator

import torch

from ...checkpoints.records.base_samples import roundings_of
from .model_files import ModelFiles
from .values import Values


def paired(tuned: ModelFiles, base: ModelFiles, name: str) -> Iterator[tuple[Values, Values]]:
    """Yield a weight of the one model and of the other: in parts, if both have the same parts on disk."""
    keys = tuned.group_of[name].keys
    if keys == base.group_of[name].keys and all(map(base.has_values_at, keys)):
        for key in keys:
            yield tuned.values_at(key), base.values_at(key)
    else:
        yield tuned.values(name), base.values(name)


def is_as_loaded(tuned: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether these elements are the base's, perhaps rounded as a run in 16 bits loads them."""
    ours = tuned.float().view(torch.int32)  # as bits, so that NaN equals NaN
    return any(torch.equal(ours, rounded.view(torch.int32)) for rounded in roundings_of(base))


def is_unchanged(tuned: ModelFiles, base: ModelFiles, name: str) -> bool:
    """Whether every element of a weight is the base's."""
    for ours, theirs in paired(tuned, base, name):
        if ours.shape != theirs.shape or not all(map(is_as_loaded, ours.all_blocks(), theirs.all_blocks())):
            return False
    return True


def are_equal(first: Values, second: Values) -> bool:
    """Whether two weights have the same values, but for the rounding of one that was loaded in 16 bits."""
    if first.shape != second.shape:
        return False
    pairs = zip(first.all_blocks(), second.all_blocks(), strict=True)
    return all(is_as_loaded(ours, theirs) or is_as_loaded(theirs, ours) for ours, theirs in pairs)
