"""Copying a layer to the device on threads: in one piece if it is pinned, and else through a few staging buffers."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import torch

from .host_layer import HostLayer
from .link import Link

STAGING_BUFFERS, STAGING_BYTES = 8, 2**24
Wait = Callable[[], None]  # returns once the device's buffer may be written to


class Staging:
    """A few small pinned buffers, through which weights that are not pinned pass on their way to the device."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._free: SimpleQueue[torch.Tensor | None] = SimpleQueue()
        for _ in range(STAGING_BUFFERS):
            self._free.put(None)  # each is made when it is first needed

    def send(self, layer: HostLayer, start: int, target: torch.Tensor, wait: Wait) -> float:
        """Copy the stretch of a layer that begins at `start` into `target`. Returns the seconds that this worked."""
        buffer = self._free.get()
        try:
            if buffer is None:
                buffer = self._new_buffer()
            staged = buffer[: len(target)]
            started = time.perf_counter()
            layer.read(start, staged)
            reading_seconds = time.perf_counter() - started
            return reading_seconds + _timed_copy(self.link, target, staged, wait)
        finally:
            self._free.put(buffer)

    def _new_buffer(self) -> torch.Tensor:
        try:
            return torch.from_numpy(self.link.host_buffer(STAGING_BYTES))
        except RuntimeError:  # nothing more can be pinned, which is only slower
            return torch.empty(STAGING_BYTES, dtype=torch.uint8)


class Transfer:
    """One layer's copy to the device. It starts at once, on background threads that end with it."""

    def __init__(self, layer: HostLayer, staging: Staging) -> None:
        """Allocate `self.buffer` on the device, and start copying the layer into it."""
        link = staging.link
        self._layer, self._stamp = layer, layer.stamp()
        self.buffer = link.allocate(layer.n_bytes)
        # Each copy calls `wait` first, since kernels in the queue may still use the memory that was just allocated.
        wait = link.mark()

        self._threads = ThreadPoolExecutor(STAGING_BUFFERS, "hf_freeze-stream")
        self._jobs: list[Future[float]] = []
        pinned = layer.pinned
        if pinned is not None:
            self._jobs.append(self._threads.submit(_timed_copy, link, self.buffer, pinned, wait))
        else:
            for start in range(0, len(self.buffer), STAGING_BYTES):
                target = self.buffer[start : start + STAGING_BYTES]
                self._jobs.append(self._threads.submit(staging.send, layer, start, target, wait))
        self._threads.shutdown(wait=False)  # the jobs go on, and the threads end after the last

    def is_current_copy_of(self, layer: HostLayer) -> bool:
        """Whether it copies this layer, and no weight has been changed since it began."""
        return layer is self._layer and layer.stamp() == self._stamp

    def finish(self) -> float:
        """Wait for the copy. Returns the seconds that it took, without those spent waiting for the device."""
        try:
            worked = sum(job.result() for job in self._jobs)
        finally:
            self.cancel()
        threads = min(len(self._jobs), STAGING_BUFFERS)
        return worked / threads

    def cancel(self) -> None:
        """Drop the parts that have not begun, and wait for the threads to end."""
        self._threads.shutdown(cancel_futures=True)


def _timed_copy(link: Link, target: torch.Tensor, source: torch.Tensor, wait: Wait) -> float:
    """Copy once the target is free. Returns the seconds of the copy alone."""
    wait()
    started = time.perf_counter()
    link.copy(target, source)
    return time.perf_counter() - started
