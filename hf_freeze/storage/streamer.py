"""Streaming: each frozen layer's weights stay on the host, and are lent to the device only while it computes.

To *lend* a layer is to copy its weights to the device and put the copies in its parameters' places, until the *loan*
ends. A layer is *crossed* if backward passes through it, as with a frozen base under a LoRA adapter that trains. Such a
layer is lent twice: for forward, and for backward, where gradient checkpointing computes it again. Checkpointing is
also what frees the first copy, which autograd would otherwise keep. A schedule may lend a layer itself, for many calls.

`streamed_model.route_through_streamer` sends each streamed layer's calls to `run_layer`.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..findings import Finding
from ..models.lazy_weight import is_lazy, value_of
from ..models.torch_internals import after_backward, is_in_backward
from ..models.tree import hidden_state, is_kv_cache, modules_by_path, parameters_by_name, tensors_in
from ..text import size
from . import host_memory, link
from .copy_cost import CopyCost
from .host_layer import HostLayer
from .pinning import choose_what_to_pin, pin_if_chosen
from .sources import evicting_pages_after, find_sources, source_of
from .storage_plan import StreamPlan
from .stored_forms import stored_bytes, stored_tensors
from .transfers import Staging, Transfer


class Streamer:
    """The streamed weights of one model. While one layer is lent, the next is being copied."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, HostLayer] = {}  # in the order of the forward pass
        self.embeddings: dict[nn.Module, HostLayer] = {}
        self.crossed: set[nn.Module] = set()  # the layers that backward passes through
        self.link = link.Link(torch.device("cpu"))
        self.cost = CopyCost()
        self.bytes_copied = 0
        self._staging: Staging | None = None
        self._transfer: Transfer | None = None  # the copy that is under way
        self._backward_loan = ExitStack()  # holds the one layer that is lent to backward; closing it ends the loan
        self._next_in_forward: dict[nn.Module, nn.Module] = {}
        self._next_in_backward: dict[nn.Module, nn.Module] = {}
        self._timed_layer: nn.Module | None = None
        self._awaits_n = False  # under "auto", trainable weights are streamed too until train() has chosen

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model streams nothing."""
        return Streamer, ()

    @property
    def weights(self) -> list[torch.Tensor]:
        weights = []
        for part in (*self.embeddings.values(), *self.layers.values()):
            weights += part.weights
        return weights

    def use(self, device: torch.device) -> None:
        """Lend to this device from now on."""
        if self._staging is None or device != self.link.device:
            self.cancel_loans()
            self.link = link.link_to(device)
            self._staging = Staging(self.link)

    def follow(self, model: nn.Module, plan: StreamPlan, device: torch.device) -> None:
        """Stream what the plan names. What it no longer names goes to the device; what is there never comes back."""
        self.cancel_loans()
        self.use(torch.empty(0, device=device).device)  # with its index
        modules, weights = modules_by_path(model), parameters_by_name(model)
        streamed_before, known = self.weights, self.layers | self.embeddings

        self.layers, self.embeddings = {}, {}
        for part in plan.parts:
            module = modules[part.path]
            on_host = [weights[name] for name in part.names if weights[name].is_cpu]
            if not on_host:
                continue
            table = self.embeddings if part.layer is None else self.layers
            # One that is known may be pinned already.
            is_known = module in known and known[module].has_exactly(on_host)
            table[module] = known[module] if is_known else HostLayer(module, on_host)

        self.crossed = {modules[part.path] for part in plan.crossed}.intersection(self.layers)
        self._plan_order_and_timing()
        self._awaits_n = any(weight.requires_grad for weight in self.weights)
        find_sources(stored_tensors(self.weights))
        # A reference model may have given a weight back to the policy that owns it.
        self._move_to_device(set(streamed_before).intersection(weights.values()).difference(self.weights))

    def _plan_order_and_timing(self) -> None:
        """Work out which layer to copy during each loan, and which layer's computing to time."""
        forward = list(self.layers)
        backward = [module for module in reversed(forward) if module in self.crossed]
        self._next_in_forward = dict(zip(forward, forward[1:], strict=False))
        self._next_in_backward = dict(zip(backward, backward[1:], strict=False))

        # The last of the largest in the prefix, where the kernels are warm.
        candidates = [module for module in forward if module not in self.crossed] or forward
        self._timed_layer = max(reversed(candidates), key=lambda module: self.layers[module].n_bytes, default=None)
        self.cost.timed_layer_bytes = self.layers[self._timed_layer].n_bytes if self._timed_layer else 0
        self.cost.all_layers_bytes = sum(layer.n_bytes for layer in self.layers.values())

    def take_embedding_digests(self) -> None:
        """Read each mapped embedding through, so that a later change to its file can be told from a mere touch."""
        for embedding in self.embeddings.values():
            for source in filter(None, map(source_of, embedding.weights)):
                source.take_digests()

    def pin_if_room(self, reserved: int) -> Finding:
        """Choose as much to pin as fits beside `reserved` bytes. Returns a note that says where the weights are."""
        room = max(0, host_memory.PINNABLE_SHARE * host_memory.room() - reserved)
        of_layers = stored_tensors(weight for layer in self.layers.values() for weight in layer.weights)
        where = choose_what_to_pin(of_layers, self.link, room)
        total = size(stored_bytes(self.weights))
        return Finding("stream", "note", f"{total} of frozen weights stay on the host, {where}")

    def run_layer(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a streamed layer with its weights on the device, and see that they are there again for its backward."""
        if module not in self.layers:
            return call(*args, **kwargs)
        if is_in_backward():  # a checkpoint is computing the layer again
            self._lend_for_backward(module)
            return call(*args, **kwargs)
        self._backward_loan.close()  # still open only if a backward pass has failed
        if self.layers[module].is_lent:  # by running ahead, or by the wrapper around this same call
            return call(*args, **kwargs)

        hidden = hidden_state((args, kwargs))
        tokens = 0 if hidden is None else hidden.shape[:-1].numel()
        with self.lend(module, tokens):
            output = call(*args, **kwargs)
        self._lend_when_backward_arrives(module, (args, kwargs), output)
        if module is self._timed_layer and _is_generating(hidden, kwargs):
            self.cost.explain("generation makes its inputs a token at a time")
        return output

    def before_part_of(self, module: nn.Module, *_: object) -> None:
        """A forward pre-hook on a crossed layer's children: lend the layer if backward is computing them again."""
        # A loss on a tensor from inside the layer gets here without a gradient having reached the layer's output.
        if is_in_backward():
            self._lend_for_backward(module)

    def _lend_when_backward_arrives(self, module: nn.Module, inputs: object, output: object) -> None:
        """Lend the layer again when a gradient reaches its output.

        A checkpoint around the layer's call recomputes through `run_layer`. One inside the call needs this hook.
        """
        passed_through = set(map(id, tensors_in(inputs)))
        for tensor in tensors_in(output):
            if tensor.requires_grad and id(tensor) not in passed_through:
                tensor.register_hook(lambda _gradient: self._lend_for_backward(module))

    def _lend_for_backward(self, module: nn.Module) -> None:
        """Lend a layer until backward reaches the next streamed one, or ends."""
        if module in self.layers and not self.layers[module].is_lent:
            self._backward_loan.close()
            self._backward_loan.enter_context(self.lend(module, tokens=0, for_backward=True))
            after_backward(self._backward_loan.close)

    def move_thawed_to_device(self, module: nn.Module) -> None:
        """Stop streaming those of a layer's or an embedding's weights that now need a gradient."""
        table = self.layers if module in self.layers else self.embeddings
        thawed = {weight for weight in table[module].weights if weight.requires_grad}
        # requires_grad alone does not show that a weight will train. PEFT thaws adapters for a moment, in evaluation
        # and between forward and backward. And until "auto" has chosen N, nothing has been frozen yet.
        will_train = module.training or (torch.is_grad_enabled() and not self._awaits_n)
        if thawed and will_train and not is_in_backward():
            self.cancel_loans()
            self._move_to_device(thawed)
            still_frozen = [weight for weight in table[module].weights if weight not in thawed]
            table[module] = HostLayer(module, still_frozen)

    @contextmanager
    def lend(self, module: nn.Module, tokens: int, for_backward: bool = False) -> Iterator[None]:
        """Put copies of the layer's weights on the device for the length of a block, and start on the next layer's.

        `tokens` is how many pass through it in that time, or 0 if the block is not to be timed.
        """
        if module in self.layers and not for_backward:
            self.move_thawed_to_device(module)
        layer = self.layers.get(module)
        if layer is None or not layer.weights:
            yield
            return
        stand_ins = self._copy_now(layer)
        self._prefetch_after(module, for_backward)
        with layer.replaced_by(stand_ins) as other_weights:
            if self.link.device.type != "cpu":
                # A new weight, such as an adapter's, is made beside the one that it belongs to, and so on the host.
                self._move_to_device(weight for weight in other_weights if weight.is_cpu)
            is_timed = tokens > 0 and module is self._timed_layer
            started = self._device_clock() if is_timed else 0
            yield
            if is_timed:
                self.cost.seconds_per_token = (self._device_clock() - started) / tokens

    def cancel_loans(self) -> None:
        """Leave no copy under way, and no layer lent to a backward pass that has failed."""
        self._backward_loan.close()
        self._cancel_transfer()

    def _copy_now(self, layer: HostLayer) -> list[nn.Parameter]:
        """The layer's weights on the device, from the copy that is under way if that is still good."""
        transfer = self._transfer
        if transfer is None or not transfer.is_current_copy_of(layer):
            transfer = self._start_transfer(layer)
        self._transfer = None
        self.cost.add_copy(layer.n_bytes, seconds=transfer.finish())
        return transfer.stand_ins()

    def _prefetch_after(self, module: nn.Module, for_backward: bool) -> None:
        """Start copying the layer that is needed after this one."""
        order = self._next_in_backward if for_backward else self._next_in_forward
        if module in order and self.layers[order[module]].weights:
            self._start_transfer(self.layers[order[module]])

    def _start_transfer(self, layer: HostLayer) -> Transfer:
        assert self._staging is not None
        self._cancel_transfer()
        pin_if_chosen(stored_tensors(layer.weights), self.link)
        self._transfer = Transfer(layer, self._staging)
        self.bytes_copied += layer.n_bytes
        return self._transfer

    def _cancel_transfer(self) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer:
            transfer.cancel()

    def _move_to_device(self, weights: Iterable[torch.Tensor]) -> None:
        """Move weights to the device for good."""
        for weight in weights:
            for tensor in [weight] if is_lazy(weight) else stored_tensors([weight]):
                with evicting_pages_after(tensor):
                    tensor.data = value_of(tensor).to(self.link.device, copy=True)

    def _device_clock(self) -> float:
        """The time, once the device has done all that it has been given."""
        wait = self.link.mark()
        wait()
        return time.perf_counter()


def _is_generating(hidden: torch.Tensor | None, kwargs: dict[str, Any]) -> bool:
    """Whether a layer is being called with one new token and a key-value cache."""
    is_one_token = hidden is not None and hidden.shape[1:2] == (1,)
    return is_one_token and any(map(is_kv_cache, kwargs.values()))
