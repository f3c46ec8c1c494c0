"""Tokens whose rows in the head are almost the same. While it is frozen, a model cannot learn to prefer one of them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..engines.tensors import copy_columns, full_shape

# Two rows of the head are twins if they are closer than this share of a typical row's distance from the mean. In
# SmolLM2, GPT-2, T5 and BERT, rows that pretraining never used lie within 0.07 of each other, and those of ordinary
# text at 0.3 or more from any other.
_TWIN_DISTANCE = 0.1
_NO_DISTANCE = 0.005  # about what rounding to bf16 leaves between two copies of a row
_MIN_COLUMNS = 16  # in fewer dimensions, chance makes twins
_MAX_SAMPLED_COLUMNS = 64  # a few columns of the head are enough to tell
_TOKENS_AT_A_TIME = 64  # limits the size of the matrix of distances


class Twins(NamedTuple):
    """The other rows that are like a token's."""

    number: int
    is_one_identical: bool


class HeadRows:
    """A few columns of a head, on the host."""

    def __init__(self, weight: torch.Tensor) -> None:
        """Under ZeRO-3 all ranks call it."""
        self._rows = torch.empty(0, _MIN_COLUMNS)  # a narrow head has none to judge
        shape = full_shape(weight)
        if len(shape) == 2 and shape[1] >= _MIN_COLUMNS:
            self._rows = copy_columns(weight, slice(None, None, math.ceil(shape[1] / _MAX_SAMPLED_COLUMNS)))
        self._rows -= self._rows.mean(0)
        self._typical_distance = self._rows.norm(dim=1).median()
        self._known: dict[int, Twins] = {}

    def twins_of(self, tokens: Iterable[int]) -> dict[int, Twins]:
        """Return the twins of each of these tokens that has any."""
        in_head = sorted(token for token in tokens if token < len(self._rows))
        unknown = [token for token in in_head if token not in self._known]
        for start in range(0, len(unknown), _TOKENS_AT_A_TIME):
            chunk = unknown[start : start + _TOKENS_AT_A_TIME]
            for token, distances in zip(chunk, torch.cdist(self._rows[chunk], self._rows), strict=True):
                near = distances[distances < _TWIN_DISTANCE * self._typical_distance]  # with the row itself
                identical = near[near < _NO_DISTANCE * self._typical_distance]
                self._known[token] = Twins(len(near) - 1, len(identical) > 1)
        return {token: self._known[token] for token in in_head if self._known[token].number > 0}
