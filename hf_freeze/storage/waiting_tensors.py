"""Activations that wait on the host, and their copies to and from the device, which run beside its computing.

A copy is started only once the device is ready for it, so that it holds up no other. Waiting for that also keeps
Python a few batches ahead of the device, and no further.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch

from ..models.tensor_bytes import shaped_like
from ..models.tree import map_leaves
from .link import Copy, Link, Mark
from .spare_room import SpareRoom

_ALIGNMENT = 512
MOST_LEAVING = 3  # the results that may be on the device at once, on their way to the host


@dataclass(eq=False)
class Waiting:
    """A tensor of the device, on the host. Only `WaitingRoom.fetch` may read it, as it may still be being written."""

    on_host: torch.Tensor
    is_reusable: bool = False
    written: Mark | None = None  # until a fetch has waited for that


class Space:
    """A pinned buffer for one group of batches. It serves the next group once nothing of theirs is left."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self.buffer = buffer
        self.places: WeakSet[Waiting] = WeakSet()
        self.used = 0

    def place_for(self, tensor: torch.Tensor) -> Waiting:
        """A place in the buffer, or in ordinary memory if that is full."""
        start, end = self.used, self.used + tensor.nbytes
        if end > len(self.buffer):
            return Waiting(torch.empty(tensor.shape, dtype=tensor.dtype), is_reusable=True)
        self.used = math.ceil(end / _ALIGNMENT) * _ALIGNMENT
        place = Waiting(shaped_like(tensor, self.buffer[start:end]), is_reusable=True)
        self.places.add(place)
        return place


@dataclass(eq=False)
class _Job:
    """Some copies that go the same way."""

    is_fetch: bool
    copies: list[Copy] = field(default_factory=list)
    places: list[Waiting] = field(default_factory=list)
    ready: Mark = field(default_factory=Mark)
    done: Mark | None = None  # once it has been started


class WaitingRoom:
    """Makes all copies of activations, in the order in which they are asked for."""

    def __init__(self, link: Link, spare_room: SpareRoom) -> None:
        self._link, self.spare_room = link, spare_room
        self._spaces: dict[Hashable, list[Space]] = defaultdict(list)
        self._queued: deque[_Job] = deque()
        self._arriving: set[_Job] = set()  # started, and not yet taken
        self._leaving = _Job(is_fetch=False, done=Mark())  # the last that was started for the host

    def space(self, purpose: Hashable, n_bytes: int) -> Space:
        """An empty space of at least this size. One that had the same purpose is used again if it can be."""
        self.finish_copies()
        spaces = self._spaces[purpose]
        free = max((space for space in spaces if not space.places), key=lambda space: len(space.buffer), default=None)
        if free is None:
            free = Space(torch.empty(0))
            spaces.append(free)
        if n_bytes > len(free.buffer):
            self.spare_room.take_back(free.buffer, len(free.buffer))
            free.buffer = torch.empty(0)  # first, to make room
            free.buffer = self._link.host_bytes(n_bytes)
        free.used = 0
        return free

    def finish_copies(self) -> None:
        """Make all copies that were asked for, and wait for them."""
        while self._queued:
            self._start_next()
        for job in (*self._arriving, self._leaving):
            assert job.done is not None
            job.done.wait()
        self._link.mark().wait()  # which is behind the fetches that have been taken
        self._arriving, self._leaving = set(), _Job(is_fetch=False, done=Mark())

    def close(self) -> None:
        """Free the buffers."""
        self.finish_copies()
        self.spare_room.take_back()
        self._spaces.clear()

    def put(self, value: Any, space: Space, reusing: Waiting | None = None) -> Any:
        """Return nested tuples, lists and dicts with each of the device's tensors on its way to the host.

        The first goes in the place of `reusing`, if it has that shape and dtype.
        """
        job, used_before = _Job(is_fetch=False), space.used
        places: dict[torch.Tensor, Waiting] = {}

        def put_once(tensor: torch.Tensor) -> Waiting | torch.Tensor:
            if tensor.device != self._link.device:
                return tensor
            if tensor not in places:
                is_reused = reusing is not None and not places and _has_room_for(reusing, tensor)
                places[tensor] = reusing if reusing and is_reused else space.place_for(tensor)
                job.copies.append((places[tensor].on_host, tensor.detach().contiguous()))
            return places[tensor]

        on_host = map_leaves(put_once, value, torch.Tensor)
        if space.used > used_before:
            self.spare_room.take_back(space.buffer, space.used)
        job.places, job.ready = list(places.values()), self._link.mark()
        self._queued.append(job)
        while sum(not queued.is_fetch for queued in self._queued) >= MOST_LEAVING:
            self._start_next()
        return on_host

    def fetch(self, value: Any) -> Callable[[], Any]:
        """Ask for nested tuples, lists and dicts with a new tensor on the device for each that waits.

        Returns a function that gives them. The later it is called, the less the device waits.
        """
        job = _Job(is_fetch=True)

        def allocate(place: Waiting) -> torch.Tensor:
            target = torch.empty_like(place.on_host, device=self._link.device)
            job.copies.append((target, place.on_host))
            job.places.append(place)
            return target

        fetched = map_leaves(allocate, value, Waiting)
        job.ready = self._link.mark()  # kernels in the queue may still use the memory that was just allocated
        self._queued.append(job)

        def take() -> Any:
            with self._link.waits.waiting():
                while job.done is None:
                    self._start_next()
                job.done.hold_device()
            self._arriving.discard(job)
            return fetched

        return take

    def _start_next(self) -> None:
        job = self._queued.popleft()
        job.ready.wait()
        if job.is_fetch:
            job.done = self._link.copy(job.copies, after=[place.written for place in job.places if place.written])
            self._arriving.add(job)
        else:
            job.done = self._link.copy(job.copies)
            assert self._leaving.done is not None
            self._leaving.done.hold_device()  # before its tensors are freed, and their memory is used again
            self._leaving = job
        for place in job.places:
            place.written = None if job.is_fetch else job.done


def _has_room_for(place: Waiting, tensor: torch.Tensor) -> bool:
    return place.is_reusable and place.on_host.shape == tensor.shape and place.on_host.dtype == tensor.dtype
