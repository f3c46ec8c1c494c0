"""A batch's way through the prefix with the cache: take its output from there, or run the layers and store it.

The first batch in a context runs the real layers as a control pass. If that is *pure* (not random, needing no
gradient, handing on only the hidden state), the context is *proved*, and later batches may skip the layers.
"""

from functools import partial
from itertools import islice
from typing import Any

import torch

from ..engines import ranks
from ..findings import FreezeError, tolerating_failure
from ..models.tree import text_config
from ..text import cause
from .cache import READ_AHEAD, Lookup, PrefixCache
from .cache_keys import Piece, pieces_of
from .calls import DecoderCall, Inputs, Reads
from .control import ControlPass, Probe
from .layer_chain import Forward, OutputForm, UnsafeCall
from .prefix import MOST_CONTEXTS, LossCall, Prefix, labels_of

_PACKED_SAMPLES_LEAK = "Packed samples affect each other in this model, so a row hits only if it repeats whole"


class CachedPrefix:
    """Supplies the prefix's output from the cache, to the decoder or to a sweep, wherever that is safe."""

    def __init__(self, prefix: Prefix, cache: PrefixCache, lockstep: bool, generates: bool) -> None:
        """With `lockstep`, ranks skip the layers only when all can. A model that `generates` has a language head."""
        assert prefix.watch is not None
        self.prefix, self.cache, self.lockstep, self._watch = prefix, cache, lockstep, prefix.watch
        self._generates = generates
        self._is_off_in: set[bool] = set()  # training, or evaluation
        self._proved: dict[str, list[OutputForm]] = {}  # the latest contexts
        self._stay_apart: dict[tuple[str, bool], bool] = {}  # whether probed packed samples do, by packing context

    @property
    def is_on(self) -> bool:
        return self.cache.is_on and self.prefix.chain.decoder.training not in self._is_off_in

    def finish(self) -> None:
        """Read all weights once more, in case a change went unnoticed. All ranks call it, after the last step."""
        if ranks.on_any(self.cache.is_on and self._watch.have_changed()):
            self.cache.distrust("a frozen weight has changed at some time during the run")

    def run_decoder(self, loss_call: LossCall, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps the decoder's forward: take the prefix's output from the cache, or from the real layers."""
        run, chain = partial(forward, *args, **kwargs), self.prefix.chain
        call, lookup = self._parse(chain.inputs_of(args, kwargs), loss_call)
        if call is None or lookup is None:
            return run()
        probe = self.probe_for(call)
        is_hit = not probe and not self._on_any(lookup.batch is None or call.context not in self._proved)
        if is_hit and not self.cache.count_hit():
            assert lookup.batch is not None
            self.cache.skipped += 1
            with chain.skipped(lookup.batch, self._proved[call.context]):
                return run()

        control = ControlPass(chain, self.prefix.depth, call.ids, probe)
        with control.watching():
            result = run()
        self.learn(call, control, was_probed=probe is not None)
        output = control.outputs[self.prefix.depth] if call.context in self._proved and not control.impurity else None
        self.store(call, loss_call.labels, loss_call.reads, output, None if probe else lookup)
        return result

    def _parse(self, inputs: Inputs, loss_call: LossCall) -> tuple[DecoderCall | None, Lookup | None]:
        """Describe a call of the decoder, and look it up. Both are None if the layers must run as usual."""
        if not self.is_on:
            return None, None
        # A failure is only noted for now, since every rank has to reach the collectives below.
        call, lookup, why_unsafe = None, None, None
        try:
            call = self.prefix.describe(inputs, loss_call.reads)
            lookup = self.cache.look_up(self._pieces(call, loss_call.labels, loss_call.reads), call.ids.shape)
            self.read_ahead(call, loss_call)
        except FreezeError:
            raise
        except UnsafeCall as error:
            why_unsafe = str(error)
        except Exception as error:
            why_unsafe = f"we do not understand the input ({cause(error)})"
        if not self._on_any(self._have_weights_changed or why_unsafe is not None):
            return call, lookup
        if not self.switch_off_if_weights_changed():
            self.say_why_off("for batches where", why_unsafe)
        return None, None

    @property
    def _have_weights_changed(self) -> bool:
        return bool(self.prefix.impurity or self._watch.changes)

    def switch_off_if_weights_changed(self) -> bool:
        """The keys name the old weights. Returns whether any has changed."""
        have_changed = self._on_any(self._have_weights_changed)
        if have_changed:
            self.cache.switch_off(self.prefix.impurity or "a weight in the prefix has been changed")
        return have_changed

    def _pieces(self, call: DecoderCall, labels: object, reads: Reads) -> list[Piece]:
        """Cut a call into the parts that have an entry each. Packed samples that stay apart are such parts."""
        # A head that pools, or picks a span, may look at padding. One that scores each token's label does not.
        if isinstance(labels, torch.Tensor) and labels.shape == call.ids.shape:
            is_scored_by_token = not labels.is_floating_point()
        else:
            is_scored_by_token = labels is None and self._generates
        unpack = self._stay_apart.get(call.packing_context, False)
        return pieces_of(call, self._watch.fingerprint, labels, reads if is_scored_by_token else Reads.ANYTHING, unpack)

    def read_ahead(self, call: DecoderCall, loss_call: LossCall) -> None:
        """Start reading the entries of the next batches."""
        for queued, later in islice(loss_call.queue.calls_after(call) if loss_call.queue else (), READ_AHEAD):
            pieces = self._pieces(later, labels_of(queued.batch), loss_call.reads)
            self.cache.start_reading(pieces, later.ids.shape)

    def has(self, call: DecoderCall, labels: object, reads: Reads) -> bool:
        """Whether `output_for` is likely to have it, without reading it."""
        return self.is_on and call.context in self._proved and self.cache.has(self._pieces(call, labels, reads))

    def output_for(self, call: DecoderCall, labels: object, reads: Reads) -> torch.Tensor | None:
        """The prefix's output for this call, on the host, if the cache has all of it."""
        if not (self.is_on and call.context in self._proved):
            return None
        return self.cache.look_up(self._pieces(call, labels, reads), call.ids.shape).batch

    def probe_for(self, call: DecoderCall) -> Probe | None:
        """A probe, if the call is packed and it is not known yet whether such samples affect each other."""
        is_unknown = call.sample_starts is not None and call.packing_context not in self._stay_apart
        if not (self.is_on and self._on_any(is_unknown)):
            return None
        for row, starts in enumerate(call.sample_starts or ()):
            if len(starts) > 1:
                return Probe(row, end=starts[1])
        return Probe(0, end=call.ids.shape[1])  # this rank has no such row, and stays in step

    def learn(self, call: DecoderCall, control: ControlPass, was_probed: bool) -> None:
        """Take a pure pass as the proof of its context. An impure one ends caching, in training or in evaluation."""
        if self._on_any(control.impurity is not None):
            is_training = self.prefix.chain.decoder.training
            self.say_why_off("in training:" if is_training else "in evaluation:", control.impurity)
            self._is_off_in.add(is_training)
            return
        rows, width = call.ids.shape
        if rows != width or rows == 1:  # a square batch cannot show which dimension is the sequence
            self._proved[call.context] = control.forms[: self.prefix.depth]
        # Only the latest are kept, since a callback that changes a layer's settings makes a new context at every step.
        if len(self._proved) > MOST_CONTEXTS:
            oldest = next(iter(self._proved))
            del self._proved[oldest]
            self._stay_apart = {key: found for key, found in self._stay_apart.items() if key[0] != oldest}
        if was_probed and call.sample_starts:
            # Chunked attention goes by a token's place in the row.
            is_chunked = getattr(text_config(self.prefix.chain.decoder), "attention_chunk_size", None)
            self._stay_apart[call.packing_context] = not (control.leaks or is_chunked)
            if control.leaks or is_chunked:
                self.cache.warn_once(_PACKED_SAMPLES_LEAK)

    def store(
        self, call: DecoderCall, labels: object, reads: Reads, output: torch.Tensor | None, lookup: Lookup | None = None
    ) -> None:
        """Count a computed batch, and keep its output if that is given. Stop caching if an entry differs from it."""
        cache, differs = self.cache, False
        cache.computed += 1
        with tolerating_failure("Keeping a batch in the prefix cache"):
            if output is not None and call.context in self._proved:
                lookup = lookup or cache.look_up(self._pieces(call, labels, reads), call.ids.shape)
                differs = not cache.keep(lookup, output)
        if self._on_any(differs):
            cache.distrust("a stored result differed from a fresh one, so the prefix depends on more than the sample")

    def say_why_off(self, scope: str, reason: str | None) -> None:
        """Warn once. `reason` is None if it is another rank's."""
        self.cache.warn_once(f"The prefix cache is off {scope} {reason or 'another rank cannot use it'}")

    def _on_any(self, condition: bool) -> bool:
        """Whether it holds here or, if the ranks must stay in step, on any of them."""
        return ranks.on_any(condition) if self.lockstep else condition
