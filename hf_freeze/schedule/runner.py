"""A batch's way through the prefix: parse the call, choose a route, get the output by it, and record the result.

A call's *context* is all that the prefix's output depends on besides tokens and weights: train or eval, autocast,
active adapters. The first batch in a context runs the real layers under observation. If that pass is *pure* (not
random, needing no gradient, handing on only the hidden state), the context is *proved*, and later batches may skip the
layers. They take the output from the cache, or from a *window*: several batches that were run ahead together.

Only the prefix is served here. The layers after it run as usual, or in the sweeps of `sweeper.py`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch

from ..engines import ranks
from ..findings import FreezeError, tolerating_failure
from ..models.tree import text_config
from ..text import cause
from .batch_queue import BatchQueue
from .cache import READ_AHEAD, Lookup, PrefixCache
from .calls import MADE_ON_THE_FLY, DecoderCall, Inputs, Reads, parse_call
from .layer_chain import LayerChain, UnsafeCall
from .layer_state import LayerStates
from .observing import ObservedPrefix, Probe
from .route import Route, Situation, choose_route
from .run_ahead import Candidate, Forward, RunAhead
from .weight_watch import WeightWatch

_MOST_CONTEXTS = 8  # training and evaluation, each with adapters on and off, and as many again


def labels_of(batch: object) -> Any:
    """The batch's labels, or None."""
    return batch.get("labels") if isinstance(batch, Mapping) else None


@dataclass(frozen=True)
class LossCall:
    """One computation of the loss, in which the decoder may be called several times."""

    labels: Any
    reads: Reads
    queue: BatchQueue | None  # None outside Trainer's own loops


@dataclass
class _Request:
    """One call of the decoder that has been understood."""

    call: DecoderCall
    loss_call: LossCall
    lookup: Lookup | None  # what the cache has of it, if the cache is on


class PrefixRunner:
    """Supplies the prefix's output to the decoder, from the cache or by running ahead, wherever that is safe."""

    def __init__(
        self, prefix: LayerChain, watch: WeightWatch, cache: PrefixCache | None, ahead: RunAhead | None, lockstep: bool
    ) -> None:
        """With `lockstep`, the layers communicate, so ranks skip them only when all can."""
        self.prefix, self.watch, self.lockstep = prefix, watch, lockstep
        self._cache, self._ahead = cache, ahead
        self._states = LayerStates(prefix)
        self._weights = prefix.weights()
        self._disabled_in_training = self._disabled_in_eval = False
        self._proved: list[str] = []  # the latest contexts in which a real pass was pure
        self.why_slow: str | None = None  # why each batch pays for its own copies of streamed layers
        self.has_met_obstacle = False  # some call has had to run the layers, whatever is known of later batches

    @property
    def _live_cache(self) -> PrefixCache | None:
        return self._cache if self._cache and self._cache.is_on else None

    @property
    def _is_disabled(self) -> bool:
        return self._disabled_in_training if self.prefix.decoder.training else self._disabled_in_eval

    def saves_copies(self, inputs: Inputs, reads: Reads, tokens: int) -> bool:
        """Whether calls like this one would get the prefix for less than a copy of it for every `tokens` tokens."""
        if self._is_disabled or self._ahead is None:
            return False
        try:
            call = parse_call(inputs, self.prefix.decoder, self._states.current(), reads, self.watch.changes)
        except UnsafeCall:
            return False
        return call.context in self._proved and (self._live_cache is not None or self._ahead.window_tokens() > tokens)

    def finish(self) -> None:
        """Read all weights once more, in case a change went unnoticed. All ranks call it, after the last step."""
        if self._cache and ranks.on_any(self._cache.is_on and self.watch.have_changed()):
            self._cache.distrust("a frozen weight has changed at some time during the run")

    def run_decoder(self, loss_call: LossCall, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps the decoder's forward: take the prefix's output from the cache, a window or the real layers."""
        run = partial(forward, *args, **kwargs)
        request = self._parse(self.prefix.inputs_of(args, kwargs), loss_call)
        if request is None:
            return run()

        route = choose_route(self._situation(request))
        if route is Route.CACHE:
            return self._from_cache(request, run)
        if route is Route.RUN_AHEAD:
            output = self._output_from_window(request, forward)
            if output is not None:
                return self._from_output(request, output, run)
        return self._from_layers(request, run, probes=route is Route.PROBE)

    # Parsing the call

    def _parse(self, inputs: Inputs, loss_call: LossCall) -> _Request | None:
        """Describe a call of the decoder, and look it up in the cache.

        None if the layers must run as usual: skipping is off, a weight has changed, or the inputs are not known to be
        safe. With `lockstep`, the last two count if they hold on any rank.
        """
        if self._is_disabled or not (self._live_cache or self._ahead):
            return None

        is_thawed = torch.is_grad_enabled() and any(weight.requires_grad for weight in self._weights)
        # A failure is only noted for now, since every rank has to reach the collectives below.
        is_changed, request, why_unsafe = is_thawed, None, None
        try:
            state = self._states.current()
            is_changed = is_thawed or self.watch.seem_changed(state.tensors)
            call = parse_call(inputs, self.prefix.decoder, state, loss_call.reads, self.watch.changes)
            request = _Request(call, loss_call, self._look_up(call, loss_call))
        except FreezeError:
            raise
        except UnsafeCall as error:
            why_unsafe = str(error)
        except Exception as error:
            why_unsafe = f"we do not understand the input ({cause(error)})"

        if not self._on_any(is_changed or request is None):
            return request
        if self._on_any(is_changed):
            self._after_weights_changed(is_thawed)
        else:
            self._say_why_layers_run("for batches where", why_unsafe)
        return None

    def _after_weights_changed(self, is_thawed: bool) -> None:
        """Switch the cache off, since its keys name the old weights. If they now train, stop running ahead too."""
        reason = f"a weight in the prefix has been {'thawed' if is_thawed else 'changed'}"
        if self._cache:
            self._cache.switch_off(reason)
        if is_thawed:
            self._disabled_in_training = self._disabled_in_eval = True
            self.why_slow = reason

    def _look_up(self, call: DecoderCall, loss_call: LossCall) -> Lookup | None:
        """Read the call's entries, and start reading those of the next batches."""
        cache = self._live_cache
        if cache is None:
            return None
        lookup = cache.look_up(cache.pieces(call, loss_call.labels, loss_call.reads), call.ids.shape)
        for queued, later_call in islice(self._later_calls(call, loss_call.queue), READ_AHEAD):
            pieces = cache.pieces(later_call, labels_of(queued.batch), loss_call.reads)
            cache.start_reading(pieces, later_call.ids.shape)
        return lookup

    def _later_calls(self, call: DecoderCall, queue: BatchQueue | None) -> Iterator[Candidate]:
        """Yield the decoder calls that the next batches will lead to."""
        if queue is None or queue.current is None or not call.is_made_from(queue.current.batch):
            self.why_slow = MADE_ON_THE_FLY
            return
        for queued in queue.following():
            later_call = call.with_tokens_of(queued.batch)
            if later_call is None:
                return
            yield Candidate(queued, later_call)
        if queue.why_not_predicted:
            self.why_slow = f"only one optimizer step's batches are known in advance: {queue.why_not_predicted}"

    # Choosing a route

    def _situation(self, request: _Request) -> Situation:
        """Gather what the choice rests on. If the call is a hit, that is counted."""
        call, cache = request.call, self._live_cache
        is_proved = call.context in self._proved
        is_new_packing = is_cached = is_due_for_check = False
        if cache and request.lookup:
            is_new_packing = self._on_any(call.sample_starts is not None and not cache.knows_packing(call))
            is_cached = not is_new_packing and not self._on_any(request.lookup.batch is None or not is_proved)
            # A check would copy every streamed layer, so there the first window makes one in its place.
            is_checked_by_window = self._ahead is not None and call.context in self._ahead.rows_are_independent
            is_due_for_check = is_cached and not is_checked_by_window and cache.count_hit()
        return Situation(is_proved, self._ahead is not None, is_new_packing, is_cached, is_due_for_check)

    # Getting the output

    def _from_cache(self, request: _Request, run: Forward) -> Any:
        """Run the decoder with the cached output in place of the prefix."""
        assert self._cache and request.lookup and request.lookup.batch is not None
        with self.prefix.skipped(request.lookup.batch):
            result = run()
        self._cache.skipped += 1
        return result

    def _output_from_window(self, request: _Request, forward: Forward) -> torch.Tensor | None:
        """The output that an earlier window left for this call, or else that of a new window that begins with it."""
        call, queue = request.call, request.loss_call.queue
        if self._ahead is None or queue is None or queue.current is None:
            self.why_slow = "the batches do not come from Trainer's own loop"
            return None
        if call.key not in queue.current.outputs:
            first, later = Candidate(queue.current, call), self._uncached_later_calls(request)
            at_least = 1 + len(queue.waiting)
            try:
                self._ahead.run_window(forward, first, later, at_least, checks_rows=bool(self._live_cache))
            except FreezeError:
                raise
            except UnsafeCall as error:
                self._ahead, self.why_slow = None, str(error)
            except Exception as error:
                self._ahead, self.why_slow = None, f"running ahead failed ({cause(error)})"
        return queue.current.outputs.get(call.key)

    def _uncached_later_calls(self, request: _Request) -> Iterator[Candidate]:
        cache, loss_call = self._live_cache, request.loss_call
        for candidate in self._later_calls(request.call, loss_call.queue):
            labels = labels_of(candidate.queued.batch)
            if cache is None or not cache.has(cache.pieces(candidate.call, labels, loss_call.reads)):
                yield candidate

    def _from_output(self, request: _Request, output: torch.Tensor, run: Forward) -> Any:
        """Run the decoder with a window's output in place of the prefix, and cache that output if the cache is on."""
        with self.prefix.skipped(output):
            result = run()
        if self._live_cache:
            # The window's copy to the host may not have finished. Going by the device keeps the cache's read behind it.
            self._store(request, output.to(request.call.ids.device, non_blocking=True))
        return result

    def _from_layers(self, request: _Request, run: Forward, probes: bool) -> Any:
        """Run the decoder with its real layers. A pure pass proves the context, and an impure one ends skipping."""
        call, queue = request.call, request.loss_call.queue
        is_proved = call.context in self._proved
        if not is_proved and queue and queue.current and queue.current.outputs:
            queue.discard_predictions()  # they were computed by the layers as they were before

        observed = ObservedPrefix(self.prefix, call.ids, _probe_for(call) if probes else None)
        with observed.watching():
            result = run()

        if self._ahead and not self._proved:
            self.watch.accept_moves()
        output = None if observed.impurity else observed.output
        if output is not None and not is_proved:
            if output.shape[0] == output.shape[1] > 1:
                output = None  # a square batch cannot show which dimension is the sequence
            else:
                self._add_proof(call, output)
        self._store(request, output, leaks=observed.leaks if probes else None)
        if self._on_any(observed.impurity is not None):
            self._disable(observed.impurity)
        return result

    # Recording the result

    def _add_proof(self, call: DecoderCall, output: torch.Tensor) -> None:
        """Mark the call's context as proved, and keep this pass for the first window to reproduce."""
        self._proved.append(call.context)
        if self._ahead:
            self._ahead.add_control(call, output)
        # Only the latest are kept, since a callback that changes a layer's settings makes a new context at every step.
        if len(self._proved) > _MOST_CONTEXTS:
            oldest = self._proved.pop(0)
            self.why_slow = "the frozen layers, or their settings, keep changing"
            if self._ahead:
                self._ahead.forget(oldest)
            if self._cache:
                self._cache.forget(oldest)

    def _store(self, request: _Request, output: torch.Tensor | None, leaks: bool | None = None) -> None:
        """Write a computed batch's output to the cache, and stop using the cache if a stored entry differs from it.

        `output` is None if it may not be kept, and then the batch is only counted. `leaks` says whether a probe found
        that packed samples affect each other, and is None if there was no probe.
        """
        cache, differs = self._live_cache, False
        if cache is None:
            return
        cache.computed += 1
        with tolerating_failure("Keeping a batch in the prefix cache"):
            if output is not None and leaks is not None and request.call.sample_starts:
                self._learn_packing(cache, request, leaks)
            if output is not None and request.lookup is not None:
                differs = not cache.keep(request.lookup, output)
        if self._on_any(differs):
            cache.distrust("a stored result differed from a fresh one, so the prefix depends on more than the sample")

    def _learn_packing(self, cache: PrefixCache, request: _Request, leaks: bool) -> None:
        """Tell the cache whether packed samples stay apart, and look the call up again in that light."""
        call, loss_call = request.call, request.loss_call
        # Chunked attention goes by a token's place in the row.
        is_chunked = getattr(text_config(self.prefix.decoder), "attention_chunk_size", None)
        cache.learn_packing(call, stay_apart=not (leaks or is_chunked))
        request.lookup = cache.look_up(cache.pieces(call, loss_call.labels, loss_call.reads), call.ids.shape)

    def _disable(self, impurity: str | None) -> None:
        """Let the layers just run from now on, in training or in evaluation, whichever this is."""
        if self.prefix.decoder.training:
            self._disabled_in_training = True
            self._say_why_layers_run("in training:", impurity)
        else:
            self._disabled_in_eval = True
            self._say_why_layers_run("in evaluation:", impurity)

    def _say_why_layers_run(self, scope: str, reason: str | None) -> None:
        """Note why the layers run, and warn once if the cache is on. `reason` is None if it is another rank's."""
        self.why_slow, self.has_met_obstacle = reason, True
        if cache := self._live_cache:
            cache.warn_once(f"The prefix cache is off {scope} {reason or 'another rank cannot use it'}")

    def _on_any(self, condition: bool) -> bool:
        """Whether it holds here or, if the ranks must stay in step, on any of them."""
        return ranks.on_any(condition) if self.lockstep else condition


def _probe_for(call: DecoderCall) -> Probe:
    """The first sample of the first packed row. A rank with no such row probes a whole row, to stay in step."""
    for row, starts in enumerate(call.sample_starts or ()):
        if len(starts) > 1:
            return Probe(row, end=starts[1])
    return Probe(0, end=call.ids.shape[1])
