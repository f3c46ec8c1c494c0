"""Keys made of all that the frozen prefix's output depends on."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import xxhash

from .calls import DecoderCall, Reads


@dataclass(frozen=True)
class Piece:
    """The part of a batch that one entry holds."""

    key: str
    row: int
    span: slice


def pieces_of(call: DecoderCall, weights: str, labels: Any, reads: Reads, unpack: bool) -> list[Piece]:
    """A piece for each row, or with `unpack` for each packed sample. Trailing padding that nothing reads is in none."""
    ids = call.ids.cpu()
    mask, positions = call.inputs.get("attention_mask"), call.inputs.get("position_ids")
    if mask is None:
        # Positions with no mask may be packed samples, which do not attend to each other.
        mask = torch.full_like(ids, 1 if positions is None else 2)
    positions = torch.arange(ids.shape[1]) if positions is None else positions
    mask, positions = (tensor.cpu().long().expand_as(ids) for tensor in (mask, positions))
    read = mask != 0
    if reads is not Reads.LABELLED_POSITIONS or "shift_labels" in call.inputs:
        read = torch.ones_like(read)
    elif labels is not None:
        read = read | (labels.cpu() != -100)
    lengths = (read * torch.arange(1, ids.shape[1] + 1)).amax(1).clamp(min=1).tolist()
    starts = call.starts if unpack and call.starts else [[0]] * len(ids)
    tokens = torch.stack([ids.long(), mask, positions], -1).numpy()
    context = xxhash.xxh3_128_digest(f"{weights} {call.context}".encode())
    return [
        Piece(xxhash.xxh3_128_hexdigest(context + tokens[row, start:end].tobytes()), row, slice(start, end))
        for row, length in enumerate(lengths)
        for start, end in pairwise([*starts[row], length])
    ]
