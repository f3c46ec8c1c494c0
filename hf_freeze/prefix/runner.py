"""Where the prefix's output comes from: the cache if it has the whole batch, and otherwise the layers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from ..config.options import FreezeOptions
from ..engines import ranks
from ..findings import Finding, tell
from ..freezing.selection import Selection
from ..models.adapters import adapter_switches
from ..models.tree import pretrained_models, text_config
from ..text import cause, size
from .cache_keys import Piece, pieces_of
from .cache_store import CacheStore
from .calls import DecoderCall, Reads, UnsafeCall, understand
from .held_weights import HeldWeights
from .prefix import Observed, Prefix, computes_exactly, relative_errors, why_impure
from .weight_watch import WeightWatch

# The first few batches that hit are recomputed and compared, and then one in so many.
CHECK_FIRST, CHECK_EVERY = 3, 64
Cut = Callable[[bool], list[Piece]]  # gives a call's pieces, with packed rows unpacked or whole


def start_runner(
    model: nn.Module, selection: Selection, options: FreezeOptions, sharded: bool, obstacle: str | None, tokens: float
) -> "PrefixRunner | None":
    """All ranks call it. None, with a warning, where the cache cannot be used. `tokens` is 0 if unknown."""
    assert options.cache_dir is not None
    reason = why_impure(model, selection) or obstacle
    try:
        store = None if reason else CacheStore(options.cache_dir, options.cache_size, ranks.world_size())
    except OSError as error:
        store, reason = None, f"{options.cache_dir} cannot be used ({cause(error)})"
    if (reason := next(filter(None, ranks.gather(reason)), None)) or store is None:
        tell(Finding("cache", "warning", f"The prefix cache is off: {reason}. The result is not affected."))
        return None
    runner = PrefixRunner(model, selection, store, sharded)
    item_size = HeldWeights.of(model).loaded_dtype(next(w for w in model.parameters() if w.requires_grad)).itemsize
    per_token = getattr(text_config(runner.prefix.decoder), "hidden_size", 0) * item_size
    total = f", about {size(per_token * tokens)} in all" if tokens else ""
    cap = size(options.cache_size)
    tell(Finding("cache", "note", f"the prefix cache takes {size(per_token)} a token{total}; its cap is {cap}"))
    return runner


class PrefixRunner:
    def __init__(self, model: nn.Module, selection: Selection, store: CacheStore, lockstep: bool) -> None:
        """With `lockstep`, the layers communicate, so ranks skip them only when all can."""
        self.prefix, self.store, self.lockstep = Prefix(model, selection), store, lockstep
        self.weights = [weight for home in self.prefix.homes for weight in home.parameters()]
        self.watch = WeightWatch(self.prefix.tensors, lockstep)
        self.generates = any(part.can_generate() for part in pretrained_models(model).values())
        self.hits = self.skipped = self.computed = 0
        self.off: set[bool] = set()  # the values of `training` for which the cache is off
        self.proved: set[str] = set()  # the contexts in which a real pass was pure
        self.unpacks: dict[Any, bool] = {}  # whether packed samples were seen to leave each other alone
        self.written: list[str] = []
        self.told: set[str] = set()

    def finish(self) -> None:
        """All ranks call it, after the last step."""
        if self.off != {True, False} and ranks.on_any(self.watch.have_changed()):
            self._distrust("a frozen weight has changed at some time during the run")

    def summary(self) -> Finding:
        message = f"the prefix was skipped in {self.skipped} batches, and run in {self.computed}"
        return Finding("cache", "note", f"{message} (to fill the cache, or to check it)")

    @contextmanager
    def active(self, labels: Any, reads: Reads) -> Iterator[None]:
        """Around one computation of the loss, and so never around generation."""
        decoder = self.prefix.decoder
        with ExitStack() as undo, ExitStack() as serving:

            def begin(_decoder: nn.Module, args: Any, kwargs: Any) -> None:
                inputs = {**dict(zip(self.prefix.input_names, args, strict=False)), **kwargs}
                if understood := self._understood(inputs, labels, reads):
                    serving.enter_context(self._serving(*understood))

            undo.callback(decoder.register_forward_pre_hook(begin, with_kwargs=True).remove)
            undo.callback(decoder.register_forward_hook(lambda *_: serving.close()).remove)
            yield

    def _warn_once(self, message: str, effect: str = "The result is not affected.") -> None:
        if message not in self.told:
            tell(Finding("cache", "warning", f"{message}. {effect}"))
        self.told.add(message)

    def _distrust(self, reason: str) -> None:
        """The prefix is not what the keys say, and we cannot tell since when."""
        self.off = {True, False}
        for key in self.written:
            self.store.drop(key)
        stale = f"Up to {self.skipped} batches may have had stale values. If that matters, run again without cache_dir."
        self._warn_once(f"The prefix cache is off: {reason}", *[stale] * bool(self.skipped))

    def _on_any(self, condition: bool) -> bool:
        return ranks.on_any(condition) if self.lockstep else condition

    def _reads(self, call: DecoderCall, labels: Any, reads: Reads) -> Reads:
        """A head that pools, or picks a span, may look at padding."""
        has_token_labels = isinstance(labels, torch.Tensor) and labels.shape == call.ids.shape
        by_token = not labels.is_floating_point() if has_token_labels else labels is None and self.generates
        return reads if by_token else Reads.ANYTHING

    def _understood(self, inputs: dict[str, Any], labels: Any, reads: Reads) -> tuple[DecoderCall, Cut] | None:
        """None if the cache cannot serve this call."""
        if self.prefix.decoder.training in self.off:
            return None
        reason, is_changed = None, False
        is_thawed = torch.is_grad_enabled() and any(weight.requires_grad for weight in self.weights)
        try:
            is_changed = is_thawed or self.watch.seem_changed()
            call = understand(inputs, self.prefix.decoder, self.prefix.parts(), reads)
            call = replace(call, context=f"{call.context} {adapter_switches(self.prefix.layers)}")
            cut = cache(partial(pieces_of, call, self.watch.fingerprint, labels, self._reads(call, labels, reads)))
            cut(self.unpacks.get(call.form, False))
        except UnsafeCall as refusal:
            reason = str(refusal)
        except Exception as error:
            reason = f"we do not understand the input ({cause(error)})"
        if not self._on_any(is_changed or reason is not None):
            return call, cut
        if self._on_any(is_changed):
            self.off = {True, False}
            self._warn_once(
                f"The prefix cache is off: a weight in the prefix has been {'thawed' if is_thawed else 'changed'}"
            )
        else:
            self._warn_once(f"The prefix cache is off for batches where {reason or 'another rank cannot use it'}")
        return None

    @contextmanager
    def _serving(self, call: DecoderCall, cut: Cut) -> Iterator[None]:
        """One call of the decoder."""
        form = call.form
        pieces = cut(self.unpacks.get(form, False))
        stored = [self.store.get(piece.key) for piece in pieces]
        probes = self._on_any(call.starts is not None and form not in self.unpacks)
        is_lacking = any(entry is None for entry in stored) or call.context not in self.proved
        complete = not (probes or self._on_any(is_lacking))
        skip = complete and self.hits >= CHECK_FIRST and self.hits % CHECK_EVERY != 0
        self.hits += complete
        if skip:
            with self.prefix.skipped(partial(_as_batch, pieces, stored, call.ids.shape)):
                yield
            self.skipped += 1
            return
        packed = ((row, starts[1]) for row, starts in enumerate(call.starts or ()) if len(starts) > 1)
        with self.prefix.observed(call.ids, next(packed, (0, call.ids.shape[1])) if probes else None) as seen:
            yield
        self.computed += 1
        if probes and call.starts and not seen.impurity:
            # Chunked attention goes by a token's place in the row.
            is_chunked = getattr(text_config(self.prefix.decoder), "attention_chunk_size", None)
            self.unpacks[form] = not (seen.leaks or is_chunked)
            pieces = cut(self.unpacks[form])
            stored = [self.store.get(piece.key) for piece in pieces]
            if not self.unpacks[form]:
                self._warn_once(
                    "Packed samples affect each other in this model, so a row hits only if it repeats whole"
                )
        self._conclude(call, seen, pieces, stored)

    def _conclude(self, call: DecoderCall, seen: Observed, pieces: list[Piece], stored: list[Any]) -> None:
        fault, differs, training = seen.impurity, False, self.prefix.decoder.training
        try:
            differs = not fault and not self._keep(call, seen, pieces, stored)
        except Exception as error:
            fault = f"our own code failed ({cause(error)})"
        if self._on_any(differs):
            self._distrust("a stored result differed from a fresh one, so the prefix depends on more than the sample")
        elif self._on_any(fault is not None):
            self.off.add(training)
            phase = "training" if training else "evaluation"
            self._warn_once(f"The prefix cache is off in {phase}: {fault or 'another rank cannot use it'}")
        if self.store.full_because:
            self._warn_once(f"The prefix cache takes no new samples: {self.store.full_because}")

    def _keep(self, call: DecoderCall, seen: Observed, pieces: list[Piece], stored: list[Any]) -> bool:
        """Store what is new, and compare what is not. False if that differs."""
        hidden = seen.output
        if hidden is None or (hidden.shape[0] == hidden.shape[1] > 1 and call.context not in self.proved):
            return True  # A square batch cannot show which dimension is the sequence.
        self.proved.add(call.context)
        for piece, entry in zip(pieces, stored, strict=True):
            if entry is None:
                self.store.put(piece.key, hidden[piece.row, piece.span])
                self.written.append(piece.key)
            elif not _close(entry, hidden[piece.row, piece.span]):
                self.store.drop(piece.key)
                return False
        return True


def _as_batch(pieces: list[Piece], entries: list[Any], shape: torch.Size, device: torch.device) -> torch.Tensor:
    hidden = torch.zeros(*shape, entries[0].shape[-1], dtype=entries[0].dtype, device=device)
    for piece, entry in zip(pieces, entries, strict=True):
        hidden[piece.row, piece.span] = entry
    return hidden


def _close(stored: torch.Tensor, fresh: torch.Tensor) -> bool:
    """Other padding changes the order of sums, and with it the last bits."""
    if stored.shape != fresh.shape or stored.dtype != fresh.dtype:
        return False
    return bool(relative_errors(stored, fresh).mean() <= (1e-3 if computes_exactly(fresh) else 5e-2))
