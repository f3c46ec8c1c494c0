"""Pieces of layers that backward has read from the disk, kept for the next forward pass.

Forward has a third of the computing to hide the same reads behind, so it is the pass that waits for the disk. The
pieces lie in the memory of the activations that backward has done with. Forward fills that again from the bottom,
and by then it has used the pieces that it drives out.
"""

from concurrent.futures import Future, wait
from dataclasses import dataclass

import torch

from .weight_sources import WeightSource

Key = tuple[WeightSource, int]  # the source of a run's last tensor, and the piece's start in the run


@dataclass
class Piece:
    data: torch.Tensor
    offset: int  # in the buffer
    jobs: "list[Future[float]]"  # the first fills it, and the others send it again

    @property
    def is_filled(self) -> bool:
        filling = self.jobs[0]
        return filling.done() and not filling.cancelled() and filling.exception() is None


class SpareRoom:
    """The pieces in one buffer of activations."""

    def __init__(self) -> None:
        self._pieces: dict[Key, Piece] = {}  # from the top of the buffer down
        self._buffer: torch.Tensor | None = None
        self._free = range(0)

    def offer(self, buffer: torch.Tensor, start: int, end: int) -> None:
        """Let the copies that begin from now on use this stretch of the buffer, once the device is ready for them."""
        if buffer is not self._buffer:
            self.take_back()
            self._buffer = buffer
        self._free = range(start, min([end, len(buffer), *(piece.offset for piece in self._pieces.values())]))

    def take_back(self, buffer: torch.Tensor | None = None, end: int = 0) -> None:
        """End the offer, and drive out the pieces that begin before `end` in this buffer. With no buffer, all."""
        self._free = range(0)
        while self._pieces and (buffer is None or buffer is self._buffer):
            key, lowest = next(reversed(self._pieces.items()))
            if buffer is not None and lowest.offset >= end:
                return
            wait([job for job in self._pieces.pop(key).jobs if not job.cancelled()])
        if not self._pieces:
            self._buffer = None

    def piece_for(self, key: Key, n_bytes: int) -> Piece | None:
        """The piece with these bytes; or a new one, with no jobs, if there is room. The caller adds its job."""
        if piece := self._pieces.get(key):
            return piece if piece.is_filled and len(piece.data) == n_bytes else None
        if self._buffer is None or len(self._free) < n_bytes:
            return None
        offset = self._free.stop - n_bytes
        self._free = range(self._free.start, offset)
        self._pieces[key] = Piece(self._buffer[offset : offset + n_bytes], offset, jobs=[])
        return self._pieces[key]
