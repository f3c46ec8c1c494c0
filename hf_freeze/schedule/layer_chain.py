"""A model's first layers as one function of the tokens: which modules they are, and how to skip or postpone them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..freezing.stack import Stack
from ..models.patching import replaced
from ..models.torch_internals import around_call, write_count
from ..models.tree import ancestor_paths, hidden_state, is_kv_cache, is_within, modules_by_path, tensors_in, trains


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


HIDDEN = object()  # stands for the hidden state among the arguments of a postponed call
Interceptor = Callable[[int, LayerCall], Any]  # answers a call of the layer with this index, in the layer's place


@dataclass
class PostponedBatch:
    """One batch's calls of a chain's layers, to be made later. Each has its own: masks differ by kind of layer."""

    hidden: torch.Tensor  # the input of the layer that is next
    calls: list[LayerCall]  # each with HIDDEN in place of its hidden state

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
        output = hidden_state(self.calls[index].replacing(HIDDEN, self.hidden).run())
        assert output is not None
        self.hidden = output


class _StopDecoder(Exception):
    """Ends a call of the decoder that was made only to see what the layers are given."""


class LayerChain:
    """A model's first `count` layers, and what feeds them. Until `undo` closes, each layer's calls can be intercepted.

    The prefix is one such chain. A sweep takes the chain of all the layers.
    """

    def __init__(self, model: nn.Module, stack: Stack, count: int, undo: ExitStack) -> None:
        modules = modules_by_path(model)
        self.layers = list(modules[stack.path].children())[:count]
        self.parent = modules[ancestor_paths(stack.path)[-1]]  # of the list of layers
        self.decoder = _innermost_taking_tokens([modules[path] for path in ancestor_paths(stack.path)])
        self._input_names = list(inspect.signature(self.decoder.forward).parameters)
        self._roots = _root_modules(modules, stack, count)
        inside_layers = [module for layer in self.layers for module in layer.modules()]
        self._checkpointing = [module for module in inside_layers if hasattr(module, "gradient_checkpointing")]
        # For each layer in training and in evaluation, the length of the tuple that it returns, or None for a tensor.
        self._output_lengths: dict[tuple[bool, int], int | None] = {}
        self._interceptor: Interceptor | None = None
        for index, layer in enumerate(self.layers):
            undo.enter_context(around_call(layer, partial(self._call_layer, index)))

    def inputs_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call of the decoder, all by name."""
        return dict(zip(self._input_names, args, strict=False)) | kwargs

    def modules(self) -> list[nn.Module]:
        """Every module that takes part in computing the chain."""
        return [module for root in self._roots for module in root.modules()]

    def first_crossed(self) -> int:
        """The lowest layer that backward passes through at present, or the number of layers if there is none."""
        if any(trains(root) for root in self._roots if root not in self.layers):
            return 0
        return next((index for index, layer in enumerate(self.layers) if trains(layer)), len(self.layers))

    def weights(self) -> list[nn.Parameter]:
        return [weight for root in self._roots for weight in root.parameters()]

    def tensors(self) -> list[torch.Tensor]:
        """Every weight and buffer that takes part in computing the chain."""
        tensors = []
        for root in self._roots:
            tensors += [*root.parameters(), *root.buffers()]
        return [*tensors, *self.parent.buffers(recurse=False)]

    def intercepted(self, interceptor: Interceptor) -> AbstractContextManager[None]:
        """A context in which the interceptor answers each call of a layer."""
        return replaced(self, "_interceptor", interceptor)

    @contextmanager
    def without_checkpointing(self) -> Iterator[None]:
        """A context in which no layer checkpoints itself."""
        with ExitStack() as undo:
            for module in self._checkpointing:
                undo.enter_context(replaced(module, "gradient_checkpointing", False))
            yield

    def _call_layer(self, index: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wraps every call of a layer: give it to the interceptor if one is set, or else run the layer."""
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

    def skipped(self, output: torch.Tensor, then: Callable[[], None] | None = None) -> AbstractContextManager[None]:
        """A context in which the layers compute nothing. The last one returns `output`, and calls `then`."""

        def skip(index: int, call: LayerCall) -> object:
            hidden = call.hidden
            if index == len(self.layers) - 1:
                hidden = output.to(hidden.device, non_blocking=True, copy=True)  # a later layer may write to it
                if then:
                    then()
            return self._as_output(index, hidden)

        return self.intercepted(skip)

    def postpone(self, forward: Callable[..., Any], inputs: dict[str, Any], start: int = 0) -> PostponedBatch:
        """Run the decoder's `forward` with layers that only note how they are called.

        The layers before `start` run as usual, and the batch has no calls for them.
        """
        batch: PostponedBatch | None = None
        writes_at_start = 0

        def note(index: int, call: LayerCall) -> object:
            nonlocal batch, writes_at_start
            if index < start:
                return call.run()
            hidden = call.hidden
            if batch is None:
                batch, writes_at_start = PostponedBatch(hidden, calls=[]), write_count(hidden)
            is_handed_straight_on = hidden is batch.hidden and write_count(hidden) == writes_at_start
            if index != start + len(batch.calls) or not is_handed_straight_on:
                raise UnsafeCall("the model computes something between its layers")
            # A key-value cache would grow by every layer of every postponed batch.
            batch.calls.append(call.without_kv_cache().replacing(hidden, HIDDEN))
            # Whoever runs the layers before `start` needs the call to return.
            if index == len(self.layers) - 1 and not start:
                raise _StopDecoder
            return self._as_output(index, hidden)

        with self.intercepted(note), suppress(_StopDecoder):
            forward(**inputs)
        if batch is None or start + len(batch.calls) != len(self.layers):
            raise UnsafeCall("the model leaves out some of its layers")
        return batch

    def first_input(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> torch.Tensor:
        """Run the decoder's `forward` as far as the first layer, and return the hidden state that this is given."""
        given = []

        def stop(_index: int, call: LayerCall) -> None:
            given.append(call.hidden)
            raise _StopDecoder

        with self.intercepted(stop), suppress(_StopDecoder):
            forward(**inputs)
        return given[0]


def _innermost_taking_tokens(ancestors: list[nn.Module]) -> nn.Module:
    """Of the layers' ancestors, from the root down, the last whose forward takes input_ids; or else the last of all."""
    for module in reversed(ancestors):
        if "input_ids" in inspect.signature(module.forward).parameters:
            return module
    return ancestors[-1]


def _root_modules(modules: dict[str, nn.Module], stack: Stack, count: int) -> list[nn.Module]:
    """The modules in which a chain is computed: what feeds the layers, the layers, and their helpers."""
    paths = list(stack.feeders)
    for of_layer in stack.layers[:count]:
        paths += of_layer
    roots = [modules[path] for path in paths if path in modules]

    # A helper, such as the rotary embedding, lies beside the layers and has buffers but no weights.
    parent_path = ancestor_paths(stack.path)[-1]
    for path, module in modules.items():
        is_beside = is_within(path, parent_path) and not is_within(path, stack.path)
        if is_beside and list(module.buffers()) and not list(module.parameters()):
            roots.append(module)
    return roots
