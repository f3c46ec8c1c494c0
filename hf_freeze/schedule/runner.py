"""Where the prefix's output comes from: the cache, a visit that ran ahead, or else the layers as they are called."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import torch
from torch import nn

from ..engines import ranks
from ..findings import FreezeError, tolerating_failure
from ..models.adapters import adapter_switches
from ..models.tree import text_config
from ..text import cause
from .batch_queue import BatchQueue, QueuedBatch
from .cache import READ_AHEAD, Lookup, PrefixCache
from .calls import DecoderCall, Reads, UnsafeCall, understand
from .prefix import Observed, Prefix
from .run_ahead import RunAhead
from .weight_watch import WeightWatch

_MOST_CONTEXTS = 8  # training and evaluation, each with adapters on and off, and as many again
_ELSEWHERE = "another rank cannot use it"
_DIFFERED = "a stored result differed from a fresh one, so the prefix depends on more than the sample"


def labels_of(batch: Any) -> Any:
    return batch.get("labels") if isinstance(batch, Mapping) else None


@dataclass(frozen=True)
class Turn:
    """One computation of the loss."""

    labels: Any
    reads: Reads
    queue: BatchQueue | None


class PrefixRunner:
    def __init__(
        self, prefix: Prefix, watch: WeightWatch, cache: PrefixCache | None, ahead: RunAhead | None, lockstep: bool
    ) -> None:
        """With `lockstep`, the layers communicate, so ranks skip them only when all can."""
        self.prefix, self.watch, self.cache, self.ahead, self.lockstep = prefix, watch, cache, ahead, lockstep
        self.weights = [weight for home in prefix.homes for weight in home.parameters()]
        self.off: set[bool] = set()  # the values of `training` in which the layers just run
        self.proved: list[str] = []  # the latest contexts in which a real pass was pure
        self._reason: str | None = None  # for which this call's layers are loaded one by one

    @property
    def _cache(self) -> PrefixCache | None:
        return self.cache if self.cache and self.cache.is_on else None

    def finish(self) -> None:
        """All ranks call it, after the last step."""
        if self.cache and ranks.on_any(self.cache.is_on and self.watch.have_changed()):
            self.cache.distrust("a frozen weight has changed at some time during the run")

    @contextmanager
    def active(self, turn: Turn) -> Iterator[None]:
        """Around one computation of the loss, and so never around generation."""
        decoder, ahead = self.prefix.decoder, self.ahead
        with ExitStack() as undo, ExitStack() as serving:

            def begin(_decoder: nn.Module, args: Any, kwargs: Any) -> None:
                if understood := self._understood(
                    {**dict(zip(self.prefix.input_names, args, strict=False)), **kwargs}, turn
                ):
                    serving.enter_context(self._serving(*understood, turn))

            undo.callback(decoder.register_forward_pre_hook(begin, with_kwargs=True).remove)
            undo.callback(decoder.register_forward_hook(lambda *_: serving.close()).remove)
            yield
        if ahead and self._reason:
            ahead.streamer.explain_cost(self._reason)

    def _on_any(self, condition: bool) -> bool:
        return ranks.on_any(condition) if self.lockstep else condition

    def _stand_aside(self, scope: str, reason: str | None) -> None:
        self._reason = reason
        if self._cache:
            self._cache.warn_once(f"The prefix cache is off {scope} {reason or _ELSEWHERE}")

    def _understood(self, inputs: dict[str, Any], turn: Turn) -> tuple[DecoderCall, Lookup | None] | None:
        """None if the layers must just run."""
        if self.prefix.decoder.training in self.off or not (self._cache or self.ahead):
            return None
        reason, is_changed = None, False
        is_thawed = torch.is_grad_enabled() and any(weight.requires_grad for weight in self.weights)
        try:
            is_changed = is_thawed or self.watch.seem_changed()
            call = understand(inputs, self.prefix.decoder, self.prefix.parts(), turn.reads)
            call = replace(call, context=f"{call.context} {adapter_switches(self.prefix.layers)} {self.watch.changes}")
            lookup = self._look_up(call, turn)
        except FreezeError:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, UnsafeCall) else f"we do not understand the input ({cause(error)})"
        if not self._on_any(is_changed or reason is not None):
            return call, lookup
        if not self._on_any(is_changed):
            self._stand_aside("for batches where", reason)
            return None
        reason = f"a weight in the prefix has been {'thawed' if is_thawed else 'changed'}"
        if self.cache:
            self.cache.switch_off(reason)
        if is_thawed:
            self.off, self._reason = {True, False}, reason
        return None

    def _look_up(self, call: DecoderCall, turn: Turn) -> Lookup | None:
        if (cache := self._cache) is None:
            return None
        lookup = cache.look_up(cache.pieces(call, turn.labels, turn.reads), call.ids.shape)
        for coming, later in islice(self._predicted(call, turn), READ_AHEAD):
            cache.start_reading(cache.pieces(later, labels_of(coming.batch), turn.reads), later.ids.shape)
        return lookup

    def _predicted(self, call: DecoderCall, turn: Turn) -> Iterator[tuple[QueuedBatch, DecoderCall]]:
        """The calls of the coming batches, if this one shows how a batch becomes a call."""
        queue = turn.queue
        own = queue and queue.current and call.predicted_for(queue.current.batch)
        if queue is None or not own or own.key != call.key:
            self._reason = "the model's inputs are made on the fly, and are not the batch's own"
            return
        for coming in queue.following():
            if (later := call.predicted_for(coming.batch)) is None:
                return
            yield coming, later
        if queue.why_not_predicted:
            self._reason = f"only one optimizer step's batches are known in advance: {queue.why_not_predicted}"

    @contextmanager
    def _serving(self, call: DecoderCall, lookup: Lookup | None, turn: Turn) -> Iterator[None]:
        """One call of the decoder."""
        cache, is_proved = self._cache, call.context in self.proved
        if not is_proved and turn.queue and turn.queue.current and turn.queue.current.outputs:
            turn.queue.discard_predictions()  # they were computed by the layers as they were before
        probes = cache is not None and self._on_any(call.starts is not None and call.form not in cache.unpacks)
        if cache and lookup and not (probes or self._on_any(lookup.batch is None or not is_proved)):
            # A check would move every streamed layer, so there the first visit makes one in its place.
            is_vouched = self.ahead and call.context in self.ahead.rows_are_independent
            if is_vouched or not cache.is_due_for_check():
                with self.prefix.skipped(lookup.batch):
                    yield
                cache.skipped += 1
                return
        seen = Observed(output=self._run_ahead(call, turn) if is_proved and not probes else None)
        if seen.output is not None:
            with self.prefix.skipped(seen.output):
                yield
            seen.output = seen.output.to(call.ids.device, non_blocking=True) if cache else None
        else:
            packed = ((row, starts[1]) for row, starts in enumerate(call.starts or ()) if len(starts) > 1)
            with self.prefix.observed(call.ids, next(packed, (0, call.ids.shape[1])) if probes else None) as seen:
                yield
        self._conclude(call, lookup, turn, seen, probes)

    def _run_ahead(self, call: DecoderCall, turn: Turn) -> torch.Tensor | None:
        if self.ahead is None or turn.queue is None or (current := turn.queue.current) is None:
            self._reason = "the batches do not come from Trainer's own loop"
            return None
        if call.key not in current.outputs:
            cache, coming = self._cache, self._predicted(call, turn)
            if cache:
                coming = (c for c in coming if not cache.has(cache.pieces(c[1], labels_of(c[0].batch), turn.reads)))
            try:
                self.ahead.visit(chain([(current, call)], coming), 1 + turn.queue.waiting, cache is not None)
            except FreezeError:
                raise
            except Exception as error:
                reason = str(error) if isinstance(error, UnsafeCall) else f"running ahead failed ({cause(error)})"
                self._reason, self.ahead = reason, None
        return current.outputs.get(call.key)

    def _conclude(self, call: DecoderCall, lookup: Lookup | None, turn: Turn, seen: Observed, probed: bool) -> None:
        hidden, cache, training, differs = seen.output, self._cache, self.prefix.decoder.training, False
        is_new = call.context not in self.proved
        # A square batch cannot show which dimension is the sequence.
        if hidden is not None and not seen.impurity and not (is_new and hidden.shape[0] == hidden.shape[1] > 1):
            if is_new:
                self._add_proof(call, hidden)
            with tolerating_failure("Keeping a batch in the prefix cache"):
                if cache and probed and call.starts:
                    lookup = self._after_probe(cache, call, turn, seen.leaks)
                differs = cache is not None and lookup is not None and not cache.keep(lookup, hidden)
        if cache:
            cache.computed += 1
        if cache and self._on_any(differs):
            cache.distrust(_DIFFERED)
        elif self._on_any(seen.impurity is not None):
            self.off.add(training)
            self._stand_aside("in training:" if training else "in evaluation:", seen.impurity)

    def _add_proof(self, call: DecoderCall, output: torch.Tensor) -> None:
        """Remember that a real pass was pure in this context. A callback may make a new context at every step."""
        self.proved.append(call.context)
        if self.ahead:
            self.ahead.add_control(call, output)
        if len(self.proved) > _MOST_CONTEXTS:
            oldest = self.proved.pop(0)
            self._reason = "the frozen layers, or their settings, keep changing"
            if self.ahead:
                self.ahead.forget(oldest)
            if self.cache:
                self.cache.forget(oldest)

    def _after_probe(self, cache: PrefixCache, call: DecoderCall, turn: Turn, leaks: bool) -> Lookup:
        # Chunked attention goes by a token's place in the row.
        cache.unpacks[call.form] = not (
            leaks or getattr(text_config(self.prefix.decoder), "attention_chunk_size", None)
        )
        if not cache.unpacks[call.form]:
            cache.warn_once("Packed samples affect each other in this model, so a row hits only if it repeats whole")
        return cache.look_up(cache.pieces(call, turn.labels, turn.reads), call.ids.shape)
