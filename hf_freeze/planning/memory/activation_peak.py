"""The peak memory of one forward and backward pass, for any number of frozen layers.

Only a few layers are traced: one for each distinct `Role`. The traced step is cut into segments at the layer
boundaries, and the whole model's timeline is those segments laid end to end.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from ...engines.tensors import full_shape
from ...freezing.selection import Selection
from ...models.tree import is_within, join, modules_by_path, text_config
from ...schedule.sweep_sizes import STATES_IN_TRANSIT
from ...text import cause
from ..tracing.allocation_log import Event, TracedStep
from ..tracing.operations import Operations, Work

PACKED = torch.uint8  # stands for the dtype of a quantized weight
# The segments outside the layers. A layer's are ("forward", role) and ("backward", role).
BEFORE, HEAD, AFTER = "before the layers", "head and loss", "after the layers' backward"


@dataclass(frozen=True)
class Step:
    """The settings that decide what one micro-batch allocates."""

    batch_size: int
    seq_len: int
    autocast: torch.dtype | None
    recast_by_us: bool  # a weight that is not in its loaded dtype was cast by hf_freeze, and not by an engine
    checkpointed: tuple[bool, ...]  # for each layer; it repeats through the depth
    on_gpu: bool
    has_flash_attention: bool
    padded: bool
    fused_loss: str | None
    liger_layers: bool

    def checkpoints(self, layer: int) -> bool:
        """Whether this layer uses gradient checkpointing."""
        return self.checkpointed[layer % len(self.checkpointed)]

    def item_size(self, dtypes: dict[str, torch.dtype]) -> int:
        """The bytes of an activation's element, with weights of these dtypes."""
        first_dtype = next(iter(dtypes.values()))
        return 2 if self.autocast else max(2, first_dtype.itemsize)


@dataclass(frozen=True)
class Peak:
    """The most bytes that one forward and backward pass holds, beside the weights and optimizer state."""

    total: int  # activations, logits and this step's new gradients together
    activations: int
    logits: int


class Role(NamedTuple):
    """All that decides what a layer allocates. Layers with equal roles share one trace."""

    kind: Hashable  # its weights' shapes and dtypes, and whether it is checkpointed
    trainable: tuple[str, ...]  # names within the layer
    input_needs_gradient: bool
    is_first: bool


Trace = Callable[[nn.Module, Step, Selection, list[Role], dict[str, torch.dtype]], TracedStep]


def layer_roles(selection: Selection, kinds: list[Hashable]) -> list[Role]:
    """Return the role of each layer, given its kind."""
    stack = selection.stack
    trainable_by_layer: dict[str, list[str]] = defaultdict(list)
    for name in selection.trainable:
        if is_within(name, stack.path):
            layer_name, _, inner_name = name.removeprefix(f"{stack.path}.").partition(".")
            trainable_by_layer[join(stack.path, layer_name)].append(inner_name)

    roles = []
    input_needs_gradient = _trains_before_layers(selection)
    for index, (kind, paths) in enumerate(zip(kinds, stack.layers, strict=True)):
        trainable = tuple(trainable_by_layer[paths[0]])
        roles.append(Role(kind, trainable, input_needs_gradient, is_first=index == 0))
        if trainable:
            input_needs_gradient = True
    return roles


def _trains_before_layers(selection: Selection) -> bool:
    """Whether a module that feeds the first layer, such as the embeddings, trains."""
    stack = selection.stack
    # A weight that is outside the layers and runs before them still trains.
    if any(not is_within(name, stack.path) for name in selection.trainable_upstream):
        return True
    # With no layer frozen, any such module that is not wholly frozen counts as training.
    return selection.n == 0 and set(selection.frozen_feeders) != set(stack.feeders)


class Peaks:
    """Finds a step's peak by tracing, or by a rough formula once a trace has failed."""

    def __init__(self, model: nn.Module, trace: Trace | None) -> None:
        self.model = model
        self.trace = trace
        self.failure: str | None = None  # why tracing failed
        self._layer_shapes: list[dict[str, tuple[int, ...]]] = []
        self._traces: dict[Hashable, TracedStep] = {}

    @property
    def are_traced(self) -> bool:
        """Whether the peaks come from traces."""
        return self.trace is not None and self.failure is None

    def peak(self, step: Step, selection: Selection, dtypes: dict[str, torch.dtype], gradient_share: float) -> Peak:
        """Return the peak of a step that computes with weights of these dtypes.

        `gradient_share` is the share of each new gradient that stays allocated: 1 as a rule, less if it is sharded,
        and 0 if it is added to a gradient that exists already.
        """
        traced = self._traced(step, selection, dtypes)
        if traced is None:
            return rough_peak(self.model, selection, step, step.item_size(dtypes))
        trace, roles = traced
        return _peak_of_all_layers(trace.events, roles, gradient_share)

    def peak_in_sweep(self, step: Step, selection: Selection, dtypes: dict[str, torch.dtype]) -> Peak:
        """Return the peak, without gradients, of a step whose layers' inputs wait on the host."""
        hidden_size, item_size = getattr(text_config(self.model), "hidden_size", 0), step.item_size(dtypes)
        in_transit = STATES_IN_TRANSIT * step.batch_size * step.seq_len * hidden_size * item_size
        traced = self._traced(step, selection, dtypes)
        if traced is None:
            peak = rough_peak(self.model, selection, step, item_size, keeps_inputs=False)
            in_layer, logits = peak.activations, peak.logits
        else:
            usage: dict[Hashable, _Usage] = defaultdict(_Usage)
            for event in traced[0].events:
                usage[event.segment].add(event.n_bytes)
            logits = int(usage.pop(HEAD, _Usage()).highest)
            in_layer = int(max(segment.highest for segment in usage.values()))
        return Peak(in_transit + max(in_layer, logits), in_transit + in_layer, logits)

    def work(self, step: Step, selection: Selection, dtypes: dict[str, torch.dtype]) -> Work | None:
        """Return the operations of that same step, or None if it is not traced."""
        traced = self._traced(step, selection, dtypes)
        if traced is None:
            return None
        trace, roles = traced
        operations: dict[Hashable, Operations] = defaultdict(Counter, trace.operations)
        return Work(
            forward=[operations["forward", role] for role in roles],
            backward=[operations["backward", role] for role in roles],
            outside=operations[BEFORE] + operations[HEAD] + operations[AFTER],
        )

    def _traced(
        self, step: Step, selection: Selection, dtypes: dict[str, torch.dtype]
    ) -> tuple[TracedStep, list[Role]] | None:
        """Return the step's trace and each layer's role, or None once a trace has failed."""
        if not self.are_traced:
            return None
        try:
            roles = layer_roles(selection, self._layer_kinds(step, selection, dtypes))
            return self._cached_trace(step, selection, roles, dtypes), roles
        except Exception as error:
            self.failure = cause(error)
            return None

    def _layer_kinds(self, step: Step, selection: Selection, dtypes: dict[str, torch.dtype]) -> list[Hashable]:
        """Return for each layer its weights' shapes and dtypes, and whether it is checkpointed."""
        if not self._layer_shapes:
            self._layer_shapes = _weight_shapes_by_layer(self.model, selection)
        kinds: list[Hashable] = []
        for index, shapes in enumerate(self._layer_shapes):
            layer_dtypes = map(dtypes.get, shapes)
            kinds.append((*shapes.values(), *layer_dtypes, step.checkpoints(index)))
        return kinds

    def _cached_trace(
        self, step: Step, selection: Selection, roles: list[Role], dtypes: dict[str, torch.dtype]
    ) -> TracedStep:
        """Return the traced step, reusing a trace with the same roles and the same weights outside the layers."""
        assert self.trace is not None
        trainable = set(selection.trainable)
        layer_prefix = f"{selection.stack.path}."
        outside_layers = []
        for name, dtype in dtypes.items():
            if not name.startswith(layer_prefix):
                outside_layers.append((name in trainable, dtype))
        key = (step, frozenset(roles), tuple(outside_layers))
        if key not in self._traces:
            self._traces[key] = self.trace(self.model, step, selection, roles, dtypes)
        return self._traces[key]


def _weight_shapes_by_layer(model: nn.Module, selection: Selection) -> list[dict[str, tuple[int, ...]]]:
    modules = modules_by_path(model)
    layers = []
    for path, *_ in selection.stack.layers:
        layers.append({join(path, name): full_shape(weight) for name, weight in modules[path].named_parameters()})
    return layers


@dataclass
class _Usage:
    """The bytes in use over a stretch of time, counted from its start."""

    current: float = 0.0
    highest: float = 0.0

    def add(self, n_bytes: float) -> None:
        """Record an allocation, or a release if `n_bytes` is negative."""
        self.current += n_bytes
        self.highest = max(self.highest, self.current)


def _peak_of_all_layers(events: list[Event], roles: list[Role], gradient_share: float) -> Peak:
    """Find the whole model's peak by replaying each traced segment once for every layer that has its role."""
    forward = [("forward", role) for role in roles]
    backward = [("backward", role) for role in reversed(roles)]
    repeats: Counter[Hashable] = Counter(forward)

    # Each segment's usage is counted twice: without the finished gradients, and with them.
    without_gradients: dict[Hashable, _Usage] = defaultdict(_Usage)
    with_gradients: dict[Hashable, _Usage] = defaultdict(_Usage)
    for event in events:
        n_bytes = event.n_bytes
        if event.segment == HEAD:
            # What the head releases of a layer (its cache entry, autocast's copy of a weight), it releases of them all.
            n_bytes *= repeats.get(event.allocated_in, 1)
        kept_gradient = -n_bytes * gradient_share if event.is_finished_gradient else 0
        without_gradients[event.segment].add(n_bytes)
        with_gradients[event.segment].add(n_bytes + kept_gradient)

    level = level_with_gradients = 0.0
    total = activations = 0.0
    for segment in [BEFORE, *forward, HEAD, *backward, AFTER]:
        if segment not in without_gradients:
            continue
        total = max(total, level_with_gradients + with_gradients[segment].highest)
        if segment in (HEAD, AFTER):
            activations = max(activations, level)
        else:
            activations = max(activations, level + without_gradients[segment].highest)
        level += without_gradients[segment].current
        level_with_gradients += with_gradients[segment].current
    logits = without_gradients[HEAD].highest
    return Peak(int(total), int(activations), int(logits))


def rough_peak(model: nn.Module, selection: Selection, step: Step, item_size: int, keeps_inputs: bool = True) -> Peak:
    """Estimate the peak without a trace, as if each matrix kept its input and its output for every token."""
    modules = modules_by_path(model)
    config = text_config(model)
    tokens = step.batch_size * step.seq_len
    widths = [_elements_per_token(modules, paths) for paths in selection.stack.layers]
    widths_in_backward = widths if selection.trainable_upstream else widths[selection.n :]
    if all(step.checkpointed):
        kept_per_token = len(widths_in_backward) * getattr(config, "hidden_size", 0) if keeps_inputs else 0
    else:
        kept_per_token = sum(widths_in_backward)
    activations = tokens * item_size * (kept_per_token + max(widths))
    logits = 0
    if not step.fused_loss:
        logits = tokens * getattr(config, "vocab_size", 0) * (item_size + 8)  # with two fp32 copies for the loss
    return Peak(activations + logits, activations, logits)


def _elements_per_token(modules: dict[str, nn.Module], layer_paths: tuple[str, ...]) -> int:
    """Add up the input and output widths of one layer's matrices."""
    elements = 0
    for path in layer_paths:
        for weight in modules[path].parameters():
            shape = full_shape(weight)
            if len(shape) > 1:
                elements += shape[-2] + shape[-1]
    return elements
