"""Watching one real pass through some layers, to see whether their output is all that the rest of the model needs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from ..models.torch_internals import HookTable, write_count
from ..models.tree import hidden_state, tensors_in
from .closeness import is_close_in_every_token
from .layer_chain import LayerCall, LayerChain
from .layer_state import users_hooks
from .random_state import RandomState, generators_kept

MORE_LEAVES_A_LAYER = "more than the hidden state leaves a frozen layer"


class Probe(NamedTuple):
    """The first sample of a packed row. Changing it shows whether it leaks into the samples after it."""

    row: int
    end: int


class ObservedPass:
    """One pass in which a chain's layers really run, and what it has shown."""

    def __init__(self, chain: LayerChain) -> None:
        self.output: torch.Tensor | None = None  # of the last layer
        self.impurity: str | None = None  # why the layers cannot be run apart from the model
        self._chain = chain
        self._calls = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A context for one call of the decoder, which observes the chain's layers and the user's hooks on them."""
        with self._chain.intercepted(self._run_layer), ExitStack() as undo:
            for table, key in users_hooks(self._chain.modules()):
                undo.callback(_put_back, table, key, table[key])
                table[key] = partial(self._run_hook, table[key])
            yield
        if self._calls != len(self._chain.layers) and not self.impurity:
            self.impurity = "the frozen layers do not run exactly once each"

    def _run_layer(self, index: int, call: LayerCall) -> Any:
        """Run one layer, and note any reason why it cannot be run apart. The last layer's output is kept."""
        # A layer could hand something on by writing into a dict or a list that it is given.
        shared = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, dict | list)]
        shared_before = list(map(id, tensors_in(shared)))
        output = call.run()
        self._calls += 1
        self._chain.note_output(index, output)

        hidden, *others = output if isinstance(output, tuple | list) else [output]
        if shared_before != list(map(id, tensors_in(shared))) or not isinstance(hidden, torch.Tensor):
            self.impurity = MORE_LEAVES_A_LAYER
        else:
            self._check_output(hidden, [other for other in others if other is not None])
        if index == len(self._chain.layers) - 1 and not self.impurity:
            self.output = hidden.detach().clone()  # a later layer may write to it
        return output

    def _check_output(self, hidden: torch.Tensor, others: list[object]) -> None:
        """Set `impurity` if one layer's hidden state, or what else it returned, is not as the schedule needs."""
        raise NotImplementedError

    def _run_hook(self, hook: Callable[..., Any], *args: Any) -> Any:
        """Run a hook of the user's, and note if it returns something or writes to its arguments."""
        writes_before = list(map(write_count, tensors_in(args)))
        result = hook(*args)
        if result is not None or writes_before != list(map(write_count, tensors_in(args))):
            self.impurity = "a hook of your own changes what a frozen layer computes"
        return result


class ObservedPrefix(ObservedPass):
    """A pass through the prefix, whose output has to be a function of each sample's tokens."""

    def __init__(self, prefix: LayerChain, ids: torch.Tensor, probe: Probe | None = None) -> None:
        """With a `probe`, each layer runs once more, with that sample changed."""
        super().__init__(prefix)
        self.leaks = False  # from one packed sample into the next
        self._ids, self._probe = ids, probe
        self._disturbed: torch.Tensor | None = None  # the present layer's output for the changed sample
        self._random_state = RandomState.now(ids.device)

    def _run_layer(self, index: int, call: LayerCall) -> Any:
        self._disturbed = _run_disturbed(call, self._probe) if self._probe else None
        output = super()._run_layer(index, call)
        if self.output is not None and not self._random_state.is_current():
            self.impurity = "the frozen prefix is random (dropout, NEFTune or router jitter)"
        return output

    def _check_output(self, hidden: torch.Tensor, others: list[object]) -> None:
        is_by_token = hidden.ndim == 3 and hidden.shape[:2] == self._ids.shape
        if self._probe and self._disturbed is not None and is_by_token:
            row, end = self._probe
            self.leaks |= not is_close_in_every_token(self._disturbed[row, end:], hidden[row, end:])

        if others:
            self.impurity = MORE_LEAVES_A_LAYER
        elif not is_by_token:
            self.impurity = "the hidden state is not laid out as batch, sequence, features"
        elif hidden.requires_grad:
            self.impurity = "something upstream needs a gradient"


def _put_back(table: HookTable, key: int, hook: Callable[..., Any]) -> None:
    if key in table:  # it may have removed itself
        table[key] = hook


def _run_disturbed(call: LayerCall, probe: Probe) -> torch.Tensor | None:
    """The layer's output with the probed sample's hidden states negated. It leaves the random state as it was."""
    hidden = call.hidden
    changed = hidden.clone()
    if changed.ndim == 3 and probe.row < len(changed):
        changed[probe.row, : probe.end] *= -1
    with generators_kept(hidden.device):
        return hidden_state(call.without_kv_cache().replacing(hidden, changed).run())
