"""One sweep: several micro-batches go forward a layer at a time, and later backward a layer at a time.

Forward builds no graph, and parks each layer's inputs on the host. Backward computes each layer again from those, as
gradient checkpointing does, and with the random state that forward had, so that dropout draws the same masks.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ..models.tree import hidden_state, needs_gradient
from ..storage.held_weights import HeldWeights
from ..storage.parking import Parked, Parking
from .calls import DecoderCall
from .layer_chain import HIDDEN, LayerCall, LayerChain, PostponedBatch, UnsafeCall
from .random_state import RandomState, generators_kept, seeded
from .router_logits import Router, collecting
from .run_ahead import Forward


@dataclass(eq=False)
class SweptBatch:
    """One micro-batch in a sweep. Its dicts are keyed by a layer's index; the depth stands for "after the last"."""

    call: DecoderCall
    seed: int
    calls: dict[int, LayerCall]  # with their tensors parked, and HIDDEN for the hidden state
    inputs: dict[int, Parked]
    random_states: dict[int, RandomState]  # as each layer began
    router_logits: dict[Router, Parked] = field(default_factory=dict)
    # The gradients that have arrived: of the input of the lowest layer that backward has passed, and of router logits.
    gradient: Parked | None = None
    router_gradients: dict[Router, Parked] = field(default_factory=dict)

    @property
    def has_gradient(self) -> bool:
        return self.gradient is not None or bool(self.router_gradients)


class Sweep:
    """Micro-batches that share one copy of each streamed layer for forward, and one for backward.

    Make it inside the decoder's call, where autocast is as the layers need it.
    """

    def __init__(
        self, chain: LayerChain, held: HeldWeights, parking: Parking, routers: list[Router], start: int
    ) -> None:
        """It begins at the layer with the index `start`."""
        self.chain, self.held, self.parking, self.routers, self.start = chain, held, parking, routers, start
        self.depth = len(chain.layers)
        self.batches: list[SweptBatch] = []
        self._device = held.device
        self._builds_graph = torch.is_grad_enabled()
        self._is_autocast_on = torch.is_autocast_enabled(self._device.type)
        self._autocast_dtype = torch.get_autocast_dtype(self._device.type)
        self._do_embeddings_train = False

    @property
    def first_crossed(self) -> int:
        """The lowest layer that backward has to pass through, or the depth if there is none."""
        if not self._builds_graph:
            return self.depth
        return self.start if self._do_embeddings_train else max(self.start, self.chain.first_crossed())

    def add(self, forward: Forward, call: DecoderCall, seed: int) -> SweptBatch:
        """Embed a micro-batch with the decoder's `forward`, and park what each layer is to be given."""
        with seeded(seed, self._device), self.chain.without_checkpointing():
            postponed = self.chain.postpone(forward, call.inputs, self.start)
            random_state = RandomState.now(self._device)
        _check_only_hidden_state_needs_gradient(postponed)
        self._do_embeddings_train |= postponed.hidden.requires_grad
        calls = dict(enumerate(self.parking.park_all(postponed.calls), self.start))
        inputs = {self.start: self.parking.park(postponed.hidden)}
        self.batches.append(SweptBatch(call, seed, calls, inputs, {self.start: random_state}))
        return self.batches[-1]

    # Forward

    def run_forward(self) -> None:
        """Pass all the batches through each layer in turn."""
        tokens = sum(batch.call.ids.numel() for batch in self.batches)
        first_crossed = self.first_crossed
        with self._computing_layers(), torch.no_grad(), self._autocast():
            for index in range(self.start, self.depth):
                arguments = [(batch.calls[index], batch.inputs[index]) for batch in self.batches]
                fetched = self.parking.fetch_each(arguments)
                with self.held.lend(self.chain.layers[index], tokens):
                    for batch in self.batches:
                        self._forward_through(index, batch, next(fetched), keeps_input=index >= first_crossed)

    def _forward_through(self, index: int, batch: SweptBatch, fetched: Any, keeps_input: bool) -> None:
        """Run one layer on one batch, and park its results."""
        call, hidden = fetched
        output, router_logits = self._run_layer(index, batch, call, hidden)
        batch.random_states[index + 1] = RandomState.now(self._device)
        unneeded = None if keeps_input else batch.inputs.pop(index)
        batch.inputs[index + 1] = self.parking.park(output, reusing=unneeded)
        batch.router_logits |= self.parking.park_all(router_logits)

    def _run_layer(
        self, index: int, batch: SweptBatch, call: LayerCall, hidden: torch.Tensor
    ) -> tuple[torch.Tensor, dict[Router, torch.Tensor]]:
        """Return a layer's hidden state and its routers' logits."""
        batch.random_states[index].restore()
        with collecting([router for router in self.routers if router.layer == index]) as router_logits:
            output = hidden_state(call.replacing(HIDDEN, hidden).run())
        assert output is not None
        return output, router_logits

    # Backward

    def run_backward(self, forward: Forward) -> None:
        """Pass the gradients that have arrived down through the layers, and add to the weights' own.

        `forward` is the decoder's, with which embeddings that train are computed again.
        """
        batches = [batch for batch in self.batches if batch.has_gradient]
        if not batches:
            return
        first_crossed = self.first_crossed
        with self._computing_layers(), torch.enable_grad():
            for index in reversed(range(first_crossed, self.depth)):
                passes_gradient_on = index > first_crossed or self._do_embeddings_train
                fetched = self.parking.fetch_each([_needed_in_backward(index, batch) for batch in batches])
                with self.held.lend_for_backward(self.chain.layers[index]):
                    for batch in batches:
                        self._backward_through(index, batch, next(fetched), passes_gradient_on)
            if self._do_embeddings_train:
                for batch in batches:
                    self._backward_through_embeddings(forward, batch)

    def _backward_through(self, index: int, batch: SweptBatch, fetched: Any, passes_gradient_on: bool) -> None:
        """Compute one layer again for one batch, run its backward, and park its input's gradient."""
        call, hidden, gradient, router_gradients = fetched
        hidden.requires_grad_(passes_gradient_on)
        with self._autocast():
            output, router_logits = self._run_layer(index, batch, call, hidden)
        pairs = [(router_logits[router], router_gradients[router]) for router in router_gradients]
        _backward([(output, gradient), *pairs])
        batch.gradient = None
        if hidden.grad is not None:
            batch.gradient = self.parking.park(hidden.grad, reusing=batch.inputs[index])

    def _backward_through_embeddings(self, forward: Forward, batch: SweptBatch) -> None:
        with seeded(batch.seed, self._device), self._autocast():
            embedded = self.chain.first_input(forward, batch.call.inputs)
        _backward([(embedded, self.parking.fetch(batch.gradient))])

    @contextmanager
    def _computing_layers(self) -> Iterator[None]:
        """A context in which each layer runs plainly, and the run's random generators are left alone."""
        with generators_kept(self._device), self.chain.without_checkpointing():
            yield

    def _autocast(self) -> AbstractContextManager[Any]:
        """Autocast as it was in the decoder's call."""
        # Its cache would keep a cast of every trainable weight, and one made without a graph passes no gradient.
        return torch.autocast(self._device.type, self._autocast_dtype, self._is_autocast_on, cache_enabled=False)


def _check_only_hidden_state_needs_gradient(postponed: PostponedBatch) -> None:
    for call in postponed.calls:
        if needs_gradient((call.args, call.kwargs)):
            raise UnsafeCall("the layers are given more than their hidden state that needs a gradient")


def _needed_in_backward(index: int, batch: SweptBatch) -> tuple[object, ...]:
    """A layer's call and input, and the gradients of its output and of its routers' logits, all still parked."""
    router_gradients = {router: found for router, found in batch.router_gradients.items() if router.layer == index}
    return batch.calls[index], batch.inputs[index], batch.gradient, router_gradients


def _backward(pairs: list[tuple[torch.Tensor, torch.Tensor | None]]) -> None:
    """Run backward from each tensor with its gradient, leaving out those that have none or lead to nothing."""
    usable = [(tensor, gradient) for tensor, gradient in pairs if gradient is not None and tensor.requires_grad]
    if usable:
        torch.autograd.backward([tensor for tensor, _ in usable], [gradient for _, gradient in usable])
