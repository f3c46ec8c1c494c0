"""The batches that are about to be trained on or evaluated: the real ones of this step, and a prediction of more.

Trainer's loader is never read early or wrapped. A prediction is made from the same data on the side, and stays on the
host. What is computed from it is kept under a key of its tokens, so a wrong prediction wastes work and changes nothing.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..data.collating import Collate, Tokens, are_same_tokens, collate_like, tokens_of
from ..data.side_loader import SideLoader, why_not_read_twice
from ..text import cause
from .calls import DecoderCall

if TYPE_CHECKING:
    from .sweep import SweptBatch

_MOST_PREDICTED = 2**12
_EXAMPLES = 4  # the real batches from which the collator's way is worked out
_NOT_LIKE_THE_ROWS = "the collator is random, or is your own and does more than pad the samples' input_ids"


@dataclass(eq=False)
class QueuedBatch:
    """A batch that is yet to be computed, or is being computed."""

    batch: Any  # the real one once Trainer has it, and until then its predicted tokens
    results: dict[Hashable, "SweptBatch"] = field(default_factory=dict)  # of sweeps, by the key of a call
    position: int = 0  # in its optimizer step, once it is real
    decoder_calls: int = 0  # so far
    unused: set[Hashable] = field(default_factory=set)  # the keys of what was computed for its prediction

    def result(self, key: Hashable) -> "SweptBatch | None":
        self.unused.discard(key)
        return self.results.get(key)


class BatchQueue:
    """One pass over a loader. Make it just before the pass begins."""

    def __init__(self, loader: Any, is_for_evaluation: bool = False) -> None:
        self.is_for_evaluation = is_for_evaluation
        self.current: QueuedBatch | None = None
        self.batches_after_this_step: float = math.inf  # in the whole run
        self.why_not_predicted: str | None = None
        self._waiting: deque[QueuedBatch] = deque()  # real, of this optimizer step, and not yet begun
        self._predicted: deque[QueuedBatch] = deque()
        self._examples: deque[tuple[list[int], Tokens]] = deque(maxlen=_EXAMPLES)  # real batches that were not foreseen
        self._collate: Collate | None = None
        self._hits = 0  # predictions that came true since the last that did not
        self._allowance = _MOST_PREDICTED  # how far to predict, before adding the hits
        self._side: SideLoader | None = None
        try:
            self.why_not_predicted = why_not_read_twice(loader)
            if self.why_not_predicted is None:
                self._side, self._collator = SideLoader(loader), loader.collate_fn
        except Exception as error:
            self._stop_predicting(error)

    @property
    def waiting(self) -> list[QueuedBatch]:
        """The batches of this optimizer step that are yet to begin."""
        return list(self._waiting)

    def begin_step(self, batches: Sequence[Any]) -> None:
        """Queue an optimizer step's real batches, each with any results that were computed for its prediction."""
        self._waiting.clear()
        for position, batch in enumerate(batches):
            results = self._predicted[0].results if self._predicted else {}
            self._waiting.append(QueuedBatch(batch, results, position, unused=set(results)))
            try:
                self._compare_with_prediction(batch)
            except Exception as error:
                self._stop_predicting(error)

    def begin_batch(self) -> None:
        """Make the step's next real batch the current one."""
        self.current = self._waiting.popleft() if self._waiting else None

    def end_batch(self) -> None:
        """Let go of the current batch. If a result of its was in vain, so are those of the predicted batches."""
        ended, self.current = self.current, None
        if ended:
            ended.results.clear()
            if ended.unused:
                self._discard_predictions()

    def calls_after(self, call: DecoderCall, only_real: bool = False) -> Iterator[tuple[QueuedBatch, DecoderCall]]:
        """Yield the batches after the current one, each with the call that it will lead to if it is like this one."""
        if self.current is None or not call.is_made_from(self.current.batch):
            return
        for queued in self.waiting if only_real else self._following():
            later = call.with_tokens_of(queued.batch)
            if later is None:
                return
            yield queued, later

    def _following(self) -> Iterator[QueuedBatch]:
        """The batches after the current one. Each is predicted only when it is asked for."""
        yield from [*self._waiting, *self._predicted]
        most = min(self._allowance + self._hits, _MOST_PREDICTED, self.batches_after_this_step)
        while len(self._predicted) < most:
            try:
                tokens = self._predict_next()
            except Exception as error:
                self._stop_predicting(error)
                return
            if tokens is None:
                return
            self._predicted.append(QueuedBatch(tokens))
            yield self._predicted[-1]

    def _discard_predictions(self) -> None:
        """Drop what was computed ahead. From now on predict only about as far as predictions have held."""
        if any(queued.results for queued in self._predicted):
            self._allowance, self._hits = self._hits + 1, 0
        self._predicted.clear()

    def _compare_with_prediction(self, batch: Any) -> None:
        """Tick off the prediction that a real batch confirms. If it was not foreseen, learn from it."""
        indices = self._side.advance() if self._side else None
        if indices is None:
            return
        tokens = tokens_of(batch)
        if self._predicted and are_same_tokens(self._predicted[0].batch, tokens):
            self._predicted.popleft()
            self._hits += 1
            return
        self._discard_predictions()
        self._examples.append((indices, tokens))
        self._collate = None

    def _predict_next(self) -> Tokens | None:
        """The tokens of the first batch that is not yet predicted, or None if they cannot be told."""
        side = self._side
        indices = side.indices_after(len(self._predicted)) if side else None
        if side is None or indices is None or not self._examples:
            return None
        if self._collate is None:
            examples = [(side.rows(of_example), tokens) for of_example, tokens in self._examples]
            self._collate = collate_like(self._collator, examples)
            self.why_not_predicted = None if self._collate else _NOT_LIKE_THE_ROWS
        return self._collate(side.rows(indices)) if self._collate else None

    def _stop_predicting(self, error: Exception) -> None:
        self.why_not_predicted = f"reading them on the side failed ({cause(error)})"
        self._side = None
        self._predicted.clear()
