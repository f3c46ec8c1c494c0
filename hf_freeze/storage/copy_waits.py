"""How long the device stands idle for a copy."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_MOST_UNREAD = 4096


class CopyWaits:
    """Adds up the waits while `is_timing`. A GPU's are timed on the GPU, since the host runs ahead of it."""

    def __init__(self, device: torch.device) -> None:
        self.is_timing = False
        self._device = device
        self._seconds = 0.0
        self._unread: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A context in which the device is given no work but to wait."""
        if not self.is_timing:
            yield
        elif self._device.type == "cuda":
            start = self._timed_event()
            yield
            self._unread.append((start, self._timed_event()))
            if len(self._unread) > _MOST_UNREAD:
                self._read_finished()
        else:
            started = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - started

    def _timed_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _read_finished(self) -> None:
        while self._unread and self._unread[0][1].query():
            start, end = self._unread.popleft()
            self._seconds += start.elapsed_time(end) / 1000

    def take_seconds(self) -> float:
        """Return the waits that have ended since the last call. It never waits itself."""
        self._read_finished()
        seconds, self._seconds = self._seconds, 0.0
        return seconds
