"""The peak of one forward and backward pass, for any number of frozen layers.

Only a few layers are traced: one for each distinct role (its shapes, what trains in it, and its neighbours). The step
is cut into segments at the layer boundaries, and the whole model's timeline is those segments laid end to end.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from ..engines.tensors import full_shape
from ..freezing.selection import Selection
from ..models.tree import is_within, join, modules_by_path, text_config
from ..text import cause
from .allocations import Event

PACKED = torch.uint8  # stands for the dtype of a quantized weight
BEFORE, HEAD, AFTER = "before the layers", "head and loss", "after the layers' backward"


@dataclass(frozen=True)
class Step:
    batch_size: int
    seq_len: int
    autocast: torch.dtype | None
    narrowed: bool  # a weight in a narrower dtype than it was loaded in is one that we hold so
    checkpointed: tuple[bool, ...]  # for each layer; it repeats through the depth
    on_gpu: bool
    has_flash_attention: bool
    padded: bool
    fused_loss: str | None
    liger_layers: bool

    def checkpoints(self, layer: int) -> bool:
        return self.checkpointed[layer % len(self.checkpointed)]


@dataclass(frozen=True)
class Peak:
    total: int  # the most that activations, logits and this step's new gradients hold together
    activations: int
    logits: int


Trace = Callable[[nn.Module, Step, Selection, list[Hashable], dict[str, torch.dtype]], list[Event]]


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
        roles.append((shape, names, upstream, index == 0))
        upstream = upstream or bool(names)
    return roles


class Peaks:
    """From traces, and from a formula once one has failed."""

    def __init__(self, model: nn.Module, trace: Trace | None) -> None:
        self.model, self.trace = model, trace
        self.failure: str | None = None
        self._finders: dict[Step, PeakFinder] = {}

    @property
    def are_traced(self) -> bool:
        return self.trace is not None and self.failure is None

    def peak(self, step: Step, selection: Selection, dtypes: dict[str, torch.dtype], share: float) -> Peak:
        if self.trace and self.failure is None:
            try:
                finder = self._finders.setdefault(step, PeakFinder(self.model, step, self.trace))
                return finder.peak(selection, dtypes, share)
            except Exception as error:
                self.failure = cause(error)
        return rough_peak(
            self.model, selection, step, 2 if step.autocast else max(2, next(iter(dtypes.values())).itemsize)
        )


class PeakFinder:
    def __init__(self, model: nn.Module, step: Step, trace: Trace) -> None:
        self.model, self.step, self.trace = model, step, trace
        self._layers: list[dict[str, tuple[int, ...]]] = []
        self._traces: dict[Hashable, list[Event]] = {}

    def peak(self, selection: Selection, dtypes: dict[str, torch.dtype], gradient_share: float) -> Peak:
        """`gradient_share` is how much of a finished gradient stays: none of it if it is added to one that exists."""
        if not self._layers:
            modules = modules_by_path(self.model)
            self._layers = [
                {join(path, name): full_shape(weight) for name, weight in modules[path].named_parameters()}
                for path, *_ in selection.stack.layers
            ]
        kinds: list[Hashable] = [
            (*shapes.values(), *map(dtypes.get, shapes), self.step.checkpoints(index))
            for index, shapes in enumerate(self._layers)
        ]
        roles, trainable, prefix = trace_roles(selection, kinds), set(selection.trainable), f"{selection.stack.path}."
        outside = tuple((name in trainable, dtype) for name, dtype in dtypes.items() if not name.startswith(prefix))
        key = (frozenset(roles), outside)
        if key not in self._traces:
            self._traces[key] = self.trace(self.model, self.step, selection, roles, dtypes)
        return _compose(self._traces[key], roles, gradient_share)


def _compose(events: list[Event], roles: list[Hashable], gradient_share: float) -> Peak:
    repeats = Counter(("forward", role) for role in roles)
    changes: dict[Any, list[tuple[float, float]]] = {}
    for event in events:
        # What the head releases of a layer (its cache entry, autocast's copy of a weight), it releases of them all.
        n_bytes = event.n_bytes * (repeats.get(event.born_in, 1) if event.segment == HEAD else 1)
        kept = -n_bytes * gradient_share if event.to_gradients else 0
        changes.setdefault(event.segment, []).append((n_bytes, n_bytes + kept))
    order = [BEFORE, *(("forward", r) for r in roles), HEAD, *(("backward", r) for r in roles[::-1]), AFTER]
    outlines = {segment: list(map(_outline, zip(*steps, strict=True))) for segment, steps in changes.items()}
    level = with_gradients = total = activations = logits = 0.0
    for segment in (segment for segment in order if segment in outlines):
        (net, spike), (net_with_gradients, spike_with_gradients) = outlines[segment]
        total = max(total, with_gradients + spike_with_gradients)
        activations = max(activations, level if segment in (HEAD, AFTER) else level + spike)
        logits = spike if segment == HEAD else logits
        level, with_gradients = level + net, with_gradients + net_with_gradients
    return Peak(int(total), int(activations), int(logits))


def _outline(changes: tuple[float, ...]) -> tuple[float, float]:
    """A segment's net change, and its highest point above where it began."""
    levels = list(accumulate(changes, initial=0.0))
    return levels[-1], max(levels)


def rough_peak(model: nn.Module, selection: Selection, step: Step, item_size: int) -> Peak:
    """For a model that cannot be traced: each matrix keeps its input and its output for every token."""
    modules, tokens = modules_by_path(model), step.batch_size * step.seq_len
    shapes = ([full_shape(w) for path in paths for w in modules[path].parameters()] for paths in selection.stack.layers)
    widths = [sum(sum(shape[-2:]) for shape in layer if len(shape) > 1) for layer in shapes]
    crossed = widths if selection.trainable_upstream else widths[selection.n :]
    config = text_config(model)
    kept = len(crossed) * getattr(config, "hidden_size", 0) if all(step.checkpointed) else sum(crossed)
    activations = tokens * item_size * (kept + max(widths))
    logits = tokens * getattr(config, "vocab_size", 0) * (item_size + 8) * (not step.fused_loss)
    return Peak(activations + logits, activations, logits)
