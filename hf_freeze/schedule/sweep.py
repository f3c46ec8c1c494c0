"""One sweep: several batches go forward a layer at a time, and perhaps later backward a layer at a time.

Forward builds no graph, and each layer's inputs wait on the host. Backward computes each layer again from those, as
gradient checkpointing does, and with the random state that forward had, so that dropout draws the same masks.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import send_to_device

from ..models.expert_kernels import kernel_of_training
from ..models.tree import hidden_state, needs_gradient
from ..storage.streamer import Streamer
from ..storage.waiting_tensors import Space, Waiting, WaitingRoom
from .calls import DecoderCall
from .control import ControlPass
from .layer_chain import HIDDEN, Forward, LayerCall, LayerChain, UnsafeCall
from .random_state import RandomState, seeded
from .router_logits import Router, collecting
from .sweep_sizes import FETCHED_AHEAD


@dataclass(eq=False)
class SweptBatch:
    """One batch in a sweep. Its dicts are keyed by a layer's index; the depth stands for "after the last"."""

    call: DecoderCall
    seed: int
    layers: range  # that it passes through
    space: Space
    keeps: set[int] = field(default_factory=set)  # the inputs that are wanted afterwards, besides those for backward
    inputs: dict[int, Waiting] = field(default_factory=dict)
    arguments: list[tuple[Any, Any]] = field(default_factory=list)  # of each layer, with HIDDEN for the hidden state
    random_states: dict[int, RandomState] = field(default_factory=dict)  # as each layer began
    router_logits: dict[Router, Waiting] = field(default_factory=dict)
    is_from_cache: bool = False  # its first input is
    # The gradients that have arrived: of the input of the lowest layer that backward has passed, and of router logits.
    gradient: Waiting | None = None
    router_gradients: dict[Router, Waiting] = field(default_factory=dict)


Visit = tuple[int, list[SweptBatch]]  # a layer's index, and the batches that pass through it


class Sweep:
    """Batches that share one copy of each streamed layer for forward, and one for backward.

    Make it inside the decoder's call, where autocast is as the layers need it.
    """

    def __init__(
        self, chain: LayerChain, streamer: Streamer, room: WaitingRoom, control: ControlPass, forward: Forward
    ) -> None:
        """`forward` is the decoder's."""
        self.chain, self.streamer, self.room, self.control, self.forward = chain, streamer, room, control, forward
        self.batches: list[SweptBatch] = []
        self.depth = len(chain.layers)
        self._device = streamer.link.device
        self._is_autocast_on = torch.is_autocast_enabled(self._device.type)
        self._autocast_dtype = torch.get_autocast_dtype(self._device.type)
        self._do_embeddings_train = False
        self._first_crossed = self.depth  # the lowest layer that backward has to pass through
        self._space_used: dict[int, int] = {}  # by the batches that go back, after each layer

    # Forward

    def run_forward(self, batches: list[SweptBatch], going_back: Sequence[SweptBatch]) -> None:
        """Pass all the batches through each layer in turn. Those `going_back` keep what their backward needs."""
        self.batches = batches
        visits = [(index, [batch for batch in batches if index in batch.layers]) for index in range(self.depth)]
        self.streamer.expect([self.chain.layers[index] for index, passing in visits if passing])
        for batch in batches:
            self._embed(batch)
        if going_back:
            self._first_crossed = 0 if self._do_embeddings_train else self.chain.first_crossed()
        for batch in going_back:
            batch.keeps.update(range(self._first_crossed, self.depth))
        afterwards = range(self.depth - 1, self._first_crossed - 1, -1)
        with torch.no_grad(), self._autocast():
            self._walk(visits, afterwards, _needed_in_forward, self._forward_through)

    def _embed(self, batch: SweptBatch) -> None:
        """Have what each layer is to be given for this batch wait. Its first input may be there already."""
        inputs = send_to_device(batch.call.inputs, self._device)
        with seeded(batch.seed, self._device), self.chain.without_checkpointing():
            hidden, arguments = self.chain.postpone(self.forward, inputs, self.control.forms[: batch.layers.stop])
            batch.random_states[batch.layers.start] = RandomState.now(self._device)
        if needs_gradient(arguments):
            raise UnsafeCall("the layers are given more than their hidden state that needs a gradient")
        self._do_embeddings_train |= hidden.requires_grad
        if batch.layers.start:
            batch.arguments = self.room.put(arguments, batch.space)
        else:
            batch.inputs[0], batch.arguments = self.room.put((hidden, arguments), batch.space)

    def _forward_through(self, index: int, batch: SweptBatch, fetched: Any) -> None:
        with kernel_of_training(self.control.expert_configs if index >= self._first_crossed else []):
            output, router_logits = self._run_layer(index, batch, *fetched)
        batch.random_states[index + 1] = RandomState.now(self._device)
        unneeded = None
        if index not in batch.keeps:
            unneeded = batch.inputs.pop(index)
            del batch.random_states[index]
        batch.inputs[index + 1], router_logits = self.room.put((output, router_logits), batch.space, unneeded)
        batch.router_logits |= router_logits
        self._space_used[index] = self.batches[0].space.used

    def _run_layer(
        self, index: int, batch: SweptBatch, arguments: tuple[Any, Any], hidden: torch.Tensor
    ) -> tuple[torch.Tensor, dict[Router, Any]]:
        """Return a layer's hidden state and its routers' logits."""
        batch.random_states[index].restore()
        with collecting([router for router in self.control.routers if router and router.layer == index]) as logits:
            output = hidden_state(LayerCall(self.chain.layers[index], *arguments).replacing(HIDDEN, hidden).run())
        assert output is not None
        return output, logits

    # Backward

    def run_backward(self) -> None:
        """Pass the gradients that have arrived down through the layers, and add to the weights' own."""
        batches = [batch for batch in self.batches if batch.gradient or batch.router_gradients]
        crossed = range(self._first_crossed, self.depth)

        def backward_through(index: int, batch: SweptBatch, fetched: Any) -> None:
            """Compute one layer again for one batch, run its backward, and have its input's gradient wait."""
            arguments, hidden, gradient, router_gradients = fetched
            hidden.requires_grad_(index > self._first_crossed or self._do_embeddings_train)
            with self._autocast(), self.control.needless_products.skipped_in(self.chain.layers[index]) as results:
                output, router_logits = self._run_layer(index, batch, arguments, hidden)
                results += [output, *router_logits.values()]
            pairs = [(router_logits[router], router_gradients[router]) for router in router_gradients]
            _backward([(output, gradient), *pairs])
            batch.gradient = self.room.put(hidden.grad, batch.space, reusing=batch.inputs[index])
            if batch is batches[-1] and index - 1 in self._space_used:  # all that lies above its input is done with
                spare = self._space_used[index - 1], self._space_used[self.depth - 1]
                self.room.spare_room.offer(batch.space.buffer, *spare)

        # The last two layers are the first that the next step needs, unless the optimizer is to change them.
        afterwards = () if self.streamer.trained else crossed
        visits = [(index, batches) for index in reversed(crossed)]
        with torch.enable_grad():
            self._walk(visits, afterwards, _needed_in_backward, backward_through)
            self.streamer.gradients.finish()
            for batch in batches if self._do_embeddings_train else ():
                self._backward_through_embeddings(batch)
        self.streamer.doubt_copies()

    def _backward_through_embeddings(self, batch: SweptBatch) -> None:
        inputs = send_to_device(batch.call.inputs, self._device)
        with seeded(batch.seed, self._device), self._autocast(), self.chain.without_checkpointing():
            embedded, _ = self.chain.postpone(self.forward, inputs, self.control.forms[:1])
        _backward([(embedded, self.room.fetch(batch.gradient)())])

    # Either way

    def _walk(
        self,
        visits: list[Visit],
        afterwards: Sequence[int],
        needed: Callable[[int, SweptBatch], Any],
        compute: Callable[[int, SweptBatch, Any], None],
    ) -> None:
        """Lend each visit's layer, and call `compute` for each of its batches with what is `needed` on the device.

        `afterwards` are the layers that will be lent next.
        """
        visits = [(index, batches) for index, batches in visits if batches]
        if not visits:
            return
        if self.streamer.is_tight:
            afterwards = ()
        layers = [self.chain.layers[index] for index in (*(index for index, _ in visits), *afterwards)]
        fetched = self._fetched_ahead([(index, batch) for index, batches in visits for batch in batches], needed)
        with RandomState.now(self._device), self.chain.without_checkpointing():
            for place, (index, batches) in enumerate(visits):
                with self.streamer.lend(layers[place], layers[place + 1 :], sums_gradients=torch.is_grad_enabled()):
                    for done, batch in enumerate(batches):
                        compute(index, batch, next(fetched))
                        self.streamer.copy_ahead(parts=len(batches) - done)
        self.streamer.expect(layers[len(visits) :])

    def _fetched_ahead(self, turns: list[tuple[int, SweptBatch]], needed: Callable[..., Any]) -> Iterator[Any]:
        """Yield what each turn needs. A few more are on their way meanwhile, as far as they have been computed."""
        under_way: deque[tuple[SweptBatch, Callable[[], Any]]] = deque()
        asked = 0
        while under_way or asked < len(turns):
            for index, batch in turns[asked : asked + 1 + FETCHED_AHEAD - len(under_way)]:
                if any(batch is earlier for earlier, _ in under_way):
                    break
                under_way.append((batch, self.room.fetch(needed(index, batch))))
                asked += 1
            yield under_way.popleft()[1]()

    def _autocast(self) -> AbstractContextManager[Any]:
        """Autocast as it was in the decoder's call."""
        # Its cache would keep a cast of every trainable weight, and one made without a graph passes no gradient.
        return torch.autocast(self._device.type, self._autocast_dtype, self._is_autocast_on, cache_enabled=False)


def _needed_in_forward(index: int, batch: SweptBatch) -> tuple[object, ...]:
    return batch.arguments[index], batch.inputs[index]


def _needed_in_backward(index: int, batch: SweptBatch) -> tuple[object, ...]:
    """A layer's arguments and input, and the gradients of its output and of its routers' logits."""
    router_gradients = {router: found for router, found in batch.router_gradients.items() if router.layer == index}
    return batch.arguments[index], batch.inputs[index], batch.gradient, router_gradients


def _backward(pairs: list[tuple[torch.Tensor, torch.Tensor | None]]) -> None:
    """Run backward from each tensor with its gradient, leaving out those that have none or lead to nothing."""
    usable = [(tensor, gradient) for tensor, gradient in pairs if gradient is not None and tensor.requires_grad]
    if usable:
        torch.autograd.backward([tensor for tensor, _ in usable], [gradient for _, gradient in usable])
