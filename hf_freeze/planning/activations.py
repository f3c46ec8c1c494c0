"""The peak of one forward and backward pass, for any number of frozen layers.

Only a few layers are traced: one for each distinct role (its shapes, what trains in it, and its neighbours). The step
is cut into segments at the layer boundaries, and the whole model's timeline is those segments laid end to end.
"""

import gc
from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from ..engines.tensors import full_shape
from ..freezing.backward import BackwardStop
from ..freezing.selection import Selection
from ..models.patching import around, replaced
from ..models.torch_internals import own_parameters
from ..models.tree import hidden_state, is_within, join, modules_by_path, parameters_by_name, text_config
from ..prefix.held_weights import HeldWeights
from .allocations import AllocationLog, Event

_BEFORE, _HEAD, _AFTER = "before the layers", "head and loss", "after the layers' backward"


@dataclass(frozen=True)
class Step:
    batch_size: int
    seq_len: int
    autocast: torch.dtype | None
    narrowed: bool  # a weight in a narrower dtype than it was loaded in is one that we hold so
    fused_attention: bool  # a GPU's attention kernel does its own dropout; the CPU's falls back on the full matrix


@dataclass(frozen=True)
class Peak:
    total: int  # the most that activations, logits and this step's new gradients hold together
    activations: int
    logits: int


def trace_roles(selection: Selection, shapes: list[Hashable]) -> list[Hashable]:
    by_layer: dict[str, list[str]] = {}
    for name in (name for name in selection.trainable if is_within(name, selection.stack.path)):
        child, _, inner = name.removeprefix(f"{selection.stack.path}.").partition(".")
        by_layer.setdefault(join(selection.stack.path, child), []).append(inner)
    trainable = [tuple(by_layer.get(paths[0], ())) for paths in selection.stack.layers]
    upstream = any(not is_within(name, selection.stack.path) for name in selection.trainable_upstream)
    upstream = upstream or (not selection.n and set(selection.frozen_feeders) != set(selection.stack.feeders))
    roles: list[Hashable] = []
    for index, (shape, names) in enumerate(zip(shapes, trainable, strict=True)):
        roles.append((shape, names, upstream, index == 0, index == len(shapes) - 1))
        upstream = upstream or bool(names)
    return roles


class Tracer:
    def __init__(self, model: nn.Module, step: Step, checkpointing: bool) -> None:
        """`model` is on the meta device, and is ours to change."""
        self.model, self.step, self.checkpointing = model, step, checkpointing
        self.modules = modules_by_path(model)
        self._shapes: list[Hashable] = []
        self._traces: dict[Hashable, list[Event]] = {}

    def peak(self, selection: Selection, dtypes: dict[str, torch.dtype], gradient_share: float) -> Peak:
        """`gradient_share` is how much of a finished gradient stays: none of it if it is added to one that exists."""
        if not self._shapes:
            layers = (self.modules[paths[0]] for paths in selection.stack.layers)
            self._shapes = [tuple(map(full_shape, layer.parameters())) for layer in layers]
        roles = trace_roles(selection, self._shapes)
        outside = tuple(name for name in selection.trainable if not is_within(name, selection.stack.path))
        key = (frozenset(roles), outside)
        if key not in self._traces:
            self._traces[key] = self._trace(selection, roles, dtypes)
        return _compose(self._traces[key], roles, gradient_share)

    def _trace(self, selection: Selection, roles: list[Hashable], dtypes: dict[str, torch.dtype]) -> list[Event]:
        log = AllocationLog()
        stack = self.modules[selection.stack.path]
        traced = {roles.index(role): role for role in roles}
        skipped = {id(m) for i, layer in enumerate(stack.children()) if i not in traced for m in layer.modules()}
        with ExitStack() as undo:
            self._stand_in_weights(undo, log, set(selection.trainable), dtypes, skipped)
            if self.checkpointing:
                self.model.gradient_checkpointing_enable()
                undo.callback(self.model.gradient_checkpointing_disable)
            if selection.frozen:
                undo.callback(BackwardStop(self.model, selection.stack).remove)
            last: list[Any] = [None]
            for index, (name, layer) in enumerate(list(stack.named_children())):
                setattr(stack, name, _Probe(layer, log, traced.get(index), last))
                undo.callback(setattr, stack, name, layer)
            if self.step.fused_attention:
                undo.enter_context(around(nn.functional, "scaled_dot_product_attention", _without_dropout))
            # A collection in mid-step would release tensors at a moment that a real run does not.
            undo.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            undo.enter_context(torch.random.fork_rng(devices=[]))
            undo.enter_context(torch.enable_grad())
            self._run_step(log)
            return list(log.events)

    def _stand_in_weights(
        self, undo: ExitStack, log: AllocationLog, trainable: set[str], dtypes: dict[str, Any], skipped: set[int]
    ) -> None:
        names = {id(weight): name for name, weight in parameters_by_name(self.model).items()}
        stand_ins: dict[str, torch.Tensor] = {}
        narrowed = []
        for module in (module for module in self.model.modules() if id(module) not in skipped):
            table = own_parameters(module)
            undo.callback(table.update, dict(table))
            for attribute, weight in list(module.named_parameters(recurse=False)):
                name = names[id(weight)]
                if name not in stand_ins:
                    stand_ins[name] = log.like(weight.to(dtypes[name])).requires_grad_(name in trainable)
                    if name in trainable:
                        stand_ins[name].register_post_accumulate_grad_hook(log.finish_gradient)
                table[attribute] = stand_ins[name]
                if self.step.narrowed and dtypes[name].itemsize < weight.dtype.itemsize:
                    narrowed.append(stand_ins[name])
            for attribute, buffer in list(module.named_buffers(recurse=False)):
                if buffer.is_meta:
                    zeros = torch.zeros((), dtype=buffer.dtype).expand(buffer.shape)
                    stand_in = log.like(buffer) if buffer.is_floating_point() else zeros
                    undo.enter_context(replaced(module, attribute, stand_in))
        held = HeldWeights()
        held.keep_exact(self.model, narrowed)
        undo.callback(held.detach)

    def _run_step(self, log: AllocationLog) -> None:
        vocabulary = getattr(text_config(self.model), "vocab_size", 2)
        ids = torch.full((self.step.batch_size, self.step.seq_len), min(7, vocabulary - 1))
        log.segment = _BEFORE
        with log:
            with torch.autocast("cpu", self.step.autocast, enabled=self.step.autocast is not None):
                outputs = self.model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids.clone())
            # accelerate widens what a mixed-precision model returns.
            widened = outputs.logits.float() if self.step.autocast and outputs.get("logits") is not None else None
            loss = outputs.loss
            del outputs, widened
            loss.backward()


def _without_dropout(attend: Any, *args: Any, **kwargs: Any) -> Any:
    return attend(*args[:4], **{**kwargs, "dropout_p": 0.0})


class _Probe(nn.Module):
    """Marks a traced layer's segments, and passes the hidden state straight through the others."""

    def __init__(self, layer: nn.Module, log: AllocationLog, role: Hashable | None, last_form: list[Any]) -> None:
        super().__init__()
        self.__dict__.update(layer=layer, log=log, role=role, last_form=last_form)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = hidden_state((args, kwargs))
        if self.role is None:
            return hidden if self.last_form[0] is None else (hidden, *self.last_form[0])
        if self.log.segment == _BEFORE and hidden is not None and hidden.grad_fn is not None:
            hidden.register_hook(partial(self._enter, _AFTER))
        self._enter(("forward", self.role))
        output = self.layer(*args, **kwargs)
        self.last_form[0] = output[1:] if isinstance(output, tuple) else None
        result = hidden_state(output)
        if result is not None and result.requires_grad:
            result.register_hook(partial(self._enter, ("backward", self.role)))
        if self.role[-1]:
            self._enter(_HEAD)
        return output

    def _enter(self, segment: Any, _gradient: Any = None) -> None:
        self.log.segment = segment


def _compose(events: list[Event], roles: list[Hashable], gradient_share: float) -> Peak:
    repeats = Counter(("forward", role) for role in roles)
    changes: dict[Any, list[tuple[float, float]]] = {}
    for event in events:
        # What the head releases of a layer (its cache entry, autocast's copy of a weight), it releases of them all.
        n_bytes = event.n_bytes * (repeats.get(event.born_in, 1) if event.segment == _HEAD else 1)
        kept = -n_bytes * gradient_share if event.to_gradients else 0
        changes.setdefault(event.segment, []).append((n_bytes, n_bytes + kept))
    order = [_BEFORE, *(("forward", r) for r in roles), _HEAD, *(("backward", r) for r in roles[::-1]), _AFTER]
    outlines = {segment: list(map(_outline, zip(*steps, strict=True))) for segment, steps in changes.items()}
    level = with_gradients = total = activations = logits = 0.0
    for segment in (segment for segment in order if segment in outlines):
        (net, spike), (net_with_gradients, spike_with_gradients) = outlines[segment]
        total = max(total, with_gradients + spike_with_gradients)
        activations = max(activations, level if segment in (_HEAD, _AFTER) else level + spike)
        logits = spike if segment == _HEAD else logits
        level, with_gradients = level + net, with_gradients + net_with_gradients
    return Peak(int(total), int(activations), int(logits))


def _outline(changes: tuple[float, ...]) -> tuple[float, float]:
    """A segment's net change, and its highest point above where it began."""
    levels = list(accumulate(changes, initial=0.0))
    return levels[-1], max(levels)


def rough_peak(model: nn.Module, selection: Selection, step: Step, item_size: int, checkpointing: bool) -> Peak:
    """For a model that cannot be traced: each matrix keeps its input and its output for every token."""
    modules, tokens = modules_by_path(model), step.batch_size * step.seq_len
    shapes = ([full_shape(w) for path in paths for w in modules[path].parameters()] for paths in selection.stack.layers)
    widths = [sum(sum(shape[-2:]) for shape in layer if len(shape) > 1) for layer in shapes]
    crossed = widths if selection.trainable_upstream else widths[selection.n :]
    config = text_config(model)
    kept = len(crossed) * getattr(config, "hidden_size", 0) if checkpointing else sum(crossed)
    activations = tokens * item_size * (kept + max(widths))
    logits = tokens * getattr(config, "vocab_size", 0) * (item_size + 8)
    return Peak(activations + logits, activations, logits)
