"""Reading a bounded sample of a data set ahead of training, where that runs no code of the user's."""

import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset
from transformers import BatchEncoding, BatchFeature

Row = dict[str, Any]
ROWS_FOR_AN_IMPRESSION = 500
ROWS_FOR_A_SEARCH = 100_000  # for what only a few may have, such as the greatest length
_ROWS_AT_A_TIME = 500
_PLAIN_ROWS = (dict, BatchEncoding, BatchFeature)


def is_plain_dataset(dataset: Any) -> bool:
    """Whether reading a sample runs no code of the user's, and so can be done twice without harm."""
    kind = type(dataset)
    if kind is Subset:
        return is_plain_dataset(dataset.dataset)
    if kind is ConcatDataset:
        return all(map(is_plain_dataset, dataset.datasets))
    if kind.__module__ == "datasets.arrow_dataset":
        return bool(dataset.format["type"] != "custom")  # as after with_transform()
    return kind in (list, tuple) and all(type(row) in _PLAIN_ROWS for row in dataset[:1])


def drawn_rows(dataset: Any, columns: tuple[str, ...], most: int) -> Iterator[Row]:
    """Yield up to `most` rows from all over a plain data set, with those of the columns that they have.

    They are the same in every run. Any other data set yields none, and is not touched.
    """
    if not is_plain_dataset(dataset):
        return
    indices = random.Random(0).sample(range(len(dataset)), min(len(dataset), most))
    for start in range(0, len(indices), _ROWS_AT_A_TIME):
        yield from _rows_at(dataset, sorted(indices[start : start + _ROWS_AT_A_TIME]), columns)


def sequence_lengths(dataset: Any, most: int = ROWS_FOR_AN_IMPRESSION) -> list[int]:
    """Return the lengths of up to `most` samples. There are none unless the data set is plain and tokenized."""
    lengths = []
    for row in drawn_rows(dataset, ("input_ids",), most):
        ids = row.get("input_ids")
        if ids is None:
            return []
        lengths.append(ids.shape[-1] if hasattr(ids, "shape") else len(ids))
    return lengths


def _rows_at(dataset: Any, indices: list[int], columns: tuple[str, ...]) -> Iterator[Row]:
    """Yield these rows of a plain data set. No other column is read, since it may hold images."""
    if isinstance(dataset, Subset):
        yield from _rows_at(dataset.dataset, [int(dataset.indices[index]) for index in indices], columns)
    elif isinstance(dataset, ConcatDataset):
        starts, indices_by_part = [0, *dataset.cumulative_sizes], defaultdict(list)
        for index in indices:
            part = bisect_right(starts, index) - 1
            indices_by_part[part].append(index - starts[part])
        for part, indices_in_part in indices_by_part.items():
            yield from _rows_at(dataset.datasets[part], indices_in_part, columns)
    elif isinstance(dataset, list | tuple):
        for index in indices:
            row = dataset[index] if type(dataset[index]) in _PLAIN_ROWS else {}
            yield {name: row[name] for name in columns if name in row}
    else:
        yield from _rows_of_table(dataset, indices, [name for name in columns if name in dataset.column_names])


def _rows_of_table(dataset: Any, indices: list[int], columns: list[str]) -> Iterator[Row]:
    """Yield these rows of a datasets.Dataset, with arrays for its lists."""
    if not columns:
        yield from ({} for _ in indices)
        return
    table = dataset.select_columns(columns).with_format("arrow")[indices]
    for values in zip(*(table[name].to_numpy() for name in columns), strict=True):
        yield dict(zip(columns, values, strict=True))
