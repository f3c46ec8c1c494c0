"""The prefix's output for samples seen before. A thread of its own does the reading, the writing and the digests."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from ..findings import Finding, tell
from ..storage.link import Link
from ..text import cause
from .cache_keys import Piece, pieces_of
from .cache_store import CacheStore
from .calls import DecoderCall, Reads
from .prefix import is_close

# The first few batches that hit are recomputed and compared, and then one in so many.
CHECK_FIRST, CHECK_EVERY = 3, 64
READ_AHEAD, _MOST_WAITING_WRITES = 2, 2


@dataclass
class Lookup:
    pieces: list[Piece]
    entries: list[torch.Tensor | None] = field(default_factory=list)
    batch: torch.Tensor | None = None  # if every piece has an entry


class PrefixCache:
    def __init__(self, store: CacheStore, fingerprint: str, link: Link, generates: bool) -> None:
        self.store, self.fingerprint, self.link, self.generates = store, fingerprint, link, generates
        self.is_on, self.hits, self.skipped, self.computed = True, 0, 0, 0
        self.unpacks: dict[Any, bool] = {}  # whether packed samples were seen to leave each other alone
        self._thread = ThreadPoolExecutor(1, "hf_freeze-cache")  # one, so that a read comes after earlier writes
        self._reads: dict[Any, Future[Lookup]] = {}
        self._writes: deque[Future[None]] = deque()
        self._written: list[str] = []
        self._told: set[str] = set()

    def warn_once(self, message: str, effect: str = "The result is not affected.") -> None:
        if message not in self._told:
            self._told.add(message)
            tell(Finding("cache", "warning", f"{message}. {effect}"))

    def switch_off(self, reason: str, *effect: str) -> None:
        if self.is_on:
            self.is_on = False
            self.warn_once(f"The prefix cache is off: {reason}", *effect)

    def distrust(self, reason: str) -> None:
        """The prefix is not what the keys say, and we cannot tell since when."""
        self._thread.submit(lambda: list(map(self.store.drop, self._written)))
        stale = f"Up to {self.skipped} batches may have had stale values. If that matters, run again without cache_dir."
        self.switch_off(reason, *[stale] * bool(self.skipped))

    def close(self) -> None:
        self._thread.shutdown()
        self._tell_of_writes(0)
        message = f"the prefix was skipped in {self.skipped} batches, and run in {self.computed}"
        tell(Finding("cache", "note", f"{message} (to fill the cache, or to check it)"))

    def forget(self, context: str) -> None:
        self.unpacks = {form: unpacks for form, unpacks in self.unpacks.items() if form[0] != context}

    def pieces(self, call: DecoderCall, labels: Any, reads: Reads) -> list[Piece]:
        has_token_labels = isinstance(labels, torch.Tensor) and labels.shape == call.ids.shape
        # A head that pools, or picks a span, may look at padding.
        by_token = not labels.is_floating_point() if has_token_labels else labels is None and self.generates
        unpack = self.unpacks.get(call.form, False)
        return pieces_of(call, self.fingerprint, labels, reads if by_token else Reads.ANYTHING, unpack)

    def has(self, pieces: list[Piece]) -> bool:
        return all(self.store.has(piece.key) for piece in pieces)

    def start_reading(self, pieces: list[Piece], shape: torch.Size) -> Any:
        name = (shape, *((piece.key, piece.row, piece.span.start) for piece in pieces))
        if name not in self._reads:
            self._reads[name] = self._thread.submit(self._read, pieces, shape)
        for old in list(self._reads)[: -READ_AHEAD - 2]:
            del self._reads[old]
        return name

    def look_up(self, pieces: list[Piece], shape: torch.Size) -> Lookup:
        found = self._reads.pop(self.start_reading(pieces, shape)).result()
        # What it lacked may have been written since.
        return found if found.batch is not None else self._thread.submit(self._read, pieces, shape).result()

    def _read(self, pieces: list[Piece], shape: torch.Size) -> Lookup:
        entries: list[Any] = [self.store.get(piece.key) for piece in pieces]
        if any(entry is None for entry in entries):
            return Lookup(pieces, entries)
        batch = torch.zeros(*shape, entries[0].shape[-1], dtype=entries[0].dtype)
        for piece, entry in zip(pieces, entries, strict=True):
            batch[piece.row, piece.span] = entry
        return Lookup(pieces, [batch[piece.row, piece.span] for piece in pieces], self.link.ready_to_send(batch))

    def is_due_for_check(self) -> bool:
        """Counts a hit."""
        self.hits += 1
        return self.hits <= CHECK_FIRST or self.hits % CHECK_EVERY == 1

    def keep(self, lookup: Lookup, hidden: torch.Tensor) -> bool:
        """Store what is new, and compare what is not. False if that differs."""
        found = list(zip(lookup.pieces, lookup.entries, strict=True))
        differing = [p.key for p, entry in found if entry is not None and not is_close(entry, hidden[p.row, p.span])]
        self._written += differing
        if (
            not differing
            and not self.store.full_because
            and (new := [piece for piece, entry in found if entry is None])
        ):
            self._written += [piece.key for piece in new]
            self._writes.append(self._thread.submit(self._write, new, self.link.to_host(hidden), self.link.mark()))
        self._tell_of_writes(_MOST_WAITING_WRITES)
        return not differing

    def _write(self, pieces: list[Piece], hidden: torch.Tensor, wait: Callable[[], None]) -> None:
        wait()
        for piece in pieces:
            self.store.put(piece.key, hidden[piece.row, piece.span])

    def _tell_of_writes(self, most_waiting: int) -> None:
        while len(self._writes) > most_waiting:
            if error := self._writes.popleft().exception():
                self.store.full_because = f"our own code failed ({cause(error)})"
        if self.store.full_because:
            self.warn_once(f"The prefix cache takes no new samples: {self.store.full_because}")
