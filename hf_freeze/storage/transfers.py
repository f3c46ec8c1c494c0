"""Copying a layer to the device on threads: straight if a weight is pinned, and else through a few staging buffers."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch
from torch import nn

from ..models.tensor_bytes import as_bytes
from .host_layer import HostLayer
from .link import Link
from .pinning import is_pinned
from .sources import read_bytes
from .stored_forms import Delivery

STAGING_BUFFERS, STAGING_BYTES = 8, 2**24
Wait = Callable[[], None]  # returns once the device's buffer may be written to


class Staging:
    """A few small pinned buffers, through which weights that are not pinned pass on their way to the device."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._free: SimpleQueue[torch.Tensor | None] = SimpleQueue()
        for _ in range(STAGING_BUFFERS):
            self._free.put(None)  # each is made when it is first needed

    def send(self, weight: torch.Tensor, start: int, target: torch.Tensor, wait: Wait) -> float:
        """Copy the stretch of a weight that begins at `start` into `target`. Returns the seconds that this worked."""
        buffer = self._free.get()
        try:
            if buffer is None:
                buffer = self.link.host_tensor(STAGING_BYTES)
            staged = buffer[: len(target)]
            started = time.perf_counter()
            read_bytes(weight, start, staged)
            reading_seconds = time.perf_counter() - started
            return reading_seconds + _timed_copies(self.link, [(target, staged)], wait)
        finally:
            self._free.put(buffer)


class Transfer:
    """One layer's copy to the device. It starts at once, on background threads that end with it."""

    @torch.inference_mode(False)  # the threads, which are not in that mode, could not write to what it makes
    def __init__(self, layer: HostLayer, staging: Staging) -> None:
        """Allocate the layer's memory on the device, and start copying into it."""
        link = staging.link
        self._layer, self._stamp = layer, layer.stamp()
        self._delivery = Delivery(layer.weights, link.allocate)
        # Each copy calls `wait` first, since kernels in the queue may still use the memory that was just allocated.
        wait = link.mark()

        # Pinned weights go in pieces too, or an activation would have to wait for a whole layer's copy.
        from_pinned, to_stage = [], []
        for target, stored in self._delivery.copies:
            for start in range(0, len(target), STAGING_BYTES):
                piece = slice(start, start + STAGING_BYTES)
                if is_pinned(stored):
                    from_pinned.append((target[piece], as_bytes(stored)[piece]))
                else:
                    to_stage.append((stored, start, target[piece]))
        self._threads = ThreadPoolExecutor(STAGING_BUFFERS, "hf_freeze-stream")
        self._pinned_job = self._threads.submit(_timed_copies, link, from_pinned, wait)
        self._staged_jobs = [self._threads.submit(staging.send, *piece, wait) for piece in to_stage]
        self._staged_bytes = sum(len(target) for _, _, target in to_stage)
        self._threads.shutdown(wait=False)  # the jobs go on, and the threads end after the last

    def is_current_copy_of(self, layer: HostLayer) -> bool:
        """Whether it copies this layer, and no weight has been changed since it began."""
        return layer is self._layer and layer.stamp() == self._stamp

    def finish(self) -> float:
        """Wait for the copy. Returns the seconds that it took, without those spent waiting for the device."""
        try:
            staged_seconds = sum(job.result() for job in self._staged_jobs)
            pinned_seconds = self._pinned_job.result()
        finally:
            self.cancel()
        busy_threads = min(math.ceil(self._staged_bytes / STAGING_BYTES), STAGING_BUFFERS)
        return max(pinned_seconds, staged_seconds / max(1, busy_threads))

    def stand_ins(self) -> list[nn.Parameter]:
        """The layer's weights on the device, in their final form. Call it once, after `finish`."""
        with torch.inference_mode(False):
            return self._delivery.finish()

    def cancel(self) -> None:
        """Drop the parts that have not begun, and wait for the threads to end."""
        self._threads.shutdown(cancel_futures=True)


def _timed_copies(link: Link, copies: list[tuple[torch.Tensor, torch.Tensor]], wait: Wait) -> float:
    """Copy into each target from its source, once the targets are free. Returns the seconds of the copies alone."""
    wait()
    started = time.perf_counter()
    for target, source in copies:
        link.copy(target, source)
    return time.perf_counter() - started
