"""Activations that wait on the host, and their copies to and from the device, which run beside its computing."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import recursively_apply

from ..models.tensor_bytes import as_bytes
from . import link
from .conversions import shaped_like

_ALIGNMENT = 512
# A batch's last hidden state waits too, and one more stands for its masks, positions and router logits.
_STATES_BESIDE_INPUTS = 2


def bytes_to_park(hidden_bytes: float, crossed_layers: int) -> int:
    """What batches take on the host in a sweep, given the size of their hidden states at one layer."""
    return int(hidden_bytes * (crossed_layers + _STATES_BESIDE_INPUTS))


@dataclass(frozen=True, eq=False)
class Parked:
    """A tensor of the device, on the host. Only its Parking may read it, since it may still be being written."""

    on_host: torch.Tensor

    def has_room_for(self, tensor: torch.Tensor) -> bool:
        return self.on_host.shape == tensor.shape and self.on_host.dtype == tensor.dtype


class Parking:
    """One pinned buffer, and one thread that makes all copies to and from it in the order in which they are asked."""

    def __init__(self, device: torch.device) -> None:
        self._link = link.link_to(device)  # of its own, so that its copies do not queue behind a layer's
        self._thread = ThreadPoolExecutor(1, "hf_freeze-park")
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._used = 0
        self._last_write: Future[None] | None = None

    def reset(self, n_bytes: int) -> None:
        """Forget all that is parked, and have a buffer of at least this size."""
        self._finish_writing()
        self._used = 0
        if n_bytes > len(self._buffer):
            self._buffer = torch.empty(0, dtype=torch.uint8)  # first, to make room
            self._buffer = self._link.host_tensor(n_bytes)

    def close(self) -> None:
        """End the thread, and free the buffer."""
        self._thread.shutdown(cancel_futures=True)
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def park(self, tensor: torch.Tensor, reusing: Parked | None = None) -> Parked:
        """Start copying a tensor to the host: over `reusing`, if that is given and has its shape and dtype."""
        parked = reusing if reusing and reusing.has_room_for(tensor) else self._new_place(tensor)
        # Otherwise the program could run far ahead of the device, with every tensor waiting there for its copy.
        self._finish_writing()
        self._last_write = self._start_copies([(parked.on_host, tensor.detach().contiguous())])
        return parked

    def park_all(self, value: Any) -> Any:
        """Return nested tuples, lists and dicts with each of the device's tensors parked, once however often it is."""
        places: dict[torch.Tensor, Parked] = {}

        def park_once(tensor: torch.Tensor) -> Parked | torch.Tensor:
            if tensor.device != self._link.device:
                return tensor
            if tensor not in places:
                places[tensor] = self.park(tensor)
            return places[tensor]

        return recursively_apply(park_once, value)

    def fetch(self, value: Any) -> Any:
        """Return nested tuples, lists and dicts with a new tensor on the device for each Parked."""
        return self._start_fetch(value)()

    def fetch_each(self, values: Sequence[Any]) -> Iterator[Any]:
        """Fetch the values one after another. The first starts at once, and each other as the one before is taken."""
        under_way = [self._start_fetch(value) for value in values[:1]]

        def take_each() -> Iterator[Any]:
            for value in values[1:]:
                under_way.append(self._start_fetch(value))
                yield under_way.pop(0)()
            yield under_way.pop()()

        return take_each()

    def _start_fetch(self, value: Any) -> Callable[[], Any]:
        """Start a `fetch`, and return a function that waits for its result."""
        copies = []

        def allocate(parked: Parked) -> torch.Tensor:
            target = torch.empty_like(parked.on_host, device=self._link.device)
            copies.append((target, parked.on_host))
            return target

        fetched = recursively_apply(allocate, value, test_type=lambda item: isinstance(item, Parked))
        job = self._start_copies(copies)

        def result() -> Any:
            job.result()
            return fetched

        return result

    def _start_copies(self, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> "Future[None]":
        """Have the thread copy into each target from its source, once the device has done its work so far."""
        wait = self._link.mark()

        def copy_all() -> None:
            wait()
            while copies:
                target, source = copies.pop()
                self._link.copy(as_bytes(target), as_bytes(source))

        return self._thread.submit(copy_all)

    def _finish_writing(self) -> None:
        write, self._last_write = self._last_write, None
        if write:
            write.result()

    def _new_place(self, tensor: torch.Tensor) -> Parked:
        """A place in the buffer, or in ordinary memory if that is full."""
        start, end = self._used, self._used + tensor.nbytes
        if end > len(self._buffer):
            return Parked(torch.empty(tensor.shape, dtype=tensor.dtype))
        self._used = math.ceil(end / _ALIGNMENT) * _ALIGNMENT
        return Parked(shaped_like(tensor, self._buffer[start:end]))
