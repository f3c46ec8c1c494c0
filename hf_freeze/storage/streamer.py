"""A stream plan in force on a model: each layer is lent to the device while it computes, and no longer."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..findings import Finding, tell
from ..models.mapped_files import find_files, passing_over, span_of
from ..models.torch_internals import after_backward, is_in_backward
from ..models.tree import hidden_state, is_kv_cache, modules_by_path, parameters_by_name, tensors_in
from ..text import cause, size
from . import host_memory, link
from .host_layer import HostLayer
from .stream_plan import StreamPlan
from .transfers import Staging, Transfer


class Streamer:
    def __init__(self) -> None:
        self.layers: dict[nn.Module, HostLayer] = {}  # in the order of the forward pass
        self.embeddings: dict[nn.Module, HostLayer] = {}
        self.bytes_moved = self._last_tokens = 0
        self.crossed: set[nn.Module] = set()
        self._transfer: Transfer | None = None
        self._backward_loan = ExitStack()
        self._timed: nn.Module | None = None
        self._copy_seconds = self._token_seconds = 0.0  # a byte, and a token of the timed layer
        self._told: set[str] = set()
        self._awaits_n = False
        self.use(torch.device("cpu"))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is an ordinary one."""
        return Streamer, ()

    def use(self, device: torch.device) -> None:
        if "link" not in vars(self) or device != self.link.device:
            self.settle()
            self.link: link.Link = link.link_to(device)
            self._staging = Staging(self.link)

    @property
    def weights(self) -> list[torch.Tensor]:
        return [weight for part in (*self.embeddings.values(), *self.layers.values()) for weight in part.weights]

    def follow(self, model: nn.Module, plan: StreamPlan) -> None:
        """What the plan no longer names goes to the device. What is there already is never copied back."""
        self.settle()
        modules, weights, before = modules_by_path(model), parameters_by_name(model), self.weights
        known, self.layers, self.embeddings = self.layers | self.embeddings, {}, {}
        for part in plan.parts:
            module, own = modules[part.path], [weights[name] for name in part.names if weights[name].is_cpu]
            is_same = module in known and list(map(id, known[module].weights)) == list(map(id, own))
            if own:
                (self.embeddings if part.layer is None else self.layers)[module] = (
                    known[module] if is_same else HostLayer(module, own)
                )
        self.crossed = {modules[part.path] for part in plan.crossed}
        # Late in the prefix, where the kernels are warm.
        self._timed = max(
            reversed(self.layers), key=lambda m: (m not in self.crossed, self.layers[m].n_bytes), default=None
        )
        self._awaits_n = any(weight.requires_grad for weight in self.weights)  # under "auto", until train()
        find_files(self.weights)
        self._hand_over(set(before).difference(self.weights))

    def _hand_over(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            with passing_over(weight):
                weight.data = weight.data.to(self.link.device, copy=True)

    def take_embedding_digests(self) -> None:
        """Read each mapped embedding through, so that a later change to its file can be told from a mere touch."""
        for embedding in self.embeddings.values():
            for span in filter(None, map(span_of, embedding.weights)):
                span.read_once()

    def pin_if_room(self) -> Finding:
        """Says where the weights are."""
        waiting = [layer for layer in self.layers.values() if layer.pinned is None]
        in_files = sum(weight.nbytes for layer in waiting for weight in layer.weights if span_of(weight))
        where = "read from their files" if in_files else "copied from its memory"
        # A weight that is in memory already only moves.
        needed = in_files + max((layer.n_bytes for layer in waiting), default=0)
        if self.link.pins and needed > (room := host_memory.PINNABLE_SHARE * host_memory.room()):
            where += f", as there is room to pin only {size(room)}"
        elif self.link.pins:
            try:
                for layer in waiting:
                    layer.pin(self.link)
                where = "pinned"
            except (RuntimeError, OSError) as error:
                where += f", as pinning failed ({cause(error)})"
        return Finding(
            "stream", "note", f"{size(sum(w.nbytes for w in self.weights))} of frozen weights stay on the host, {where}"
        )

    def settle(self) -> None:
        """Leaves no copy under way, and nothing lent to a backward pass that has failed."""
        self._backward_loan.close()
        self._cancel_transfer()

    def _cancel_transfer(self) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer:
            transfer.abandon()

    def run_layer(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a streamed layer with its weights on the device, and see that they are there again for its backward."""
        if module not in self.layers:
            return call(*args, **kwargs)
        if is_in_backward():
            self._lend_for_backward(module)
            return call(*args, **kwargs)
        self._backward_loan.close()
        if self.layers[module].is_lent:
            return call(*args, **kwargs)
        self.release_thawed(module)
        hidden = hidden_state((args, kwargs))
        self._last_tokens = 0 if hidden is None else hidden.shape[:-1].numel()
        with self.lent(module, self._last_tokens):
            output = call(*args, **kwargs)
        self._watch_for_backward(module, (args, kwargs), output)
        is_one_token = hidden is not None and hidden.shape[1:2] == (1,)
        if module is self._timed and is_one_token and any(map(is_kv_cache, kwargs.values())):
            self.explain_cost("generation makes its inputs a token at a time")
        return output

    def _watch_for_backward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        """Lend the layer again when a gradient reaches its output.

        A checkpoint inside the call, transformers' or anyone's, then recomputes without passing through `run_layer`.
        """
        passed_through = set(map(id, tensors_in(inputs)))
        for tensor in tensors_in(output):
            if tensor.requires_grad and id(tensor) not in passed_through:
                tensor.register_hook(lambda _gradient: self._lend_for_backward(module))

    def before_part_of(self, module: nn.Module, *_: Any) -> None:
        """A pre-hook for a layer's parts. A loss on something inside the layer recomputes it with no other notice."""
        if is_in_backward():
            self._lend_for_backward(module)

    def _lend_for_backward(self, module: nn.Module) -> None:
        """Lend a layer until backward reaches the next streamed one, or ends."""
        if module in self.layers and not self.layers[module].is_lent:
            self._backward_loan.close()
            self._backward_loan.enter_context(self.lent(module, tokens=0))
            after_backward(self._backward_loan.close)

    def release_thawed(self, module: nn.Module) -> None:
        """PEFT also thaws adapters in passing, in evaluation and between forward and backward."""
        table = self.layers if module in self.layers else self.embeddings
        thawed = {weight for weight in table[module].weights if weight.requires_grad}
        is_needed = module.training or (torch.is_grad_enabled() and not self._awaits_n)
        if thawed and is_needed and not is_in_backward():
            self.settle()
            self._hand_over(thawed)
            table[module] = HostLayer(module, [weight for weight in table[module].weights if weight not in thawed])

    @contextmanager
    def lent(self, module: nn.Module, tokens: int) -> Iterator[None]:
        """One visit, with the next layer's copy under way."""
        layer = self.layers.get(module)
        if layer is None or not layer.weights:
            yield
            return
        stand_ins = self._arrived(layer)
        if (following := self._following(module)) is not None and following.weights:
            self._start(following)
        is_timed = module is self._timed and tokens
        started = self._device_clock() if is_timed else 0
        with layer.replaced_by(stand_ins) as others:
            # A new weight, such as an adapter's, is made beside the one that it belongs to, and so on the host.
            self._hand_over(weight for weight in others if weight.is_cpu and self.link.device.type != "cpu")
            yield
        if is_timed:
            self._token_seconds = (self._device_clock() - started) / tokens

    def _device_clock(self) -> float:
        self.link.mark()()
        return time.perf_counter()

    def _start(self, layer: HostLayer) -> Transfer:
        self._cancel_transfer()
        self._transfer = Transfer(layer, self._staging)
        self.bytes_moved += layer.n_bytes
        return self._transfer

    def _arrived(self, layer: HostLayer) -> list[nn.Parameter]:
        is_under_way = self._transfer and self._transfer.layer is layer and self._transfer.stamp == layer.stamp
        transfer = self._transfer if self._transfer and is_under_way else self._start(layer)
        self._transfer = None
        seconds = transfer.finish() / layer.n_bytes
        self._copy_seconds += (seconds - self._copy_seconds) / (4 if self._copy_seconds else 1)
        return layer.stand_ins(transfer.buffer)

    def _following(self, module: nn.Module) -> HostLayer | None:
        order = [m for m in self.layers if m in self.crossed][::-1] if is_in_backward() else list(self.layers)
        later = order[order.index(module) + 1 :] if module in order else []
        return self.layers[later[0]] if later else None

    @property
    def tokens_to_hide_a_copy(self) -> int:
        """As measured in the last visits; 0 before any."""
        layer = self.layers.get(self._timed)
        return int(self._copy_seconds * layer.n_bytes / self._token_seconds) + 1 if layer and self._token_seconds else 0

    def explain_cost(self, reason: str) -> None:
        """Once for each reason, and not before a pass has been timed."""
        if reason not in self._told and self.tokens_to_hide_a_copy:
            self._told.add(reason)
            n_bytes = sum(layer.n_bytes for layer in self.layers.values())
            cost = f"Each pass moves {size(n_bytes)}, which takes about {n_bytes * self._copy_seconds:.2g} s"
            hidden = f"from about {self.tokens_to_hide_a_copy:,} tokens a pass, computing hides that"
            tell(
                Finding(
                    "stream", "note", f"Each frozen layer is loaded as it is called, since {reason}. {cost}; {hidden}."
                )
            )

    def batch_advice(self) -> list[Finding]:
        tokens = self._last_tokens
        if not self.crossed.intersection(self.layers) or not 0 < tokens < self.tokens_to_hide_a_copy:
            return []
        message = (
            f"The layers that backward crosses are copied twice for each batch, and {tokens:,} tokens are too few to "
            f"hide that. A batch of about {self.tokens_to_hide_a_copy:,} tokens would; accumulation does not help."
        )
        return [Finding("stream", "note", message)]
