"""Skipping the frozen prefix for samples whose output is already on disk."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ..engines import ranks
from ..findings import Finding, announce
from ..models.torch_internals import around_call
from ..models.tree import hidden_state, lineage, modules_by_path, pretrained_models, tensors_in
from .cache_keys import prefix_paths, sample_keys, why_not_this_call
from .cache_store import CacheStore
from .selection import Selection

# The first few batches that hit are recomputed and compared, and then one in so many.
CHECK_FIRST, CHECK_EVERY = 3, 64


@dataclass
class _Pass:
    """One call of the decoder."""

    keys: list[tuple[str, int]]
    stored: list[torch.Tensor | None]
    batch_shape: tuple[int, ...]
    skip: bool
    random_state: list[torch.Tensor] | None  # kept while the prefix is being watched for randomness
    calls: int = 0
    fault: str | None = None
    undo: ExitStack = field(default_factory=ExitStack)


class PrefixCache:
    def __init__(
        self, model: nn.Module, selection: Selection, store: CacheStore, fingerprint: str, lockstep: bool
    ) -> None:
        """With `lockstep`, the layers communicate, so ranks skip them only when all can."""
        modules = modules_by_path(model)
        self.store, self.fingerprint, self.lockstep = store, fingerprint, lockstep
        self.layers = list(modules[selection.stack.path].children())[: selection.n]
        callers = [modules[path] for path in lineage(selection.stack.path)[::-1]]
        self.decoder = next((m for m in callers if "input_ids" in inspect.signature(m.forward).parameters), callers[0])
        self.signature = inspect.signature(self.decoder.forward)
        adapted = (m for layer in self.layers for m in layer.modules() if hasattr(type(m), "disable_adapters"))
        self.adapter = next(adapted, None)
        self.weights = [
            weight for path in prefix_paths(selection) if path in modules for weight in modules[path].parameters()
        ]
        self.generates = any(part.can_generate() for part in pretrained_models(model).values())
        self.hits = self.skipped = self.computed = 0
        self.off: set[bool] = set()  # the values of `training` for which the cache is off
        self.proved: set[bool] = set()
        self.output_forms: dict[tuple[bool, int], int | None] = {}
        self.told: set[str] = set()
        self.labels: Any = None
        self.current: _Pass | None = None

    @contextmanager
    def active(self, labels: Any) -> Iterator[None]:
        """Around one computation of the loss, and so never around generation."""
        self.labels = labels
        with ExitStack() as undo:
            undo.callback(self.decoder.register_forward_pre_hook(self._begin, with_kwargs=True).remove)
            undo.callback(self.decoder.register_forward_hook(self._end).remove)
            undo.callback(self._release)
            yield

    def _tell(self, message: str) -> None:
        if message not in self.told and ranks.is_main():
            announce([Finding("cache", "warning", f"{message}. The result is not affected.")])
        self.told.add(message)

    def _on_any(self, condition: bool) -> bool:
        return ranks.on_any(condition) if self.lockstep else condition

    def _begin(self, decoder: nn.Module, args: Any, kwargs: Any) -> None:
        training = decoder.training
        if training in self.off:
            return
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in self.weights):
            self.off = {True, False}
            return self._tell("The prefix cache is off: a weight in the prefix has been thawed")
        inputs = {**dict(zip(self.signature.parameters, args, strict=False)), **kwargs}
        reason = why_not_this_call(inputs, getattr(decoder, "config", None))
        if self._on_any(reason is not None):
            return self._tell(f"The prefix cache is off for batches where {reason or 'another rank cannot use it'}")
        ids = inputs["input_ids"]
        keys = sample_keys(self._context(ids.device.type), inputs, self.labels, self.generates)
        stored = [self.store.get(key) for key, _ in keys]
        complete = not self._on_any(any(entry is None for entry in stored) or training not in self.proved)
        skip = complete and self.hits >= CHECK_FIRST and self.hits % CHECK_EVERY != 0
        self.hits += complete
        watched = None if skip else _random_state(ids.device)
        self.current = _Pass(keys, stored, tuple(ids.shape), skip, watched)
        for index, layer in enumerate(self.layers):
            self.current.undo.enter_context(around_call(layer, partial(self._skip if skip else self._run, index)))
        return None

    def _context(self, device: str) -> str:
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        # DPO runs the same model a second time with its adapters off or swapped.
        adapters = self.adapter and (self.adapter.disable_adapters, getattr(self.adapter, "active_adapters", None))
        return f"{self.fingerprint} {autocast} {adapters}"

    def _skip(self, index: int, _call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden = hidden_state((args, kwargs))
        assert self.current is not None and hidden is not None
        if index == len(self.layers) - 1:
            entries = [entry for entry in self.current.stored if entry is not None]
            width = entries[0].shape[-1]
            hidden = torch.zeros(*self.current.batch_shape, width, dtype=entries[0].dtype, device=hidden.device)
            for row, entry in zip(hidden, entries, strict=True):
                row[: len(entry)] = entry
        form = self.output_forms[self.decoder.training, index]
        return hidden if form is None else (hidden, *[None] * (form - 1))

    def _run(self, index: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        current = self.current
        assert current is not None
        shared = [value for value in (*args, *kwargs.values()) if isinstance(value, (dict, list))]
        contents = list(map(id, tensors_in(shared)))
        output = call(*args, **kwargs)
        first, *rest = output if isinstance(output, (tuple, list)) else [output]
        self.output_forms[self.decoder.training, index] = len(output) if isinstance(output, (tuple, list)) else None
        current.calls += 1
        if any(item is not None for item in rest) or contents != list(map(id, tensors_in(shared))):
            current.fault = "more than the hidden state leaves a frozen layer"
        elif not isinstance(first, torch.Tensor) or first.ndim != 3 or tuple(first.shape[:2]) != current.batch_shape:
            current.fault = "the hidden state is not laid out as batch, sequence, features"
        elif first.requires_grad:
            current.fault = "something upstream needs a gradient"
        elif index == len(self.layers) - 1 and current.fault is None:
            current.fault = self._at_boundary(current, first)
        return output

    def _at_boundary(self, current: _Pass, hidden: torch.Tensor) -> str | None:
        if not all(map(torch.equal, current.random_state or (), _random_state(hidden.device))):
            return "the frozen prefix is random (dropout, NEFTune or router jitter)"
        if hidden.shape[0] == hidden.shape[1] > 1 and self.decoder.training not in self.proved:
            return None  # A square batch cannot show which dimension is the sequence.
        self.proved.add(self.decoder.training)
        for (key, length), entry, row in zip(current.keys, current.stored, hidden, strict=True):
            if entry is None:
                self.store.put(key, row[:length])
            elif not _close(entry, row[:length]):
                self.store.drop(key)
                return "a stored result differed from a fresh one, so the prefix depends on more than the sample"
        return None

    def _release(self) -> None:
        if self.current is not None:
            self.current.undo.close()
            self.current = None

    def _end(self, decoder: nn.Module, *_: Any) -> None:
        current = self.current
        self._release()
        if current is None:
            return
        self.skipped += current.skip
        self.computed += not current.skip
        if not current.skip and current.calls != len(self.layers):
            current.fault = current.fault or "the frozen layers do not run exactly once each"
        if not current.skip and self._on_any(current.fault is not None):
            self.off.add(decoder.training)
            phase = "training" if decoder.training else "evaluation"
            self._tell(f"The prefix cache is off in {phase}: {current.fault or 'another rank cannot use it'}")
        if self.store.full_because:
            self._tell(f"The prefix cache takes no new samples: {self.store.full_because}")


def _random_state(device: torch.device) -> list[torch.Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def _close(stored: torch.Tensor, fresh: torch.Tensor) -> bool:
    """Other padding changes the order of sums, and with it the last bits."""
    if stored.shape != fresh.shape or stored.dtype != fresh.dtype:
        return False
    exact = fresh.dtype == torch.float32 and not torch.is_autocast_enabled(fresh.device.type)
    # TF32 keeps no more bits than fp16 does.
    tolerance = 1e-3 if exact and not (fresh.is_cuda and torch.get_float32_matmul_precision() != "highest") else 5e-2
    error = (stored.to(fresh.device).float() - fresh.float()).norm(dim=-1)
    return bool((error / fresh.float().norm(dim=-1).clamp(min=1e-12)).mean() <= tolerance)
