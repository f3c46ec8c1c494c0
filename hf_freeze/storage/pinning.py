"""Moving as many streamed tensors into pinned memory as the host has room for."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ..findings import Finding, tell
from ..models.lazy_weight import is_lazy, value_of
from ..models.tensor_bytes import shaped_like
from ..text import cause, size
from . import host_memory
from .link import Link
from .weight_sources import Run, Sources

_READERS = 8


class Pinning:
    """Which of a model's tensors are pinned. Of each run that is the first so many, end to end in one buffer."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self._addresses = WeakTensorKeyDictionary()  # of each buffer, by its first tensor
        self._chosen: list[Run] = []

    def __reduce__(self) -> tuple[type, tuple[Sources]]:
        """Nothing of a model's copy is pinned."""
        return Pinning, (self.sources,)

    def pinned_start_of(self, run: Run) -> torch.Tensor:
        """The pinned bytes with which the run begins. There are none if it has been given other data since."""
        first, no_bytes = run.tensors[0], torch.empty(0, dtype=torch.uint8)
        if not self._has_our_buffer(first):
            return no_bytes
        return no_bytes.set_(first.untyped_storage())[: run.n_bytes]

    def choose(self, layers: Sequence[list[Run]], link: Link, reserved: int, to_come: int) -> str:
        """Pin what is in memory, and choose what else fits. Returns words for the result.

        `reserved` bytes are for waiting activations, and others `to_come` are as good as taken.
        """
        runs = [run for layer in layers for run in layer]
        is_in_files = any(self.sources.of(run.tensors[0]) for run in runs)
        without_pinning = "read from their files" if is_in_files else "copied from its memory"
        # Now, before a data loader's workers are forked and hold on to the old pages.
        least_room = host_memory.PINNABLE_SHARE * host_memory.room()
        for layer in layers:
            # Whatever else holds such a tensor keeps its memory taken, so see that the room really comes back.
            if link.pins and host_memory.room() >= max(least_room, sum(run.n_bytes for run in layer)):
                self._pin([run for run in layer if _owns_its_memory(run)], link)
        if not link.pins:
            return without_pinning

        unpinned = [run for run in runs if not len(self.pinned_start_of(run))]
        self._chosen = _starts_that_fit(unpinned, host_memory.room_to_pin(host_memory.room() - to_come, reserved))
        pinned_bytes = sum(len(self.pinned_start_of(run)) for run in runs) + sum(run.n_bytes for run in self._chosen)
        if pinned_bytes == sum(run.n_bytes for run in runs):
            return "pinned"
        return f"{size(pinned_bytes)} pinned and the rest {without_pinning}, as there is no room for more"

    def is_in_memory(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor of the host is known to have memory of its own, and not to be mapped from a file."""
        return self._has_our_buffer(tensor) or _owns_its_memory(Run([tensor]))

    def _has_our_buffer(self, tensor: torch.Tensor) -> bool:
        return bool(self._addresses.get(tensor) == tensor.data_ptr())

    def house(self, weights: Sequence[torch.Tensor], link: Link) -> None:
        """Give weights that will be written to a buffer each, which is pinned if it can be."""
        for weight in filter(is_lazy, weights):
            weight.data = value_of(weight)
        self._move([Run([weight]) for weight in weights if not self._has_our_buffer(weight)], link.host_bytes)

    def pin_chosen(self, link: Link) -> bool:
        """Read what was chosen into pinned memory, unless that has been done. Returns whether there was any."""
        chosen, self._chosen = self._chosen, []
        self._pin(chosen, link)
        return bool(chosen)

    def _pin(self, runs: list[Run], link: Link) -> None:
        """Give these runs' tensors pinned memory. If the system allows no more, say so."""
        try:
            self._move(runs, link.pinned_bytes)
        except (RuntimeError, OSError) as error:
            link.pins = False
            tell(Finding("stream", "note", f"The frozen weights stay unpinned, as pinning failed ({cause(error)})"))

    def _move(self, runs: list[Run], allocate: Callable[[int], torch.Tensor]) -> None:
        """Read each run into a new buffer, and have its tensors lie there."""

        def read(run: Run) -> torch.Tensor:
            buffer = allocate(run.n_bytes)
            self.sources.read_run(run, 0, buffer)
            return buffer

        with ThreadPoolExecutor(_READERS, "hf_freeze-pin") as threads:
            for run, buffer in zip(runs, threads.map(read, runs), strict=True):
                for tensor, (start, end) in zip(run.tensors, pairwise(run.edges), strict=True):
                    with torch.inference_mode(False):
                        tensor.data = shaped_like(tensor, buffer[start:end])
                self._addresses[run.tensors[0]] = buffer.data_ptr()


def _owns_its_memory(run: Run) -> bool:
    """Whether torch has allocated it, so that pinning only moves it. Any other may be mapped, and take no memory."""
    return all(tensor.untyped_storage().resizable() for tensor in run.tensors)


def _starts_that_fit(runs: Sequence[Run], room: float) -> list[Run]:
    """Choose the first tensors of runs, to fit in `room` and to give each stretch of the runs about the same share.

    Every layer then reads about as much from the disk, and has its own computing to hide that behind.
    """
    total = sum(run.n_bytes for run in runs)
    chosen, chosen_bytes, seen_bytes = [], 0, 0
    for run in runs:
        seen_bytes += run.n_bytes
        due_bytes, count = room * seen_bytes / total, 0
        for tensor in run.tensors:
            if chosen_bytes + tensor.nbytes / 2 > due_bytes or chosen_bytes + tensor.nbytes > room:
                break
            chosen_bytes, count = chosen_bytes + tensor.nbytes, count + 1
        if count:
            chosen.append(Run(run.tensors[:count]))
    return chosen
