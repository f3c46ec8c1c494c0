"""Moving as many streamed weights into pinned memory as the host has room for."""

from collections.abc import Sequence

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ..text import cause, size
from .link import Link
from .sources import read_bytes, source_of

_pinned_at = WeakTensorKeyDictionary()  # the address of each pinned weight


def is_pinned(weight: torch.Tensor) -> bool:
    """Whether we have pinned the weight, and it has not been given other data since."""
    return bool(_pinned_at.get(weight) == weight.data_ptr())


def pin_what_fits(weights: Sequence[torch.Tensor], link: Link, room: float) -> str:
    """Pin weights with no more than `room` bytes of new memory. Returns words for where they all are now."""
    unpinned = [weight for weight in weights if weight.nbytes and not is_pinned(weight)]
    in_files = [weight for weight in unpinned if source_of(weight)]
    in_memory = [weight for weight in unpinned if not source_of(weight)]
    without_pinning = "read from their files" if in_files else "copied from its memory"
    if not link.pins:
        return without_pinning

    # A weight that is in memory already only moves, so it needs room just for a moment.
    free = link.host_room()
    chosen = [weight for weight in in_memory if weight.nbytes <= free]
    chosen += [in_files[index] for index in spread_over([weight.nbytes for weight in in_files], room)]
    reason = "there is no room for more"
    try:
        for weight in chosen:
            _pin(weight, link)
    except (RuntimeError, OSError) as error:
        reason = f"pinning failed ({cause(error)})"
    if all(map(is_pinned, unpinned)):
        return "pinned"
    pinned_bytes = sum(weight.nbytes for weight in weights if is_pinned(weight))
    return f"{size(pinned_bytes)} pinned and the rest {without_pinning}, as {reason}"


def spread_over(sizes: Sequence[int], room: float) -> list[int]:
    """Choose indices whose sizes fit in `room`, so that each stretch of the sequence has about the same share chosen.

    Every layer then reads about as much from the disk, and has its own computing to hide that behind.
    """
    total = sum(sizes)
    chosen, chosen_bytes, seen_bytes = [], 0, 0
    for index, n_bytes in enumerate(sizes):
        seen_bytes += n_bytes
        due_bytes = room * seen_bytes / total
        is_nearer_with_it = chosen_bytes + n_bytes / 2 <= due_bytes
        if is_nearer_with_it and chosen_bytes + n_bytes <= room:
            chosen.append(index)
            chosen_bytes += n_bytes
    return chosen


def _pin(weight: torch.Tensor, link: Link) -> None:
    """Move one weight into pinned memory of its own. There is no second copy."""
    buffer = torch.from_numpy(link.host_buffer(weight.nbytes))
    read_bytes(weight, 0, buffer)
    weight.data = buffer.view(weight.dtype).view(weight.shape)
    _pinned_at[weight] = weight.data_ptr()
