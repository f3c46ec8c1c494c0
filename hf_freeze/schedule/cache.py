"""The prefix's output for samples seen before. A thread of its own does the reading, the writing and the digests."""

from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from ..findings import Finding, tell
from ..storage.link import Link, Mark
from ..text import cause
from .cache_keys import Piece
from .cache_store import CacheStore
from .closeness import is_close

# The first few batches that hit are computed again and compared, and then one in so many.
CHECK_FIRST, CHECK_EVERY = 3, 64
READ_AHEAD = 2  # batches
_MOST_WAITING_READS = READ_AHEAD + 2
_MOST_WAITING_WRITES = 2
_NO_EFFECT = "The result is not affected."


@dataclass
class Lookup:
    """What the cache has of one batch."""

    pieces: list[Piece]
    entries: list[torch.Tensor | None]  # for each piece
    batch: torch.Tensor | None = None  # the entries put together, if every piece has one


class PrefixCache:
    """The cache for one run."""

    def __init__(self, store: CacheStore, link: Link) -> None:
        self.store, self.link = store, link
        self.is_on = True
        self.skipped = self.computed = 0  # batches
        self._hits = 0
        self._thread = ThreadPoolExecutor(1, "hf_freeze-cache")  # one, so that a read comes after earlier writes
        self._reads: dict[Hashable, Future[Lookup]] = {}  # oldest first
        self._writes: deque[Future[None]] = deque()
        self._suspect_keys: list[str] = []  # of entries that this run wrote, or found to differ
        self._told: set[str] = set()

    def has(self, pieces: list[Piece]) -> bool:
        return all(self.store.has(piece.key) for piece in pieces)

    def start_reading(self, pieces: list[Piece], shape: torch.Size) -> Hashable:
        """Have the thread read a batch, unless it is doing so already. Returns the name of that read."""
        name = (shape, *((piece.key, piece.row, piece.span.start) for piece in pieces))
        if name not in self._reads:
            self._reads[name] = self._thread.submit(self._read, pieces, shape)
        for old in list(self._reads)[:-_MOST_WAITING_READS]:
            del self._reads[old]
        return name

    def look_up(self, pieces: list[Piece], shape: torch.Size) -> Lookup:
        """Read a batch's entries, or take them from a read that was started earlier."""
        lookup = self._reads.pop(self.start_reading(pieces, shape)).result()
        if lookup.batch is not None:
            return lookup
        # What an early read lacked may have been written since.
        return self._thread.submit(self._read, pieces, shape).result()

    def _read(self, pieces: list[Piece], shape: torch.Size) -> Lookup:
        """Read each piece's entry from disk and, if none is missing, put them together as a batch of this shape."""
        entries = [self.store.get(piece.key) for piece in pieces]
        found = [entry for entry in entries if entry is not None]
        if len(found) < len(entries):
            return Lookup(pieces, entries)
        batch = torch.zeros(*shape, found[0].shape[-1], dtype=found[0].dtype)
        for piece, entry in zip(pieces, found, strict=True):
            batch[piece.row, piece.span] = entry
        # Views of the batch, so that each entry is in memory once.
        views: list[torch.Tensor | None] = [batch[piece.row, piece.span] for piece in pieces]
        return Lookup(pieces, views, self.link.ready_to_send(batch))

    def count_hit(self) -> bool:
        """Count a batch that hit, and say whether it is its turn to be computed again and compared."""
        self._hits += 1
        return self._hits <= CHECK_FIRST or self._hits % CHECK_EVERY == 1

    def keep(self, lookup: Lookup, hidden: torch.Tensor) -> bool:
        """Store a computed batch's new pieces, and compare the others with their entries. False if any differs."""
        new, differing = [], []
        for piece, entry in zip(lookup.pieces, lookup.entries, strict=True):
            if entry is None:
                new.append(piece)
            elif not is_close(entry, hidden[piece.row, piece.span]):
                differing.append(piece)
        self._suspect_keys += [piece.key for piece in differing]
        if new and not differing and not self.store.full_because:
            self._suspect_keys += [piece.key for piece in new]
            on_host = hidden.to("cpu", non_blocking=True)  # it may be read only once the mark is reached
            self._writes.append(self._thread.submit(self._write, new, on_host, self.link.mark()))
        self._wait_for_writes(_MOST_WAITING_WRITES)
        return not differing

    def _write(self, pieces: list[Piece], hidden: torch.Tensor, copied: Mark) -> None:
        copied.wait()
        for piece in pieces:
            self.store.put(piece.key, hidden[piece.row, piece.span])

    def _wait_for_writes(self, most_waiting: int) -> None:
        """Wait until no more than so many writes are pending, and warn if the store takes no more."""
        while len(self._writes) > most_waiting:
            if error := self._writes.popleft().exception():
                self.store.full_because = f"our own code failed ({cause(error)})"
        if self.store.full_because:
            self.warn_once(f"The prefix cache takes no new samples: {self.store.full_because}")

    def warn_once(self, message: str, effect: str = _NO_EFFECT) -> None:
        if message not in self._told:
            self._told.add(message)
            tell(Finding("cache", "warning", f"{message}. {effect}"))

    def switch_off(self, reason: str, effect: str = _NO_EFFECT) -> None:
        """Stop using the cache for the rest of the run, and say why."""
        if self.is_on:
            self.is_on = False
            self.warn_once(f"The prefix cache is off: {reason}", effect)

    def distrust(self, reason: str) -> None:
        """Switch the cache off, and delete the entries that this run wrote or found to differ: any may be stale."""
        self._thread.submit(self._drop_suspect_entries)
        stale = f"Up to {self.skipped} batches may have had stale values. If that matters, run again without cache_dir."
        self.switch_off(reason, stale if self.skipped else _NO_EFFECT)

    def _drop_suspect_entries(self) -> None:
        for key in self._suspect_keys:
            self.store.drop(key)

    def close(self) -> None:
        """Finish the writes, and say how much the cache was used."""
        self._thread.shutdown()
        self._wait_for_writes(0)
        message = f"the prefix was skipped in {self.skipped} batches, and run in {self.computed}"
        tell(Finding("cache", "note", f"{message} (to fill the cache, or to check it)"))
