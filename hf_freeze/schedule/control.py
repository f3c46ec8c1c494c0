"""The control pass: one batch goes through some layers in the model's own loop, to show whether they can run apart."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch

from ..models.expert_kernels import configs_that_choose
from ..models.known_code import PUBLISHED
from ..models.torch_internals import HookTable, write_count
from ..models.tree import hidden_state, tensors_in
from .calls import ROUTER_LOGITS_FLAG, asks_for
from .closeness import is_close_in_every_token
from .layer_chain import Forward, LayerCall, LayerChain, OutputForm, StopDecoder, UnsafeCall
from .layer_state import users_hooks
from .needless_products import NeedlessProducts
from .random_state import RandomState
from .router_logits import Router, RouterSearch

_MORE_LEAVES_A_LAYER = "more than the hidden state leaves a layer"


class Probe(NamedTuple):
    """The first sample of a packed row. Changing it shows whether it leaks into the samples after it."""

    row: int
    end: int


class _Saved:
    """Stands for a tensor that backward would need."""


class ControlPass:
    """One pass in which a chain's layers really run, and what it has shown."""

    def __init__(self, chain: LayerChain, prefix_depth: int, ids: torch.Tensor, probe: Probe | None = None) -> None:
        """With a `probe`, each layer of the prefix runs once more, with that sample changed."""
        self.depth = len(chain.layers)
        self.forms: list[OutputForm] = []  # of each layer's result
        self.outputs: dict[int, torch.Tensor] = {}  # after the prefix and after the last layer, by the layers before
        self.obstacle: str | None = None  # why the layers cannot be run apart from the model
        self.impurity: str | None = None  # why the prefix's output is no function of the tokens alone
        self.is_random = False
        self.leaks = False  # from one packed sample into the next
        self.routers: list[Router | None] = []  # for each of the decoder's router logits
        self.routers_with_gradient: set[Router] = set()  # a reentrant checkpoint gives them none
        self._chain, self._prefix_depth, self._shape, self._probe = chain, prefix_depth, ids.shape, probe
        self._random_state = RandomState.now(ids.device)
        self._other_outputs: list[object] = []
        self._stops = False
        self.hidden_bytes_per_token = 0.0
        self.expert_configs = configs_that_choose(chain.layers)
        # A model's own code might read a value in a way that its graph does not show.
        is_published = any(type(layer).__module__.startswith(PUBLISHED) for layer in chain.layers)
        self.needless_products = NeedlessProducts(is_on=not is_published)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A context for one call of the decoder, which observes the chain's layers and the user's hooks on them."""
        with self._chain.intercepted(self._run_layer), ExitStack() as undo:
            for table, key in users_hooks(self._chain.modules()):
                undo.callback(_put_back, table, key, table[key])
                table[key] = partial(self._run_hook, table[key])
            with suppress(StopDecoder):
                yield
        if len(self.forms) != self.depth:
            self.obstacle = "the layers do not run exactly once each"
        self.impurity = self.obstacle or self.impurity

    def run_aside(self, forward: Forward, inputs: dict[str, Any], to_the_end: bool) -> None:
        """Call the decoder only to watch it, and keep nothing for backward. It may stop after the chain's layers."""
        saved: WeakSet[_Saved] = WeakSet()

        def drop(_tensor: torch.Tensor) -> _Saved:
            saved.add(token := _Saved())
            return token

        self._stops = not to_the_end
        with torch.autograd.graph.saved_tensors_hooks(drop, _never_unpack):
            self._call_and_find_routers(forward, inputs)
        if saved:
            gc.collect()
        if saved:  # as when a layer leaves an auxiliary loss for the model to pick up
            self.obstacle = "the layers keep a result of their own for the loss"

    def _call_and_find_routers(self, forward: Forward, inputs: dict[str, Any]) -> None:
        search = RouterSearch() if asks_for(ROUTER_LOGITS_FLAG, inputs, self._chain.decoder) else None
        result = None
        with self.watching(), search.watching(self._chain.layers) if search else nullcontext():
            result = forward(**inputs)
        others, self._other_outputs = self._other_outputs, []
        router_logits: list[Any] = []
        if search:
            if not isinstance(result, Mapping):
                raise UnsafeCall("the decoder returns its router logits in a tuple")
            router_logits = result.get("router_logits") or []
            self.routers = search.routers_of(router_logits)
        for router, logits in zip(self.routers, router_logits, strict=True):
            if router and logits.requires_grad:
                self.routers_with_gradient.add(router)
        if not set(map(id, others)) <= set(map(id, router_logits)):
            self.obstacle = _MORE_LEAVES_A_LAYER

    def _run_layer(self, index: int, call: LayerCall) -> Any:
        """Run one layer, and note any reason why it cannot be run apart."""
        is_in_prefix = index < self._prefix_depth
        disturbed = _run_disturbed(call, self._probe) if self._probe and is_in_prefix else None
        # A layer could hand something on by writing into a dict or a list that it is given.
        shared = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, dict | list)]
        shared_before = list(map(id, tensors_in(shared)))
        output = call.run()
        self.forms.append(len(output) if isinstance(output, tuple | list) else None)

        hidden, *others = output if isinstance(output, tuple | list) else [output]
        self._other_outputs += [other for other in others if other is not None]
        self.is_random = not self._random_state.is_current()
        if shared_before != list(map(id, tensors_in(shared))) or not isinstance(hidden, torch.Tensor):
            self.obstacle = _MORE_LEAVES_A_LAYER
        else:
            self.hidden_bytes_per_token = hidden.nbytes / self._shape.numel()
            if is_in_prefix:
                self.impurity = self._impurity_of(hidden, disturbed) or self.impurity
            if index + 1 in (self._prefix_depth, self.depth):
                self.outputs[index + 1] = hidden.detach().clone()  # a later layer may write to it
        if self._stops and index + 1 == self.depth:
            raise StopDecoder
        return output

    def _impurity_of(self, hidden: torch.Tensor, disturbed: torch.Tensor | None) -> str | None:
        """What one layer's result in the prefix shows against keeping it for another time, or None."""
        if self._other_outputs:
            return _MORE_LEAVES_A_LAYER
        if hidden.ndim != 3 or hidden.shape[:2] != self._shape:
            return "the hidden state is not laid out as batch, sequence, features"
        if self._probe and disturbed is not None:
            row, end = self._probe
            self.leaks |= not is_close_in_every_token(disturbed[row, end:], hidden[row, end:])
        if hidden.requires_grad:
            return "something upstream needs a gradient"
        return "the frozen prefix is random (dropout, NEFTune or router jitter)" if self.is_random else None

    def _run_hook(self, hook: Callable[..., Any], *args: Any) -> Any:
        """Run a hook of the user's, and note if it returns something or writes to its arguments."""
        writes_before = list(map(write_count, tensors_in(args)))
        result = hook(*args)
        if result is not None or writes_before != list(map(write_count, tensors_in(args))):
            self.impurity = "a hook of your own changes what a frozen layer computes"
        return result


def _never_unpack(_saved: _Saved) -> torch.Tensor:
    raise UnsafeCall("the model takes gradients in its forward pass")


def _put_back(table: HookTable, key: int, hook: Callable[..., Any]) -> None:
    if key in table:  # it may have removed itself
        table[key] = hook


def _run_disturbed(call: LayerCall, probe: Probe) -> torch.Tensor | None:
    """The layer's output with the probed sample's hidden states negated. It leaves the random state as it was."""
    hidden = call.hidden
    changed = hidden.clone()
    if changed.ndim == 3 and probe.row < len(changed):
        changed[probe.row, : probe.end] *= -1
    with RandomState.now(hidden.device):
        return hidden_state(call.without_kv_cache().replacing(hidden, changed).run())
