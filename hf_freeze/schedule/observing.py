"""Watching one real pass through the prefix, to see whether its output is all that the rest of the model needs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from ..models.torch_internals import HookTable, write_count
from ..models.tree import hidden_state, tensors_in
from .closeness import is_close_in_every_token
from .layer_state import users_hooks
from .prefix import LayerCall, Prefix


class Probe(NamedTuple):
    """The first sample of a packed row. Changing it shows whether it leaks into the samples after it."""

    row: int
    end: int


class ObservedPass:
    """One pass in which the layers really run, and what it has shown."""

    def __init__(self, prefix: Prefix, ids: torch.Tensor, probe: Probe | None = None) -> None:
        """With a `probe`, each layer runs once more, with that sample changed."""
        self.output: torch.Tensor | None = None  # of the last layer
        self.impurity: str | None = None  # why the output cannot stand for the layers
        self.leaks = False  # from one packed sample into the next
        self._prefix, self._ids, self._probe = prefix, ids, probe
        self._random_state = _random_state(ids.device)
        self._calls = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A context for one call of the decoder, which observes the prefix's layers and the user's hooks on them.

        Afterwards `output`, `impurity` and `leaks` hold what was seen.
        """
        with self._prefix.intercepted(self._run_layer), ExitStack() as undo:
            for table, key in users_hooks(self._prefix.modules()):
                undo.callback(_put_back, table, key, table[key])
                table[key] = partial(self._run_hook, table[key])
            yield
        if self._calls != len(self._prefix.layers) and not self.impurity:
            self.impurity = "the frozen layers do not run exactly once each"

    def _run_layer(self, index: int, call: LayerCall) -> Any:
        """Run one layer, and note any reason why it cannot be skipped. The last layer's output is kept."""
        # A layer could hand something on by writing into a dict or a list that it is given.
        shared = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, dict | list)]
        shared_before = list(map(id, tensors_in(shared)))
        disturbed = _run_disturbed(call, self._probe) if self._probe else None
        output = call.run()
        self._calls += 1
        self._prefix.note_output(index, output)

        hidden, *others = output if isinstance(output, tuple | list) else [output]
        is_by_token = isinstance(hidden, torch.Tensor) and hidden.ndim == 3 and hidden.shape[:2] == self._ids.shape
        if self._probe and disturbed is not None and is_by_token:
            row, end = self._probe
            self.leaks |= not is_close_in_every_token(disturbed[row, end:], hidden[row, end:])

        if any(other is not None for other in others) or shared_before != list(map(id, tensors_in(shared))):
            self.impurity = "more than the hidden state leaves a frozen layer"
        elif not is_by_token:
            self.impurity = "the hidden state is not laid out as batch, sequence, features"
        elif hidden.requires_grad:
            self.impurity = "something upstream needs a gradient"
        elif index == len(self._prefix.layers) - 1:
            self.output = hidden.clone()  # a later layer may write to it
            if not all(map(torch.equal, self._random_state, _random_state(self._ids.device))):
                self.impurity = "the frozen prefix is random (dropout, NEFTune or router jitter)"
        return output

    def _run_hook(self, hook: Callable[..., Any], *args: Any) -> Any:
        """Run a hook of the user's, and note if it returns something or writes to its arguments."""
        writes_before = list(map(write_count, tensors_in(args)))
        result = hook(*args)
        if result is not None or writes_before != list(map(write_count, tensors_in(args))):
            self.impurity = "a hook of your own changes what a frozen layer computes"
        return result


def _put_back(table: HookTable, key: int, hook: Callable[..., Any]) -> None:
    if key in table:  # it may have removed itself
        table[key] = hook


def _run_disturbed(call: LayerCall, probe: Probe) -> torch.Tensor | None:
    """The layer's output with the probed sample's hidden states negated. It leaves the random state as it was."""
    hidden = call.hidden
    changed = hidden.clone()
    if changed.ndim == 3 and probe.row < len(changed):
        changed[probe.row, : probe.end] *= -1
    with torch.random.fork_rng([] if hidden.is_cpu else [hidden.device]):
        return hidden_state(call.without_kv_cache().replacing(hidden, changed).run())


def _random_state(device: torch.device) -> list[torch.Tensor]:
    """The states of the host's generator and of the device's."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states
