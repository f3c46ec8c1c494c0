"""Moving as many streamed tensors into pinned memory as the host has room for.

They are chosen when training starts, and each is pinned when it is first copied, since it has to be read then anyway.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ..findings import Finding, tell
from ..text import cause, size
from .conversions import shaped_like
from .link import Link
from .sources import read_bytes, source_of

_READERS = 8
_chosen = WeakTensorKeyDictionary()  # to be pinned; it is used as a set
_pinned_at = WeakTensorKeyDictionary()  # the address of each pinned tensor


def is_pinned(tensor: torch.Tensor) -> bool:
    """Whether we have pinned the tensor, and it has not been given other data since."""
    return bool(_pinned_at.get(tensor) == tensor.data_ptr())


def choose_what_to_pin(tensors: Sequence[torch.Tensor], link: Link, room: float) -> str:
    """Choose tensors that take no more than `room` bytes of new memory. Returns words for where all will be."""
    unpinned = [tensor for tensor in tensors if tensor.nbytes and not is_pinned(tensor)]
    in_files = [tensor for tensor in unpinned if source_of(tensor)]
    in_memory = [tensor for tensor in unpinned if not source_of(tensor)]
    without_pinning = "read from their files" if in_files else "copied from its memory"
    if not link.pins:
        return without_pinning

    # A tensor that is in memory already only moves, so it needs room just for a moment.
    free = link.host_room()
    chosen = [tensor for tensor in in_memory if tensor.nbytes <= free]
    chosen += [in_files[index] for index in spread_over([tensor.nbytes for tensor in in_files], room)]
    for tensor in unpinned:
        _chosen.pop(tensor, None)
    _chosen.update((tensor, True) for tensor in chosen)
    if len(chosen) == len(unpinned):
        return "pinned"
    pinned_bytes = sum(tensor.nbytes for tensor in tensors if tensor in _chosen or is_pinned(tensor))
    return f"{size(pinned_bytes)} pinned and the rest {without_pinning}, as there is no room for more"


def pin_if_chosen(tensors: Sequence[torch.Tensor], link: Link) -> None:
    """Pin those of these tensors that were chosen. If the system allows no more, say so, and pin none from now on."""
    due = [tensor for tensor in tensors if _chosen.pop(tensor, False)]
    if not due:
        return
    try:
        with ThreadPoolExecutor(_READERS, "hf_freeze-pin") as threads:
            buffers = list(threads.map(partial(_pinned_copy, link), due))
    except (RuntimeError, OSError) as error:
        _chosen.clear()
        tell(Finding("stream", "note", f"The other frozen weights stay unpinned, as pinning failed ({cause(error)})"))
        return
    for tensor, buffer in zip(due, buffers, strict=True):
        with torch.inference_mode(False):
            tensor.data = shaped_like(tensor, buffer)
        _pinned_at[tensor] = tensor.data_ptr()


def _pinned_copy(link: Link, tensor: torch.Tensor) -> torch.Tensor:
    buffer = torch.from_numpy(link.host_buffer(tensor.nbytes))
    read_bytes(tensor, 0, buffer)
    return buffer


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
