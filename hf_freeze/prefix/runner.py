"""Where the prefix's output comes from: the cache if it has the whole batch, and otherwise the layers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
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
from .cache_keys import model_fingerprint, sample_keys
from .cache_store import CacheStore
from .held_weights import HeldWeights
from .prefix import Observed, Prefix, why_impure, why_not_this_call

# The first few batches that hit are recomputed and compared, and then one in so many.
CHECK_FIRST, CHECK_EVERY = 3, 64
Keys = list[tuple[str, int]]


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
        self.fingerprint = model_fingerprint(model, selection, lockstep)
        self.generates = any(part.can_generate() for part in pretrained_models(model).values())
        self.hits = self.skipped = self.computed = 0
        self.off: set[bool] = set()  # the values of `training` for which the cache is off
        self.proved: set[bool] = set()
        self.told: set[str] = set()

    def summary(self) -> Finding:
        message = f"the prefix was skipped in {self.skipped} batches, and run in {self.computed}"
        return Finding("cache", "note", f"{message} (to fill the cache, or to check it)")

    @contextmanager
    def active(self, labels: Any) -> Iterator[None]:
        """Around one computation of the loss, and so never around generation."""
        decoder = self.prefix.decoder
        with ExitStack() as undo, ExitStack() as call:

            def begin(_decoder: nn.Module, args: Any, kwargs: Any) -> None:
                inputs = {**dict(zip(self.prefix.input_names, args, strict=False)), **kwargs}
                if keys := self._keys_for(inputs, labels):
                    call.enter_context(self._serving(inputs["input_ids"], keys))

            undo.callback(decoder.register_forward_pre_hook(begin, with_kwargs=True).remove)
            undo.callback(decoder.register_forward_hook(lambda *_: call.close()).remove)
            yield

    def _warn_once(self, message: str) -> None:
        if message not in self.told:
            tell(Finding("cache", "warning", f"{message}. The result is not affected."))
        self.told.add(message)

    def _on_any(self, condition: bool) -> bool:
        return ranks.on_any(condition) if self.lockstep else condition

    def _keys_for(self, inputs: dict[str, Any], labels: Any) -> Keys | None:
        """None if the cache cannot serve this call."""
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in self.prefix.weights):
            self.off = {True, False}
            self._warn_once("The prefix cache is off: a weight in the prefix has been thawed")
        if self.prefix.decoder.training in self.off:
            return None
        keys = None
        try:
            if not (reason := why_not_this_call(inputs, getattr(self.prefix.decoder, "config", None))):
                device = inputs["input_ids"].device.type
                autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
                context = f"{self.fingerprint} {autocast} {adapter_switches(self.prefix.layers)}"
                keys = sample_keys(context, inputs, labels, self.generates)
        except Exception as error:
            reason = f"we do not understand the input ({cause(error)})"
        if refused := self._on_any(reason is not None):
            self._warn_once(f"The prefix cache is off for batches where {reason or 'another rank cannot use it'}")
        return None if refused else keys

    @contextmanager
    def _serving(self, ids: torch.Tensor, keys: Keys) -> Iterator[None]:
        """One call of the decoder."""
        training = self.prefix.decoder.training
        stored = [self.store.get(key) for key, _ in keys]
        complete = not self._on_any(any(entry is None for entry in stored) or training not in self.proved)
        skip = complete and self.hits >= CHECK_FIRST and self.hits % CHECK_EVERY != 0
        self.hits += complete
        if skip:
            with self.prefix.skipped(partial(_as_batch, stored, ids.shape)):
                yield
            self.skipped += 1
            return
        with self.prefix.observed(ids) as seen:
            yield
        self.computed += 1
        try:
            fault = seen.impurity or self._keep(seen, keys, stored)
        except Exception as error:
            fault = f"our own code failed ({cause(error)})"
        if self._on_any(fault is not None):
            self.off.add(training)
            phase = "training" if training else "evaluation"
            self._warn_once(f"The prefix cache is off in {phase}: {fault or 'another rank cannot use it'}")
        if self.store.full_because:
            self._warn_once(f"The prefix cache takes no new samples: {self.store.full_because}")

    def _keep(self, seen: Observed, keys: Keys, stored: list[torch.Tensor | None]) -> str | None:
        """Store what is new, and compare what is not."""
        hidden, training = seen.output, self.prefix.decoder.training
        if hidden is None or (hidden.shape[0] == hidden.shape[1] > 1 and training not in self.proved):
            return None  # A square batch cannot show which dimension is the sequence.
        self.proved.add(training)
        for (key, length), entry, row in zip(keys, stored, hidden, strict=True):
            if entry is None:
                self.store.put(key, row[:length])
            elif not _close(entry, row[:length]):
                self.store.drop(key)
                return "a stored result differed from a fresh one, so the prefix depends on more than the sample"
        return None


def _as_batch(entries: list[Any], shape: torch.Size, device: torch.device) -> torch.Tensor:
    hidden = torch.zeros(*shape, entries[0].shape[-1], dtype=entries[0].dtype, device=device)
    for row, entry in zip(hidden, entries, strict=True):
        row[: len(entry)] = entry
    return hidden


def _close(stored: torch.Tensor, fresh: torch.Tensor) -> bool:
    """Other padding changes the order of sums, and with it the last bits."""
    if stored.shape != fresh.shape or stored.dtype != fresh.dtype:
        return False
    exact = fresh.dtype == torch.float32 and not torch.is_autocast_enabled(fresh.device.type)
    # TF32 keeps no more bits than fp16 does.
    tolerance = 1e-3 if exact and not (fresh.is_cuda and torch.get_float32_matmul_precision() != "highest") else 5e-2
    error = (stored.to(fresh.device).float() - fresh.float()).norm(dim=-1)
    return bool((error / fresh.float().norm(dim=-1).clamp(min=1e-12)).mean() <= tolerance)
