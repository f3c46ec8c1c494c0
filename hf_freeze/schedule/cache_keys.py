"""Keys made of all that the frozen prefix's output depends on."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import xxhash

from .calls import DecoderCall, Reads

_IGNORED_LABEL = -100
# What stands for the mask in a key where there is none. With positions, the row may be packed samples, which do not
# attend to each other, so it must not share a key with a row that has a mask of ones.
_NO_MASK, _NO_MASK_BUT_POSITIONS = 1, 2


@dataclass(frozen=True)
class Piece:
    """The part of a batch that one entry holds."""

    key: str
    row: int
    span: slice  # of the row's columns


def pieces_of(call: DecoderCall, weights: str, labels: object, reads: Reads, unpack: bool) -> list[Piece]:
    """A piece for each row, or with `unpack` for each packed sample. Trailing padding that nothing reads is in none.

    `weights` is the fingerprint of the prefix's weights.
    """
    ids = call.ids.cpu().long()
    mask, positions = _mask_and_positions(call)
    tokens = torch.stack([ids, mask, positions], -1).numpy()
    context = xxhash.xxh3_128_digest(f"{weights} {call.context}".encode())

    pieces = []
    for row, length in enumerate(_lengths_read(call, mask, labels, reads)):
        starts = call.sample_starts[row] if unpack and call.sample_starts else [0]
        for start, end in pairwise([*starts, length]):
            key = xxhash.xxh3_128_hexdigest(context + tokens[row, start:end].tobytes())
            pieces.append(Piece(key, row, slice(start, end)))
    return pieces


def _mask_and_positions(call: DecoderCall) -> tuple[torch.Tensor, torch.Tensor]:
    """Both on the host, in the shape of the ids, with defaults for what the call leaves out."""
    shape = call.ids.shape
    mask, positions = call.inputs.get("attention_mask"), call.inputs.get("position_ids")
    if mask is None:
        mask = torch.full(shape, _NO_MASK if positions is None else _NO_MASK_BUT_POSITIONS)
    if positions is None:
        positions = torch.arange(shape[1])
    return mask.cpu().long().expand(shape), positions.cpu().long().expand(shape)


def _lengths_read(call: DecoderCall, mask: torch.Tensor, labels: object, reads: Reads) -> list[int]:
    """For each row, its length up to the last position that the loss may read, and at least 1."""
    rows, width = mask.shape
    if reads is not Reads.LABELLED_POSITIONS or "shift_labels" in call.inputs:
        return [width] * rows
    is_read = mask != 0
    if isinstance(labels, torch.Tensor):
        is_read = is_read | (labels.cpu() != _IGNORED_LABEL)
    ends_of_read_positions = is_read * torch.arange(1, width + 1)
    return ends_of_read_positions.amax(1).clamp(min=1).tolist()
