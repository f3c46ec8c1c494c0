"""Training samples as the model gets them, and showing a few of their tokens as evidence."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

IGNORED = -100
_SHOWN_TOKENS = 6


@dataclass(frozen=True)
class Sample:
    """One row of a batch without its padding, or one of the samples that are packed into a row."""

    ids: list[int]
    labels: list[int]  # in step with the ids, as a model expects them; the first is never scored
    padding_labels: list[int]  # those that the row's padding has
    follows_another: bool = False  # in its row

    @cached_property
    def scored(self) -> list[int]:
        """The labels that count in the loss, without the padding's."""
        return [label for label in self.labels[1:] if label != IGNORED]

    @cached_property
    def scored_padding(self) -> list[int]:
        return [label for label in self.padding_labels if label != IGNORED]


def samples_in(batch: Mapping[str, Any], pad_id: int | None) -> Iterator[Sample]:
    """Yield the samples of a language model's batch. There are none if it has no label for each token."""
    ids = _rows(batch.get("input_ids"))
    if ids is None:
        return
    labels = _rows(batch.get("shift_labels"), like=ids)
    labels = [[IGNORED, *row[:-1]] for row in labels] if labels else _rows(batch.get("labels"), like=ids)
    if labels is None:
        return
    masks, positions = _rows(batch.get("attention_mask"), like=ids), _rows(batch.get("position_ids"), like=ids)
    for row, (row_ids, row_labels) in enumerate(zip(ids, labels, strict=True)):
        start, end = _span_by_mask(masks[row]) if masks else _span_by_token(row_ids, pad_id)
        if positions:
            start, end = _without_unnumbered(positions[row], start, end)
        padding_labels = row_labels[:start] + row_labels[end:]
        restarts = [column for column in range(start + 1, end) if positions and positions[row][column] == 0]
        for first, last in pairwise([start, *restarts, end]):
            own_padding = padding_labels if last == end else []
            yield Sample(row_ids[first:last], row_labels[first:last], own_padding, follows_another=first > start)


def _rows(tensor: Any, like: list[list[int]] | None = None) -> list[list[int]] | None:
    """A matrix of integers as lists, or None if this is anything else, or has another shape than `like`."""
    if getattr(tensor, "ndim", None) != 2 or tensor.is_floating_point() or not tensor.numel():
        return None
    if like is not None and tuple(tensor.shape) != (len(like), len(like[0])):
        return None
    rows: list[list[int]] = tensor.tolist()
    return rows


def _span_by_mask(mask: list[int]) -> tuple[int, int]:
    """The first attended column, and the one after the last."""
    attended = [column for column, value in enumerate(mask) if value]
    return (attended[0], attended[-1] + 1) if attended else (0, 0)


def _without_unnumbered(positions: list[int], start: int, end: int) -> tuple[int, int]:
    """Leave out of a span the padding at either end whose positions are all 0."""
    while end - start > 1 and positions[end - 1] == 0:
        end -= 1
    while end - start > 1 and positions[start] == positions[start + 1] == 0:
        start += 1
    return start, end


def _span_by_token(ids: list[int], pad_id: int | None) -> tuple[int, int]:
    """With no mask, padding is a run of the pad token at either end. One of each run stays: it may be an end token."""
    start, end = 0, len(ids)
    while end - start > 1 and ids[end - 1] == ids[end - 2] == pad_id:
        end -= 1
    while end - start > 1 and ids[start] == ids[start + 1] == pad_id:
        start += 1
    return start, end


def excerpt(sample: Sample, tokenizer: Any, around: int) -> str:
    """A few of a sample's tokens near a position, with those that are scored in brackets."""
    start = max(0, min(around - _SHOWN_TOKENS // 2, len(sample.ids) - _SHOWN_TOKENS))
    shown = []
    for column, token in list(enumerate(sample.ids))[start : start + _SHOWN_TOKENS]:
        is_scored = column > 0 and sample.labels[column] != IGNORED
        shown.append(f"[{quoted(token, tokenizer)}]" if is_scored else quoted(token, tokenizer))
    before, after = "... " * (start > 0), " ..." * (start + _SHOWN_TOKENS < len(sample.ids))
    return f"One sample, with what is scored in brackets: {before}{' '.join(shown)}{after}"


def quoted(token: int, tokenizer: Any) -> str:
    """A token's text in quotes, or its id if there is no tokenizer that knows it."""
    is_known = tokenizer is not None and 0 <= token < len(tokenizer)
    return repr(tokenizer.decode([token])) if is_known else str(token)
