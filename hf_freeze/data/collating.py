"""Making a batch's tokens from its rows as the run's collator will, without running any code of the user's.

A collator of transformers or TRL is run on a copy. Any other may count its calls or draw random numbers, so it is never
run twice. In its place we look for a way of padding that gives the batches which it has made.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn
from transformers import BatchEncoding, PreTrainedTokenizerBase
from transformers.trainer_utils import RemoveColumnsCollator

from .side_loader import random_state_kept
from .token_inputs import BATCH_INPUTS, TOKEN_INPUTS

_COLLATOR_LIBRARIES = ("transformers.", "trl.")
_USUAL_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
Tokens = dict[str, Any]  # the part of a batch that the frozen layers depend on, and its labels
Collate = Callable[[list[Any]], Tokens | None]
Example = tuple[list[Any], Tokens]  # the rows of a real batch, and its tokens


def tokens_of(batch: Any) -> Tokens:
    """A copy, on the host, of the batch's tokens and labels. All else that it carries is left out."""
    if not isinstance(batch, Mapping):
        return {}
    kept = {name: batch[name] for name in (*BATCH_INPUTS, "labels") if name in batch}
    return {name: value.to("cpu", copy=True) if torch.is_tensor(value) else value for name, value in kept.items()}


def are_same_tokens(predicted: Tokens | None, real: Tokens) -> bool:
    """Whether the frozen layers would get the same from both. The labels do not count."""
    if not predicted or any((name in predicted) != (name in real) for name in BATCH_INPUTS):
        return False
    names = (name for name in BATCH_INPUTS if name in real)
    return all(torch.equal(torch.as_tensor(predicted[name]), torch.as_tensor(real[name])) for name in names)


def collate_like(collator: Any, examples: list[Example]) -> Collate | None:
    """A harmless function that makes each example's tokens from its rows, or None if we know of none."""
    if not all("input_ids" in tokens and all(map(_is_plain_row, rows)) for rows, tokens in examples):
        return None
    candidates: Iterable[Collate] = _paddings(examples)
    if _is_from_a_library(collator):
        candidates = [partial(_run_library_collator, _copy_of(collator))]
    for collate in candidates:
        if all(are_same_tokens(collate(rows), tokens) for rows, tokens in examples):
            return collate
    return None


def _is_plain_row(row: Any) -> bool:
    return type(row) in (dict, BatchEncoding, list, torch.Tensor)


def _is_from_a_library(collator: Any) -> bool:
    if type(collator) is RemoveColumnsCollator:
        return _is_from_a_library(collator.data_collator)
    home = collator.__module__ if inspect.isfunction(collator) else type(collator).__module__
    return str(home).startswith(_COLLATOR_LIBRARIES)


def _copy_of(collator: Any) -> Any:
    """A copy of a library's collator, with a random generator of its own and the same tokenizer and model."""
    inner = getattr(collator, "data_collator", collator)
    not_copied = {}
    for item in getattr(inner, "__dict__", {}).values():
        is_processor = hasattr(item, "tokenizer")
        if is_processor or isinstance(item, PreTrainedTokenizerBase | nn.Module):
            not_copied[id(item)] = item
    return copy.deepcopy(collator, not_copied)


def _run_library_collator(collator: Any, rows: list[Any]) -> Tokens:
    with random_state_kept():
        return tokens_of(collator(_with_new_containers(rows)))


def _with_new_containers(value: Any) -> Any:
    """A copy of nested dicts and lists that shares their tensors. Some collators write into their rows."""
    # A deep copy would copy the whole tensor behind each view of one.
    if isinstance(value, Mapping):
        return {key: _with_new_containers(item) for key, item in value.items()}
    if isinstance(value, list):
        is_nested = bool(value) and isinstance(value[0], Mapping | list)
        return [_with_new_containers(item) for item in value] if is_nested else list(value)
    return value


@dataclass(frozen=True)
class _Padding:
    """One way to cut rows and pad them into a batch."""

    dtypes: dict[str, torch.dtype]  # of each input that the batch has
    longest: int | None  # rows are cut to this
    multiple: int  # the width is a multiple of this
    side: str
    pad_id: int | None  # None until a padded batch has shown it

    def __call__(self, rows: list[Any]) -> Tokens | None:
        """The rows as a batch, or None if that takes padding and the pad id is not known."""
        ids = [_column(row, "input_ids")[: self.longest] for row in rows]
        width = math.ceil(max(map(len, ids)) / self.multiple) * self.multiple
        if self.pad_id is None and min(map(len, ids)) < width:
            return None
        batch = {}
        for name, dtype in self.dtypes.items():
            filler = self.pad_id if name == "input_ids" else 0
            batch[name] = torch.full((len(rows), width), filler or 0, dtype=dtype)
            for index, row in enumerate(rows):
                values = _column(row, name)[: self.longest]
                start = 0 if self.side == "right" else width - len(values)
                batch[name][index, start : start + len(values)] = values
        return batch


def _paddings(examples: list[Example]) -> Iterator[Collate]:
    """Yield guesses at how the collator cuts and pads, smallest width multiple first. The caller tests each."""
    if any(isinstance(row, Mapping) and "input_ids" not in row for rows, _ in examples for row in rows):
        return
    dtypes = {name: value.dtype for name, value in examples[-1][1].items() if name in TOKEN_INPUTS}
    cut_length = None
    sides_and_pad_ids: list[tuple[str, int | None]] = [("right", None)]
    for rows, tokens in examples:
        ids = tokens["input_ids"]
        lengths = [len(_column(row, "input_ids")) for row in rows]
        if ids.ndim != 2 or len(ids) != len(rows):
            return
        if max(lengths) > ids.shape[1]:
            cut_length = ids.shape[1]
        if min(lengths) < ids.shape[1]:
            # The shortest row was padded, so the pad id is at one of its ends.
            padded = ids[lengths.index(min(lengths))]
            sides_and_pad_ids = [("right", int(padded[-1])), ("left", int(padded[0]))]
    fixed_width = examples[-1][1]["input_ids"].shape[1]  # as a multiple, it stands for padding="max_length"
    for multiple, (side, pad_id) in product((*_USUAL_MULTIPLES, fixed_width), sides_and_pad_ids):
        yield _Padding(dtypes, cut_length, multiple, side, pad_id)


def _column(row: Any, name: str) -> torch.Tensor:
    """One input of a row, or what a collator usually makes in its place. A row may also be just its ids."""
    columns = row if isinstance(row, Mapping) else {"input_ids": row}
    if name in columns:
        return torch.as_tensor(columns[name]).flatten().cpu()
    length = len(_column(row, "input_ids"))
    return torch.arange(length) if name == "position_ids" else torch.ones(length, dtype=torch.long)
