"""Running ahead: a window of batches passes through each streamed layer while that layer is on the device once."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device

from ..storage.held_weights import HeldWeights
from ..storage.link import Link
from .batch_queue import QueuedBatch
from .calls import BOUNDARY_INPUTS, TOKEN_INPUTS, DecoderCall, Inputs
from .closeness import is_close
from .layer_chain import LayerChain, PostponedBatch, UnsafeCall

# The shares of free memory that a window may take. It runs as a micro-batch enters the decoder, before that has any
# activations, and its results wait on the host.
SHARE_OF_DEVICE, SHARE_OF_HOST = 0.25, 0.05
_LEAST_TOKENS = 2048  # since a small layer's times are mostly noise
Forward = Callable[..., Any]  # the decoder's


class Candidate(NamedTuple):
    """A batch that could join a window, and the call of the decoder that it will lead to."""

    queued: QueuedBatch
    call: DecoderCall


class _Control(NamedTuple):
    """A batch that has really passed through the model, and the prefix's output for it."""

    inputs: Inputs
    output: torch.Tensor


class RunAhead:
    """Computes the prefix for many batches at once. The first window in each context also repeats a real batch."""

    def __init__(self, prefix: LayerChain, held: HeldWeights, link: Link, memory_limit: int | None) -> None:
        self.prefix, self.held, self.link, self.memory_limit = prefix, held, link, memory_limit
        self.rows_are_independent: set[str] = set()  # in these contexts, a row alone gave what it did in its batch
        self._controls: dict[str, _Control] = {}  # by context
        self._share_of_room = 1.0

    def add_control(self, call: DecoderCall, output: torch.Tensor) -> None:
        """Keep a real pass, which the next window in its context has to reproduce."""
        inputs = {name: value.clone() if torch.is_tensor(value) else value for name, value in call.inputs.items()}
        self._controls[call.context] = _Control(inputs, output.cpu())

    def forget(self, context: str) -> None:
        """Drop this context's control batch, and what checking it has shown."""
        self._controls.pop(context, None)
        self.rows_are_independent.discard(context)

    def window_tokens(self) -> int:
        """How many tokens a window should have."""
        return max(_LEAST_TOKENS, self.held.tokens_worth_a_loan())

    def run_window(
        self, forward: Forward, first: Candidate, later: Iterable[Candidate], at_least: int, checks_rows: bool
    ) -> None:
        """Run the prefix over `first` and some `later` batches, and put each result in its queued batch's `outputs`.

        Memory allowing, it takes `at_least` in all, and enough tokens to hide the layers' copies. With `checks_rows`,
        a context's first window also tests whether a row alone gives what it does in its batch.
        If the device runs out of memory none gets an output, and later windows are smaller.
        """
        context = first.call.context
        try:
            # The controls go first. If the layers share a batch's state out of our sight, in a global variable say,
            # the batches after them overwrite it, and the controls show that.
            controls = self._postpone_controls(forward, context, checks_rows)
            window = self._fill_window(forward, chain([first], later), at_least)
            self._run_layers([*controls, *(batch for _, batch in window)])
            self._check_controls(context, controls, checks_rows)
        except torch.OutOfMemoryError:
            self._share_of_room /= 4
            return
        for (queued, call), batch in window:
            queued.outputs[call.key] = self.link.to_host(batch.hidden)

    def _fill_window(
        self, forward: Forward, candidates: Iterable[Candidate], at_least: int
    ) -> list[tuple[Candidate, PostponedBatch]]:
        """Embed one candidate after another and record its layer calls, until there are enough tokens or no room."""
        device_room = SHARE_OF_DEVICE * self.link.room(self.memory_limit)
        host_room = SHARE_OF_HOST * self.link.host_room()
        room = self._share_of_room * min(device_room, host_room)
        tokens_wanted = self.window_tokens()
        window = []
        for candidate in candidates:
            batch = self.prefix.postpone(forward, send_to_device(candidate.call.inputs, self.link.device))
            window.append((candidate, batch))
            tokens_wanted -= candidate.call.ids.numel()
            room -= batch.n_bytes
            if room <= 0 or (tokens_wanted <= 0 and len(window) >= at_least):
                break
        return window

    def _run_layers(self, batches: list[PostponedBatch]) -> None:
        """Copy each layer of the prefix to the device once, and pass all the batches through it."""
        tokens = sum(batch.tokens for batch in batches)
        for index, layer in enumerate(self.prefix.layers):
            with self.held.lend(layer, tokens):
                for batch in batches:
                    batch.run_layer(index)

    def _postpone_controls(self, forward: Forward, context: str, checks_rows: bool) -> list[PostponedBatch]:
        """This context's control batch if it has one, and with `checks_rows` that batch's first row by itself."""
        if context not in self._controls:
            return []
        inputs = self._controls[context].inputs
        controls = [self.prefix.postpone(forward, inputs)]
        if checks_rows and not any(name in inputs for name in BOUNDARY_INPUTS):
            first_row = {name: inputs[name][:1] for name in TOKEN_INPUTS if name in inputs}
            controls.append(self.prefix.postpone(forward, inputs | first_row))
        return controls

    def _check_controls(self, context: str, controls: list[PostponedBatch], checks_rows: bool) -> None:
        """Raise UnsafeCall unless the control gave what it did inside the model."""
        if not controls:
            return
        expected = self._controls.pop(context).output
        whole, fewest_rows = controls[0].hidden, controls[-1].hidden
        if not is_close(expected, whole):
            raise UnsafeCall("the layers give another result when they are run apart from the model")
        if checks_rows and is_close(expected[: len(fewest_rows)], fewest_rows):
            self.rows_are_independent.add(context)
