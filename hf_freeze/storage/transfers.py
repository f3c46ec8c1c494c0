"""Copying a layer to the device on threads: in one piece if it is pinned, and else through a few staging buffers."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch

from .host_layer import HostLayer
from .link import Link

STAGING_BUFFERS, STAGING_BYTES = 8, 2**24


class Staging:
    def __init__(self, link: Link) -> None:
        self.link, self.free = link, SimpleQueue[torch.Tensor | None]()
        for _ in range(STAGING_BUFFERS):
            self.free.put(None)  # made when first needed

    def _new_buffer(self) -> torch.Tensor:
        try:
            return torch.from_numpy(self.link.host_buffer(STAGING_BYTES))
        except RuntimeError:  # nothing more can be pinned, which is only slower
            return torch.empty(STAGING_BYTES, dtype=torch.uint8)

    def send(self, layer: HostLayer, start: int, target: torch.Tensor, wait: Callable[[], None]) -> float:
        """Gives the seconds that it worked."""
        buffer = self.free.get()
        try:
            buffer = self._new_buffer() if buffer is None else buffer
            started = time.perf_counter()
            layer.read(start, buffer[: len(target)])
            return time.perf_counter() - started + _copy(self.link, target, buffer[: len(target)], wait)
        finally:
            self.free.put(buffer)


class Transfer:
    """Its threads end with it."""

    def __init__(self, layer: HostLayer, staging: Staging) -> None:
        self.layer, self.stamp, link = layer, layer.stamp, staging.link
        self.buffer = link.allocate(layer.n_bytes)
        # The allocator may have handed out memory that kernels in the queue are yet to use.
        wait = link.mark()
        self._threads = ThreadPoolExecutor(STAGING_BUFFERS, "hf_freeze-stream")
        if (pinned := layer.pinned) is not None:
            self._jobs = [self._threads.submit(_copy, link, self.buffer, pinned, wait)]
        else:
            parts = enumerate(self.buffer.split(STAGING_BYTES))
            self._jobs = [self._threads.submit(staging.send, layer, i * STAGING_BYTES, part, wait) for i, part in parts]
        self._threads.shutdown(wait=False)

    def finish(self) -> float:
        """Gives the seconds that it took, without those of waiting for the device."""
        try:
            return sum(job.result() for job in self._jobs) / min(len(self._jobs), STAGING_BUFFERS)
        finally:
            self.abandon()

    def abandon(self) -> None:
        self._threads.shutdown(cancel_futures=True)


def _copy(link: Link, target: torch.Tensor, source: torch.Tensor, wait: Callable[[], None]) -> float:
    wait()
    started = time.perf_counter()
    link.copy(target, source)
    return time.perf_counter() - started
