"""Where a planned run's streamed weights are on the host, and how many tokens share each copy of a layer."""

import math
from dataclasses import dataclass

from ..config.settings import RunSettings
from ..models.tree import text_config
from ..schedule.run_ahead import SHARE_OF_DEVICE, SHARE_OF_HOST
from ..storage.host_memory import PINNABLE_SHARE
from ..storage.parking import bytes_to_park
from ..storage.transfers import STAGING_BUFFERS, STAGING_BYTES
from ..text import size
from .estimate import Estimate, Estimator


@dataclass(frozen=True)
class Streaming:
    """How one rank streams. Sizes are bytes, of weights as they are stored."""

    in_memory: int  # of the streamed weights, pinned
    in_files: int  # the others, which are read from the disk for each copy
    waiting_inputs: int  # of the layers, between a sweep's forward and its backward
    prefix_bytes: int  # of the streamed layers that backward does not reach
    crossed_bytes: int  # of the others
    tokens_per_window: int  # the most that can share a copy of the former
    batches_per_copy: int  # of the latter
    shares_copies: bool  # all of a step's micro-batches do

    @property
    def host_bytes(self) -> int:
        staging = STAGING_BUFFERS * STAGING_BYTES if self.in_files else 0
        return self.in_memory + self.waiting_inputs + staging

    @property
    def share_in_files(self) -> float:
        return self.in_files / (self.in_files + self.in_memory)

    @property
    def place(self) -> str:
        """Words for where the weights are."""
        if not self.in_files:
            return "pinned on the host"
        return f"pinned on the host but for {size(self.in_files)}, which are read from their files for each copy"


def plan_streaming(
    estimator: Estimator, settings: RunSettings, estimate: Estimate, host: int | None, can_stay_in_files: bool
) -> Streaming:
    """Divide the `host` bytes of all ranks as a run does: first the layers' inputs, and then weights to pin."""
    free = math.inf if host is None else (host - estimate.host_bytes) / (settings.world_size or 1)
    room = PINNABLE_SHARE * free
    stream = estimator.storage(settings, estimate.n).stream
    streamed = estimator.stored_bytes(stream.names) if can_stay_in_files else estimate.streamed_bytes
    if not can_stay_in_files:
        room -= streamed

    tokens = estimator.seq_len * settings.sequences_per_batch
    token_bytes = hidden_bytes_of_a_token(estimator)
    accumulated = settings.argument("gradient_accumulation_steps")
    calls_model_once = not settings.task.extra_passes  # or each micro-batch pays for its own copies
    waiting, batches = 0, 1
    if stream.crossed and calls_model_once:
        selection = estimator.select(estimate.n)
        each = bytes_to_park(tokens * token_bytes, crossed_layers=selection.stack.depth - selection.first_crossed)
        sweeps = math.ceil(accumulated / int(max(1, min(accumulated, room / each))))
        batches = math.ceil(accumulated / sweeps)
        waiting = batches * each if batches > 1 else 0

    # A window runs between two micro-batches, when there are no activations.
    in_use = estimate.total - estimate.parts["activations"] - estimate.parts["logits"]
    window_bytes = min(
        SHARE_OF_DEVICE * ((estimator.limit or 0) - in_use), SHARE_OF_HOST * (free - min(room, streamed))
    )
    in_memory = int(min(streamed, max(0, room - waiting))) if can_stay_in_files else streamed
    layers = [part for part in stream.parts if part.layer is not None]
    return Streaming(
        in_memory=in_memory,
        in_files=streamed - in_memory,
        waiting_inputs=waiting,
        prefix_bytes=estimator.stored_bytes(name for part in layers if not part.is_crossed for name in part.names),
        crossed_bytes=estimator.stored_bytes(name for part in stream.crossed for name in part.names),
        tokens_per_window=max(tokens, int(window_bytes / token_bytes)) if calls_model_once else tokens,
        batches_per_copy=batches,
        shares_copies=calls_model_once and batches == accumulated,
    )


def hidden_bytes_of_a_token(estimator: Estimator) -> int:
    """Return the size of one token's state between two layers."""
    item_size = next(dtype for dtype in estimator.loaded.dtypes.values() if dtype.is_floating_point).itemsize
    return int(getattr(text_config(estimator.model), "hidden_size", 1) * item_size)
