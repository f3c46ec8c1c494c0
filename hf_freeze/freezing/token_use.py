"""Counting the samples that read each token, and those that predict it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

# The columns of TRL's preference data sets.
_PROMPTS = ("prompt_ids", "prompt_input_ids")
_ANSWERS = ("chosen_ids", "rejected_ids", "completion_ids", "chosen_input_ids", "rejected_input_ids")
COLUMNS = ("input_ids", "labels", "attention_mask", "completion_mask", *_PROMPTS, *_ANSWERS)
Sample = dict[str, np.ndarray]


@dataclass
class TokenUse:
    """For each token, how many of some samples have it among their inputs, and how many among their labels."""

    inputs: Counter[int] = field(default_factory=Counter)
    labels: Counter[int] = field(default_factory=Counter)
    n_samples: int = 0
    n_tokens: int = 0

    def __add__(self, other: "TokenUse") -> "TokenUse":
        totals = self.n_samples + other.n_samples, self.n_tokens + other.n_tokens
        return TokenUse(self.inputs + other.inputs, self.labels + other.labels, *totals)


def count_tokens(rows: Iterable[Mapping[str, Any]], is_encoder_decoder: bool, are_collated: bool) -> TokenUse:
    """Count the tokens in a data set's rows, or in collated batches, without their padding."""
    inputs, labels, n_tokens = [], [], 0
    for sample in (sample for row in rows for sample in _samples_in(row)):
        answers = [sample[name] for name in _ANSWERS if name in sample]
        read = [_masked(sample, "input_ids", "attention_mask"), *map(sample.get, _PROMPTS), *answers]
        if "labels" in sample:
            said = sample["labels"] if is_encoder_decoder else _masked(sample, "labels", "attention_mask")
            read += [said] if is_encoder_decoder else []  # its decoder reads them
        elif "completion_mask" in sample:
            said = _masked(sample, "input_ids", "completion_mask")
        else:
            said = None if are_collated else read[0]  # a collator will make them of the ids
        inputs.append(_distinct(read))
        labels.append(_distinct([said, *answers]))
        n_tokens += sum(len(ids) for ids in read if ids is not None)
    return TokenUse(_counted(inputs), _counted(labels), len(inputs), n_tokens)


def _samples_in(row: Mapping[str, Any]) -> Iterator[Sample]:
    """Yield a row's columns of integers, once for each sample if it is a batch."""
    columns = {name: np.atleast_2d(array) for name in COLUMNS if (array := _integers(row.get(name))) is not None}
    for index in range(min(map(len, columns.values()), default=0)):
        yield {name: array[index].ravel() for name, array in columns.items()}


def _integers(value: object) -> np.ndarray | None:
    """The value as an array of integers or truth values, or None if it is anything else."""
    if isinstance(value, torch.Tensor) and not value.is_floating_point():
        value = value.cpu().numpy()
    elif isinstance(value, list) and value and isinstance(value[0], int):
        value = np.array(value)
    return value if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "iub" else None


def _masked(sample: Sample, name: str, mask_name: str) -> np.ndarray | None:
    """A column where a mask is on. A mask that is absent, or has another shape, hides nothing."""
    tokens, mask = sample.get(name), sample.get(mask_name)
    return tokens if tokens is None or mask is None or mask.shape != tokens.shape else tokens[mask != 0]


def _distinct(arrays: list[np.ndarray | None]) -> np.ndarray:
    return np.unique(np.concatenate([np.empty(0, int), *(array for array in arrays if array is not None)]))


def _counted(arrays: list[np.ndarray]) -> Counter[int]:
    """How often each token is in the arrays. A label of -100 is none."""
    tokens, counts = np.unique(np.concatenate([np.empty(0, int), *arrays]), return_counts=True)
    return Counter({token: count for token, count in zip(tokens.tolist(), counts.tolist(), strict=True) if token >= 0})
