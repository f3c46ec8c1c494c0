"""Streaming: a layer's weights stay on the host, and are lent to the device only while it computes.

To *lend* a layer is to copy its weights to the device and put the copies in its parameters' places, until the *loan*
ends. A layer is *crossed* if backward passes through it, as with a frozen base under a LoRA adapter that trains. Such a
layer is lent twice: for forward, and for backward, where gradient checkpointing computes it again.

A sweep lends a layer for many calls, and says which come next. Otherwise `streamed_model.route_through_streamer` sends
each call of a streamed layer to `run_layer`.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import nn

from ..models.lazy_weight import is_lazy, value_of
from ..models.torch_internals import after_backward, is_in_backward
from ..models.tree import hidden_state, is_kv_cache, modules_by_path, parameters_by_name, tensors_in
from ..models.weight_stamps import stamp_of
from . import link
from .copy_cost import CopyCost
from .host_gradients import HostGradients
from .host_layer import HostLayer
from .layer_copy import LayerCopy, Staging
from .pinning import Pinning
from .spare_room import SpareRoom
from .storage_plan import LAYERS_IN_TRANSIT, StreamPlan
from .stored_forms import find_sources, stored_tensors


class Streamer:
    """The streamed weights of one model. While one layer is lent, the next is being copied."""

    def __init__(self, pinning: Pinning) -> None:
        self.sources, self.pinning = pinning.sources, pinning
        self.layers: dict[nn.Module, HostLayer] = {}  # in the order of the forward pass
        self.embeddings: dict[nn.Module, HostLayer] = {}
        self.crossed: list[nn.Module] = []  # the layers that backward passes through, in its order
        self.trained: set[torch.Tensor] = set()  # the weights that are meant to train on the host
        self.gradients = HostGradients()  # theirs
        self.host_bytes_to_come = 0  # for those gradients and the optimizer's state
        self.is_tight = False  # copies must leave after a pass, to make room for the loss and the optimizer
        self.link = link.Link(torch.device("cpu"))
        self.cost = CopyCost()
        self.spare_room = SpareRoom()
        self.bytes_copied = 0
        self._staging: Staging | None = None
        self._copies: dict[HostLayer, LayerCopy] = {}  # the next that are needed, in that order
        self._backward_loan = ExitStack()  # holds the one layer that is lent to backward; closing it ends the loan
        self._timed_layer: nn.Module | None = None
        self._awaits_n = False  # under "auto", trainable weights are streamed too until train() has chosen

    def __reduce__(self) -> tuple[type, tuple[Pinning]]:
        """A copy of the model streams nothing."""
        return Streamer, (self.pinning,)

    @property
    def weights(self) -> list[torch.Tensor]:
        return [weight for part in (self.embeddings | self.layers).values() for weight in part.weights]

    # Placing

    def use(self, device: torch.device) -> None:
        """Lend to this device from now on."""
        if self._staging is None or device != self.link.device:
            self.cancel_loans()
            self.link = link.link_to(device)
            self._staging = Staging(self.link, self.sources, self.spare_room)

    def place(self, model: nn.Module, plan: StreamPlan, device: torch.device) -> None:
        """Move what the plan names to the host, and what it no longer names to the device."""
        self.cancel_loans()
        self.use(torch.empty(0, device=device).device)  # with its index
        modules, weights = modules_by_path(model), parameters_by_name(model)
        streamed_before = self.weights

        self.layers, self.embeddings = {}, {}
        for part in plan.parts:
            # A callback may have thawed or replaced one since the plan was made.
            named = [weights[name] for name in part.names if name in weights]
            on_host = [weight for weight in named if weight.is_cpu or not weight.requires_grad]
            self._move((weight for weight in on_host if not weight.is_cpu), torch.device("cpu"))
            if on_host:
                table = self.embeddings if part.layer is None else self.layers
                table[modules[part.path]] = HostLayer(modules[part.path], on_host)
        self._add_trained({modules[part.path]: [weights[name] for name in part.names] for part in plan.trained})

        in_order = sorted((*plan.parts, *plan.trained), key=lambda part: part.layer or 0)
        layers = {modules[part.path]: part.is_crossed for part in in_order if modules[part.path] in self.layers}
        self.layers = {module: self.layers[module] for module in layers}
        self.crossed = [module for module in reversed(layers) if layers[module]]
        self.is_tight = plan.is_tight
        self._choose_timed_layer()
        self._awaits_n = any(weight.requires_grad and weight not in self.trained for weight in self.weights)
        find_sources(self.weights, self.sources)
        # A reference model may have given a weight back to the policy that owns it.
        self._move(set(streamed_before).intersection(weights.values()).difference(self.weights), self.link.device)

    def _add_trained(self, weights_by_layer: dict[nn.Module, list[nn.Parameter]]) -> None:
        """Stream these trainable weights, beside any frozen ones of their layers."""
        self.trained = set()
        for module, weights in weights_by_layer.items():
            self._move((weight for weight in weights if not weight.is_cpu), torch.device("cpu"))
            frozen = self.layers[module].weights if module in self.layers else []
            self.layers[module] = HostLayer(module, [*frozen, *weights])
            self.trained.update(weights)

    def house_trained(self) -> None:
        """Read the trainable weights into memory. A write to a mapped one would take a page that is never freed."""
        for layer in self.layers.values():
            self.pinning.house([weight for weight in layer.weights if weight in self.trained], self.link)

    def _choose_timed_layer(self) -> None:
        """Take the last of the largest in the prefix, where the kernels are warm."""
        candidates = [module for module in self.layers if module not in self.crossed] or list(self.layers)
        self._timed_layer = max(reversed(candidates), key=lambda module: self.layers[module].n_bytes, default=None)
        self.cost.timed_layer_bytes = self.layers[self._timed_layer].n_bytes if self._timed_layer else 0
        self.cost.all_layers_bytes = sum(layer.n_bytes for layer in self.layers.values())

    def move_thawed_to_device(self, module: nn.Module) -> None:
        """Stop streaming those of a layer's or an embedding's weights that now need a gradient."""
        table = self.layers if module in self.layers else self.embeddings
        thawed = {weight for weight in table[module].weights if weight.requires_grad} - self.trained
        # requires_grad alone does not show that a weight will train. PEFT thaws adapters for a moment, in evaluation
        # and between forward and backward. And until "auto" has chosen N, nothing has been frozen yet.
        will_train = module.training or (torch.is_grad_enabled() and not self._awaits_n)
        if thawed and will_train and not is_in_backward():
            self.cancel_loans()
            self._move(thawed, self.link.device)
            still_frozen = [weight for weight in table[module].weights if weight not in thawed]
            table[module] = HostLayer(module, still_frozen)

    def _move(self, weights: Iterable[torch.Tensor], device: torch.device) -> None:
        for weight in weights:
            for tensor in [weight] if is_lazy(weight) else stored_tensors([weight]):
                with self.sources.reading(tensor):
                    tensor.data = value_of(tensor).to(device, copy=True)
            if weight.grad is not None:
                weight.grad = weight.grad.to(device)

    # Lending

    def expect(self, modules: Sequence[nn.Module]) -> None:
        """Start on the copies of these layers, which are about to be lent in this order."""
        for module in filter(self.layers.__contains__, modules):
            self.move_thawed_to_device(module)
        self._keep_copies_of(modules)
        self.copy_ahead(parts=1)

    def _keep_copies_of(self, modules: Iterable[nn.Module]) -> None:
        """Have the first two streamed layers among these on the device or on their way, and no others."""
        layers = (self.layers[module] for module in modules if module in self.layers and self.layers[module].weights)
        wanted = list(islice(dict.fromkeys(layers), LAYERS_IN_TRANSIT))
        for layer in set(self._copies).difference(wanted):
            self._copies.pop(layer).cancel()
        for layer in wanted:
            self._copies[layer] = self._current_copy_of(layer)
        if self._staging and not self._copies:
            self._staging.end_threads()

    def _current_copy_of(self, layer: HostLayer) -> LayerCopy:
        """The copy that there is, or a new one with those of its weights that surely have not changed."""
        assert self._staging is not None
        old, stamps, kept = self._copies.pop(layer, None), list(map(stamp_of, layer.weights)), {}
        if old and old.stamps == stamps and not old.is_doubtful:
            return old
        if old:
            old.finish()
            for index, weight in enumerate(layer.weights):
                if old.stamps[index] == stamps[index] and (is_lazy(weight) or self.sources.is_unedited(weight)):
                    kept[index] = old.stand_ins[index]
            del old  # first, to make room
        copy = LayerCopy(layer, self._staging, self.pinning, kept)
        self.bytes_copied += copy.n_bytes
        return copy

    def copy_ahead(self, parts: int) -> None:
        """Send one of so many parts of the next layer that is still to be sent."""
        any(copy.send_pinned(parts) for copy in self._copies.values())

    def doubt_copies(self) -> None:
        """Before code that may edit a weight through `.data`: use a copy from now on only if it is proved current."""
        for copy in self._copies.values():
            copy.is_doubtful = True

    @contextmanager
    def lend(self, module: nn.Module, then: Sequence[nn.Module], sums_gradients: bool = False) -> Iterator[None]:
        """Put copies of the layer's weights on the device for the length of a block. `then` are the layers to come.

        With `sums_gradients` the block runs the layer's backward, and the gradients leave for the host at its end.
        """
        with self.link.waits.waiting():
            self._keep_copies_of([module, *then])
            copy = self._copies.get(self.layers[module]) if module in self.layers else None
            seconds = copy.finish() if copy else None
        if copy is None:
            yield
            return
        if seconds:
            self.cost.add_copy(copy.n_bytes, seconds)
        with self._stand_ins(copy, sums_gradients) as stand_ins, copy.layer.lent(stand_ins) as other_weights:
            if self.link.device.type != "cpu":
                # A new weight, such as an adapter's, is made beside the one that it belongs to, and so on the host.
                self._move((weight for weight in other_weights if weight.is_cpu), self.link.device)
            yield

    def _stand_ins(self, copy: LayerCopy, sums_gradients: bool) -> AbstractContextManager[list[nn.Parameter]]:
        weights = copy.layer.weights
        if self.trained.isdisjoint(weights):
            return nullcontext(copy.stand_ins)
        if sums_gradients:
            return self.gradients.summed_on_device(weights, copy.stand_ins, self.link)
        return nullcontext(self.gradients.connected(weights, copy.stand_ins))

    def cancel_loans(self) -> None:
        """Leave no copy on the device, and no layer lent to a backward pass that has failed."""
        self.gradients.finish()
        self._backward_loan.close()
        self._keep_copies_of([])

    # A layer that is called outside a sweep

    @contextmanager
    def _lent_for_one_call(self, module: nn.Module, order: list[nn.Module]) -> Iterator[None]:
        then = order[order.index(module) + 1 :] if module in order else []
        try:
            with self.lend(module, then):
                self.copy_ahead(parts=1)
                yield
        finally:
            self._keep_copies_of(then[:1])

    def run_layer(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a streamed layer with its weights on the device, and see that they are there again for its backward."""
        if module not in self.layers or not self.layers[module].weights:
            return call(*args, **kwargs)
        if is_in_backward():  # a checkpoint is computing the layer again
            self._lend_for_backward(module)
            return call(*args, **kwargs)
        self._backward_loan.close()  # still open only if a backward pass has failed
        if self.layers[module].is_lent:  # by a sweep, or by the wrapper around this same call
            return call(*args, **kwargs)

        self.move_thawed_to_device(module)
        hidden = hidden_state((args, kwargs))
        with self._lent_for_one_call(module, list(self.layers)), self._timing(module, hidden):
            output = call(*args, **kwargs)
        if self._lend_when_backward_arrives(module, (args, kwargs), output) and module in self.crossed:
            self.layers[module].empty_kept_stand_ins()
        if module is self._timed_layer and _is_generating(hidden, kwargs):
            self.cost.explain("generation makes its inputs a token at a time")
        return output

    @contextmanager
    def _timing(self, module: nn.Module, hidden: torch.Tensor | None) -> Iterator[None]:
        """A context for a layer's call, which measures its seconds for each token if it is the timed layer."""
        if module is not self._timed_layer or hidden is None or not hidden.numel():
            yield
            return
        self.link.mark().wait()
        started = time.perf_counter()
        yield
        self.link.mark().wait()
        self.cost.seconds_per_token = (time.perf_counter() - started) / hidden.shape[:-1].numel()

    def before_part_of(self, module: nn.Module, *_: object) -> None:
        """A forward pre-hook on a crossed layer's children: lend the layer if backward is computing them again."""
        # A loss on a tensor from inside the layer gets here without a gradient having reached the layer's output.
        if is_in_backward():
            self._lend_for_backward(module)

    def _lend_when_backward_arrives(self, module: nn.Module, inputs: object, output: object) -> bool:
        """Lend the layer again when a gradient reaches its output. Returns whether one can.

        A checkpoint around the layer's call recomputes through `run_layer`. One inside the call needs this hook.
        """
        passed_through = set(map(id, tensors_in(inputs)))
        results = [tensor for tensor in tensors_in(output) if tensor.requires_grad and id(tensor) not in passed_through]
        for tensor in results:
            tensor.register_hook(lambda _gradient: self._lend_for_backward(module))
        return bool(results)

    def _lend_for_backward(self, module: nn.Module) -> None:
        """Lend a layer until backward reaches the next streamed one, or ends."""
        if module in self.layers and not self.layers[module].is_lent:
            self._backward_loan.close()
            self._backward_loan.enter_context(self._lent_for_one_call(module, self.crossed))
            after_backward(self._backward_loan.close)


def _is_generating(hidden: torch.Tensor | None, kwargs: dict[str, Any]) -> bool:
    """Whether a layer is being called with one new token and a key-value cache."""
    is_one_token = hidden is not None and hidden.shape[1:2] == (1,)
    return is_one_token and any(map(is_kv_cache, kwargs.values()))
