"""The frozen layers as one function of the tokens: which modules they are, and how to skip or postpone them."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..freezing.selection import Selection
from ..models.patching import replaced
from ..models.torch_internals import around_call, write_count
from ..models.tree import ancestor_paths, hidden_state, is_kv_cache, is_within, modules_by_path, tensors_in, text_config
from ..text import some


class UnsafeCall(Exception):
    """A call for which the layers must simply run. The text completes "batches where ..."."""


class LayerCall(NamedTuple):
    """One call of a layer, which can be made now or later."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> torch.Tensor:
        """The hidden state among the arguments."""
        first = self.args[0] if self.args else None
        if isinstance(first, torch.Tensor) and first.is_floating_point():
            return first  # the usual case, and far quicker than the search
        hidden = hidden_state((self.args, self.kwargs))
        assert hidden is not None
        return hidden

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def replacing(self, old: object, new: object) -> "LayerCall":
        """The same call with `new` wherever `old` is an argument."""
        args = tuple(new if value is old else value for value in self.args)
        kwargs = {name: new if value is old else value for name, value in self.kwargs.items()}
        return LayerCall(self.function, args, kwargs)

    def without_kv_cache(self) -> "LayerCall":
        """The same call with None for its key-value cache, so that running it does not add to that."""
        for value in (*self.args, *self.kwargs.values()):
            if is_kv_cache(value):
                return self.replacing(value, None)
        return self


_HIDDEN = object()
Interceptor = Callable[[int, LayerCall], Any]  # answers a call of the layer with this index, in the layer's place


@dataclass
class PostponedBatch:
    """One batch's calls of the prefix's layers, to be made later. Each has its own: masks differ by kind of layer."""

    hidden: torch.Tensor  # the input of the layer that is next
    calls: list[LayerCall]  # each with _HIDDEN in place of its hidden state

    @property
    def tokens(self) -> int:
        return self.hidden.shape[:-1].numel()

    @property
    def n_bytes(self) -> int:
        """What it takes on the device while it passes through the layers."""
        arguments = {}  # by identity, since most layers are given the same masks and positions
        for call in self.calls:
            for value in (*call.args, *call.kwargs.values()):
                arguments[id(value)] = value
        return sum(tensor.nbytes for tensor in {self.hidden, *tensors_in(list(arguments.values()))})

    def run_layer(self, index: int) -> None:
        output = hidden_state(self.calls[index].replacing(_HIDDEN, self.hidden).run())
        assert output is not None
        self.hidden = output


class _ReachedLastLayer(Exception):
    """Ends a call of the decoder that was made only to see what the prefix's layers are given."""


def why_impure(model: nn.Module, selection: Selection) -> str | None:
    """Why this model's prefix is no function of one sample's tokens alone, or None if its structure allows that."""
    config = text_config(modules_by_path(model)[selection.stack.model_path])
    rope = str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
    if not selection.n:
        return "the first layer trains" if selection.freezes_input else "no layer is frozen"
    if selection.trainable_upstream:
        return f"{some(selection.trainable_upstream, 1)} trains upstream of the boundary"
    if len(selection.stack.layers[0]) > 1:
        return "a layer of this model is several modules"
    if getattr(config, "num_kv_shared_layers", 0):
        return "later layers reuse the keys and values of earlier ones"
    if "dynamic" in rope or "longrope" in rope or getattr(config, "use_dynamic_ntk", False):
        return "the rotary embedding depends on the longest sample in the batch"
    return None


class Prefix:
    """A model's prefix. Until `undo` closes, each call of one of its layers can be intercepted."""

    def __init__(self, model: nn.Module, selection: Selection, undo: ExitStack) -> None:
        modules, stack = modules_by_path(model), selection.stack
        self.layers = list(modules[stack.path].children())[: selection.n]
        self.parent = modules[ancestor_paths(stack.path)[-1]]  # of the list of layers
        self.decoder = _innermost_taking_tokens([modules[path] for path in ancestor_paths(stack.path)])
        self.input_names = list(inspect.signature(self.decoder.forward).parameters)
        self._roots = _root_modules(modules, selection)
        # For each layer in training and in evaluation, the length of the tuple that it returns, or None for a tensor.
        self._output_lengths: dict[tuple[bool, int], int | None] = {}
        self._interceptor: Interceptor | None = None
        for index, layer in enumerate(self.layers):
            undo.enter_context(around_call(layer, partial(self._call_layer, index)))

    def modules(self) -> list[nn.Module]:
        """Every module that takes part in computing the prefix."""
        return [module for root in self._roots for module in root.modules()]

    def weights(self) -> list[nn.Parameter]:
        return [weight for root in self._roots for weight in root.parameters()]

    def tensors(self) -> list[torch.Tensor]:
        """Every weight and buffer that takes part in computing the prefix."""
        tensors = []
        for root in self._roots:
            tensors += [*root.parameters(), *root.buffers()]
        return [*tensors, *self.parent.buffers(recurse=False)]

    def intercepted(self, interceptor: Interceptor) -> AbstractContextManager[None]:
        """A context in which the interceptor answers each call of a layer."""
        return replaced(self, "_interceptor", interceptor)

    def _call_layer(self, index: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wraps every call of a prefix layer: give it to the interceptor if one is set, or else run the layer."""
        if self._interceptor is None:
            return call(*args, **kwargs)
        return self._interceptor(index, LayerCall(call, args, kwargs))

    def note_output(self, index: int, output: object) -> None:
        """Learn from a real result whether this layer returns a tensor or a tuple."""
        length = len(output) if isinstance(output, tuple | list) else None
        self._output_lengths[self.decoder.training, index] = length

    def _as_output(self, index: int, hidden: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor | None, ...]:
        """A hidden state in the form in which this layer returns one."""
        length = self._output_lengths[self.decoder.training, index]
        if length is None:
            return hidden
        return (hidden, *[None] * (length - 1))

    def skipped(self, output: torch.Tensor) -> AbstractContextManager[None]:
        """A context in which the layers compute nothing, and the last one returns `output`."""

        def skip(index: int, call: LayerCall) -> object:
            hidden = call.hidden
            if index == len(self.layers) - 1:
                hidden = output.to(hidden.device, non_blocking=True, copy=True)  # a later layer may write to it
            return self._as_output(index, hidden)

        return self.intercepted(skip)

    def postpone(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> PostponedBatch:
        """Run the decoder's `forward` as far as the prefix's end, with layers that only note how they are called."""
        batch: PostponedBatch | None = None
        writes_at_start = 0

        def note(index: int, call: LayerCall) -> object:
            nonlocal batch, writes_at_start
            hidden = call.hidden
            if batch is None:
                batch, writes_at_start = PostponedBatch(hidden, calls=[]), write_count(hidden)
            is_handed_straight_on = hidden is batch.hidden and write_count(hidden) == writes_at_start
            if index != len(batch.calls) or not is_handed_straight_on:
                raise UnsafeCall("the model computes something between its layers")
            # A key-value cache would grow by every layer of every postponed batch.
            batch.calls.append(call.without_kv_cache().replacing(hidden, _HIDDEN))
            if index == len(self.layers) - 1:
                raise _ReachedLastLayer
            return self._as_output(index, hidden)

        with self.intercepted(note), suppress(_ReachedLastLayer):
            forward(**inputs)
        assert batch is not None
        return batch


def _innermost_taking_tokens(ancestors: list[nn.Module]) -> nn.Module:
    """Of the layers' ancestors, from the root down, the last whose forward takes input_ids; or else the last of all."""
    for module in reversed(ancestors):
        if "input_ids" in inspect.signature(module.forward).parameters:
            return module
    return ancestors[-1]


def _root_modules(modules: dict[str, nn.Module], selection: Selection) -> list[nn.Module]:
    """The modules in which the prefix is computed: what feeds the layers, the layers, and their helpers."""
    stack = selection.stack
    paths = list(stack.feeders)
    for of_layer in stack.layers[: selection.n]:
        paths += of_layer
    roots = [modules[path] for path in paths if path in modules]

    # A helper, such as the rotary embedding, lies beside the layers and has buffers but no weights.
    parent_path = ancestor_paths(stack.path)[-1]
    for path, module in modules.items():
        is_beside = is_within(path, parent_path) and not is_within(path, stack.path)
        if is_beside and list(module.buffers()) and not list(module.parameters()):
            roots.append(module)
    return roots
