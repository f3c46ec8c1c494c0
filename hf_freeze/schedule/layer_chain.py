"""A model's first layers as one function of the tokens: which modules they are, and how to skip or postpone them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..freezing.stack import Stack
from ..models.patching import replaced
from ..models.torch_internals import around_call, write_count
from ..models.tree import ancestor_paths, hidden_state, is_kv_cache, is_within, links_to, modules_by_path, trains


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
Forward = Callable[..., Any]  # the decoder's
Interceptor = Callable[[int, LayerCall], Any]  # answers a call of the layer with this index, in the layer's place
OutputForm = int | None  # the length of the tuple that a layer returns, or None for a tensor
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StopDecoder(Exception):
    """Ends a call of the decoder that was made only to see what some layers are given, or what they do."""


class LayerChain:
    """A model's first `count` layers, and what feeds them. The prefix is one such chain, and all the layers another."""

    def __init__(self, model: nn.Module, stack: Stack, count: int) -> None:
        self.stack = stack
        modules = modules_by_path(model)
        self._list = modules[stack.path]
        self._all_layers = list(self._list.children())
        self.layers = self._all_layers[:count]
        self.parent = modules[ancestor_paths(stack.path)[-1]]  # of the list of layers
        self.decoder = _innermost_taking_tokens([modules[path] for path in ancestor_paths(stack.path)])
        self._input_names = list(inspect.signature(self.decoder.forward).parameters)
        self._roots = _root_modules(modules, stack, count)
        self._links = links_to({self._list, *self._roots}, model)
        inside_layers = [module for layer in self.layers for module in layer.modules()]
        self._checkpointing = [module for module in inside_layers if hasattr(module, "gradient_checkpointing")]

    def check_structure(self) -> None:
        """Raise UnsafeCall unless the model still consists of the modules that this chain was made from."""
        are_linked = all(getattr(parent, name, None) is child for parent, name, child in self._links)
        if not are_linked or list(self._list.children()) != self._all_layers:
            raise UnsafeCall("a layer or an embedding has been replaced during the run")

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

    @contextmanager
    def intercepted(self, interceptor: Interceptor, count: int | None = None) -> Iterator[None]:
        """A context in which the interceptor answers each call of a layer, or of the first so many."""

        def intercept(index: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return interceptor(index, LayerCall(call, args, kwargs))

        with ExitStack() as undo:
            for index, layer in enumerate(self.layers[:count]):
                undo.enter_context(around_call(layer, partial(intercept, index)))
            yield

    @contextmanager
    def without_checkpointing(self) -> Iterator[None]:
        """A context in which no layer checkpoints itself."""
        with ExitStack() as undo:
            for module in self._checkpointing:
                undo.enter_context(replaced(module, "gradient_checkpointing", False))
            yield

    def skipped(
        self, output: torch.Tensor, forms: list[OutputForm], then: Callable[[], None] | None = None
    ) -> AbstractContextManager[None]:
        """A context in which the layers with these forms compute nothing. The last gives `output`, and calls `then`."""

        def skip(index: int, call: LayerCall) -> object:
            hidden = call.hidden
            if index == len(forms) - 1:
                hidden = output.to(hidden.device, non_blocking=True, copy=True)  # a later layer may write to it
                if then:
                    then()
            return _as_output(hidden, forms[index])

        return self.intercepted(skip, len(forms))

    def postpone(
        self, forward: Forward, inputs: dict[str, Any], forms: list[OutputForm]
    ) -> tuple[torch.Tensor, list[Arguments]]:
        """Run the decoder's `forward` through the layers with these forms, which only note how they are called.

        Returns the first one's hidden state, and each one's arguments with HIDDEN in the place of that.
        """
        first: list[tuple[torch.Tensor, int]] = []  # with its count of writes
        arguments: list[Arguments] = []

        def note(index: int, call: LayerCall) -> object:
            hidden = call.hidden
            first.append((hidden, write_count(hidden)))
            if index != len(arguments) or hidden is not first[0][0] or write_count(hidden) != first[0][1]:
                raise UnsafeCall("the model computes something between its layers")
            # A key-value cache would grow by every layer of every postponed batch.
            _, args, kwargs = call.without_kv_cache().replacing(hidden, HIDDEN)
            arguments.append((args, kwargs))
            if len(arguments) == len(forms):
                raise StopDecoder
            return _as_output(hidden, forms[index])

        with self.intercepted(note, len(forms)), suppress(StopDecoder):
            forward(**inputs)
        if len(arguments) != len(forms):
            raise UnsafeCall("the model leaves out some of its layers")
        return first[0][0], arguments


def _as_output(hidden: torch.Tensor, form: OutputForm) -> torch.Tensor | tuple[torch.Tensor | None, ...]:
    return hidden if form is None else (hidden, *[None] * (form - 1))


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
