"""Counting the tokens that a run's samples read and predict."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

COLUMNS = ("input_ids", "labels", "attention_mask")


@dataclass
class TokenUse:
    """How often each token is among some samples' inputs, and among their labels."""

    inputs: Counter[int] = field(default_factory=Counter)
    labels: Counter[int] = field(default_factory=Counter)
    n_samples: int = 0

    @classmethod
    def in_rows(cls, rows: Sequence[Mapping[str, Any]], are_labels_apart: bool) -> "TokenUse":
        """Count the tokens in samples, or in batches of them, without their padding.

        `are_labels_apart` says that the labels are a sequence of their own, as an encoder-decoder's are.
        """
        inputs, labels, n_samples = [], [], 0
        for row in rows:
            ids, row_labels, mask = (_integers(row.get(name)) for name in COLUMNS)
            if ids is None and row_labels is None:
                continue
            n_samples += len(np.atleast_2d(row_labels if ids is None else ids))
            if ids is not None:
                inputs.append(_unmasked(ids, mask))
            if row_labels is None:  # a collator will make them of the ids
                labels.append(inputs[-1])
            else:
                labels.append(_unmasked(row_labels, None if are_labels_apart else mask))
        return cls(_counted(inputs), _counted(labels), n_samples)

    def __add__(self, other: "TokenUse") -> "TokenUse":
        return TokenUse(self.inputs + other.inputs, self.labels + other.labels, self.n_samples + other.n_samples)


def _integers(value: object) -> np.ndarray | None:
    """The value as an array of integers or truth values, or None if it is anything else."""
    if isinstance(value, torch.Tensor) and not value.is_floating_point():
        value = value.cpu().numpy()
    elif isinstance(value, list) and value and isinstance(value[0], int):
        value = np.array(value)
    return value if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "iub" else None


def _unmasked(tokens: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    return tokens[mask != 0] if mask is not None and mask.shape == tokens.shape else tokens.ravel()


def _counted(arrays: list[np.ndarray]) -> Counter[int]:
    """How often each token is in the arrays. A label of -100 is none."""
    if not arrays:
        return Counter()
    tokens, counts = np.unique(np.concatenate(arrays), return_counts=True)
    return Counter({token: count for token, count in zip(tokens.tolist(), counts.tolist(), strict=True) if token >= 0})
