"""Taking a window of batches through each streamed layer in one visit."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from accelerate.utils import send_to_device

from ..storage import host_memory
from ..storage.streamer import Streamer
from .batch_queue import QueuedBatch
from .calls import TOKEN_INPUTS, DecoderCall, UnsafeCall
from .prefix import Captured, Prefix, is_close

# Of what is free. A visit comes between steps, and its results wait on the host, so it adds nothing to a step's peak.
_SHARE_OF_DEVICE, _SHARE_OF_HOST = 0.25, 0.05
_LEAST_TOKENS = 2048  # since a small layer's times are mostly noise


class RunAhead:
    def __init__(self, prefix: Prefix, streamer: Streamer, memory_limit: int | None) -> None:
        self.prefix, self.streamer, self.memory_limit = prefix, streamer, memory_limit
        self.rows_are_independent: set[str] = set()  # in these contexts, a row alone gave what it did in its batch
        self._controls: dict[str, tuple[DecoderCall, torch.Tensor]] = {}
        self._share = 1.0

    def add_control(self, call: DecoderCall, output: torch.Tensor) -> None:
        """A real pass, which the next visit in its context has to reproduce."""
        inputs = {
            name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in call.inputs.items()
        }
        self._controls[call.context] = replace(call, inputs=inputs), output.cpu()

    def forget(self, context: str) -> None:
        self._controls.pop(context, None)
        self.rows_are_independent.discard(context)

    def window_tokens(self) -> int:
        return max(_LEAST_TOKENS, self.streamer.link.headroom * self.streamer.tokens_to_hide_a_copy)

    def visit(self, coming: Iterable[tuple[QueuedBatch, DecoderCall]], at_least: int, checks_rows: bool) -> None:
        """Fills in the first batches' outputs: `at_least` of them, and enough to hide the copies, memory allowing."""
        link, wanted = self.streamer.link, self.window_tokens()
        room = self._share * min(_SHARE_OF_DEVICE * link.room(self.memory_limit), _SHARE_OF_HOST * host_memory.room())
        window: list[tuple[QueuedBatch, DecoderCall, Captured]] = []
        try:
            for batch, call in coming:
                window.append((batch, call, self.prefix.capture(send_to_device(call.inputs, link.device))))
                wanted, room = wanted - call.ids.numel(), room - window[-1][2].n_bytes
                if room <= 0 or (wanted <= 0 and len(window) >= at_least):
                    break
            self._run([captured for *_, captured in window], window[0][1].context, checks_rows)
        except torch.OutOfMemoryError:
            self._share /= 4
            return
        for batch, call, captured in window:
            batch.outputs[call.key] = link.to_host(captured.hidden)

    def _run(self, window: list[Captured], context: str, checks_rows: bool) -> None:
        control, expected = self._controls.get(context, (None, None))
        calls = [] if control is None else [control.inputs]
        if control and checks_rows and not any(name.startswith(("cu_", "seq_")) for name in control.inputs):
            calls.append(
                control.inputs | {name: control.inputs[name][:1] for name in TOKEN_INPUTS if name in control.inputs}
            )
        checks = list(map(self.prefix.capture, calls))
        tokens = sum(captured.hidden.shape[:-1].numel() for captured in (*window, *checks))
        for index, layer in enumerate(self.prefix.layers):
            with self.streamer.lent(layer, tokens):
                for captured in (*window, *checks):
                    captured.advance(index)
        self._controls.pop(context, None)
        if expected is not None and not is_close(expected, checks[0].hidden):
            raise UnsafeCall("the layers give another result when they are run apart from the model")
        if expected is not None and checks_rows and is_close(expected[: len(checks[-1].hidden)], checks[-1].hidden):
            self.rows_are_independent.add(context)
