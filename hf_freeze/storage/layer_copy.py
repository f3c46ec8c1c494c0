"""Copying a layer to the device: straight if its bytes are pinned, and else by threads, through a few buffers."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from queue import SimpleQueue
from typing import cast

import torch
from torch import nn

from ..models.weight_stamps import stamp_of
from .host_layer import HostLayer
from .link import Copy, Link, Mark
from .pinning import Pinning
from .spare_room import SpareRoom
from .stored_forms import Delivery
from .weight_sources import Run, Sources

STAGING_BUFFERS, STAGING_BYTES = 8, 2**24
Read = Callable[[torch.Tensor], None]  # fills a tensor of bytes


class Staging:
    """The threads and the small pinned buffers through which bytes that are not pinned pass to the device."""

    def __init__(self, link: Link, sources: Sources, spare_room: SpareRoom) -> None:
        self.link, self.sources, self.spare_room = link, sources, spare_room
        self.seconds_per_pinned_byte = 0.0  # until the first such copy has been timed
        self._threads: ThreadPoolExecutor | None = None
        self._free: SimpleQueue[torch.Tensor | None] = SimpleQueue()
        for _ in range(STAGING_BUFFERS):
            self._free.put(None)  # each is made when it is first needed

    def start(self, run: Run, target: torch.Tensor, skipped: int, ready: Mark) -> "list[Future[float]]":
        """Queue the copy of a run's bytes after the first so many. Each job gives the seconds that it worked."""
        source, jobs = self.sources.of(run.tensors[-1]), []
        is_as_in_file = source is not None and skipped < len(target) and source.is_unedited()
        for start in range(skipped, len(target), STAGING_BYTES):
            part = target[start : start + STAGING_BYTES]
            piece = self.spare_room.piece_for((source, start), len(part)) if source and is_as_in_file else None
            self._threads = self._threads or ThreadPoolExecutor(STAGING_BUFFERS, "hf_freeze-stream")
            read = None if piece and piece.jobs else partial(self.sources.read_run, run, start)
            jobs.append(self._threads.submit(self._send, read, piece.data if piece else None, [part], ready))
            if piece:
                piece.jobs.append(jobs[-1])
        return jobs

    def end_threads(self) -> None:
        threads, self._threads = self._threads, None
        if threads:
            threads.shutdown()

    def _send(self, read: Read | None, spare: torch.Tensor | None, targets: list[torch.Tensor], ready: Mark) -> float:
        """Copy one piece: through its place in the spare room if it has one, and else through a staging buffer."""
        target = targets.pop()  # or the thread would keep the layer's memory for a moment after its result
        buffer = self._free.get()
        try:
            if spare is not None:
                ready.wait()
            elif buffer is None:
                buffer = self.link.host_bytes(STAGING_BYTES, is_small=True)
            staged = cast(torch.Tensor, buffer)[: len(target)] if spare is None else spare
            started = time.perf_counter()
            if read:
                read(staged)
            seconds = time.perf_counter() - started
            ready.wait()
            started = time.perf_counter()
            self.link.copy([(target, staged)]).wait()
            return seconds + time.perf_counter() - started
        finally:
            self._free.put(buffer)


class LayerCopy:
    """One layer's weights on the device, or on their way there."""

    @torch.inference_mode(False)  # the threads, which are not in that mode, could not write to what it makes
    def __init__(self, layer: HostLayer, staging: Staging, pinning: Pinning, kept: dict[int, nn.Parameter]) -> None:
        """Allocate the layer's memory, and start on what is not pinned. `kept` is there already, by its index."""
        self.layer, self.stamps = layer, list(map(stamp_of, layer.weights))
        self.is_doubtful = False  # code has run since that may have edited a weight without a trace
        self._staging, self._stand_ins = staging, dict(kept)
        self._missing = [index for index in range(len(layer.weights)) if index not in kept]
        delivery = self._delivery = Delivery([layer.weights[index] for index in self._missing], staging.link.allocate)
        self.n_bytes = sum(len(target) for target, _ in delivery.copies)
        self._ready = staging.link.mark()  # kernels in the queue may still use the memory that was just allocated
        self._sent = Mark()

        self._from_pinned: list[Copy] = []
        self._jobs: list[Future[float]] = []
        for target, run in delivery.copies:
            pinned = pinning.pinned_start_of(run)
            if len(pinned):
                self._from_pinned.append((target[: len(pinned)], pinned))
            self._jobs += staging.start(run, target, len(pinned), self._ready)
        self._pinned_bytes = self._unsent_bytes

    @property
    def _unsent_bytes(self) -> int:
        return sum(len(source) for _, source in self._from_pinned)

    def send_pinned(self, parts: int = 1) -> bool:
        """Send the first of so many parts of the pinned bytes that are left. Returns whether any were left.

        A sweep sends a part after each batch, so that no activation has to wait for a whole layer's copy.
        """
        if not self._from_pinned:
            return False
        if parts > 1 and not self._ready.is_reached():
            return True
        due, copies = math.ceil(self._unsent_bytes / parts), []
        while due:
            target, source = self._from_pinned.pop()
            if len(source) > due:
                self._from_pinned.append((target[due:], source[due:]))
            copies.append((target[:due], source[:due]))
            due -= len(copies[-1][1])
        self._send(copies)
        return True

    def _send(self, copies: list[Copy]) -> None:
        """Start these copies. The very first are waited for, to learn the link's speed."""
        staging = self._staging
        if staging.seconds_per_pinned_byte:
            self._sent = staging.link.copy(copies, after=[self._ready])
            return
        self._ready.wait()
        started = time.perf_counter()
        staging.link.copy(copies).wait()
        staging.seconds_per_pinned_byte = (time.perf_counter() - started) / sum(len(source) for _, source in copies)

    def finish(self) -> float | None:
        """Make the weights ready for the device's next kernel. Returns the copy's seconds, if it was not finished."""
        if not self._missing:
            return None
        self.send_pinned()
        try:
            staged_seconds = sum(job.result() for job in self._jobs)
        finally:
            self.cancel()
        with torch.inference_mode(False):
            self._stand_ins.update(zip(self._missing, self._delivery.finish(), strict=True))
        self._missing = []
        busy_threads = max(1, min(len(self._jobs), STAGING_BUFFERS))
        return max(self._pinned_bytes * self._staging.seconds_per_pinned_byte, staged_seconds / busy_threads)

    @property
    def stand_ins(self) -> list[nn.Parameter]:
        """The layer's weights on the device, after `finish`."""
        return [self._stand_ins[index] for index in range(len(self.layer.weights))]

    def cancel(self) -> None:
        """Drop the parts that have not begun, and see that the others end before their memory is used again."""
        wait([job for job in self._jobs if not job.cancel()])
        self._from_pinned = []
        self._sent.hold_device()
