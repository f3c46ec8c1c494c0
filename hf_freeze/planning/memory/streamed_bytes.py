"""Where a planned run's streamed weights are on the host, and how many tokens share each copy of a layer."""

import math
from dataclasses import dataclass

from ...config.settings import RunSettings
from ...models.tree import text_config
from ...schedule.sweep_sizes import SHARE_FOR_PREDICTED, batches_in_first_sweep, waiting_bytes
from ...storage.host_memory import room_to_pin
from ...storage.layer_copy import STAGING_BUFFERS, STAGING_BYTES
from ...text import size
from .memory_estimate import Estimator
from .run_memory import Estimate

_MOST_TOKENS = 2**30  # for a host of no given size


@dataclass(frozen=True)
class Streaming:
    """How one rank streams. Sizes are bytes, of weights as they are stored."""

    in_memory: int  # of the frozen streamed weights, pinned
    in_files: int  # the others, which are read from the disk for each copy
    waiting_inputs: int  # of the layers, between a sweep's forward and its backward
    prefix_bytes: int  # of the streamed layers that backward does not reach
    crossed_bytes: int  # of the other frozen ones
    trained_bytes: int  # of the trainable ones, which are always in memory
    tokens_per_window: int  # the most that can share a copy of the former
    batches_per_copy: int  # of the latter
    shares_copies: bool  # all of a step's micro-batches do

    @property
    def host_bytes(self) -> int:
        staging = STAGING_BUFFERS * STAGING_BYTES if self.in_files else 0
        return self.in_memory + self.waiting_inputs + staging

    @property
    def share_in_files(self) -> float:
        return self.in_files / (self.in_files + self.in_memory) if self.in_files else 0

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
    stream = estimator.storage(settings, estimate.n).stream
    streamed = estimator.stored_bytes(stream.names) if can_stay_in_files else stream.n_bytes
    if not can_stay_in_files:
        free -= streamed

    tokens = estimator.seq_len * settings.sequences_per_batch
    token_bytes = hidden_bytes_of_a_token(estimator)
    accumulated = settings.argument("gradient_accumulation_steps")
    waiting, batches = 0, 1
    if stream.is_swept_backward(settings):
        selection = estimator.select(estimate.n)
        each = waiting_bytes(tokens * token_bytes, kept_inputs=selection.stack.depth - selection.first_crossed)
        batches = max(1, batches_in_first_sweep([each] * accumulated, room_to_pin(free, reserved=0)))
        waiting = batches * each

    in_memory = int(min(streamed, room_to_pin(free, waiting))) if can_stay_in_files else streamed
    left_over = free - waiting - (in_memory if can_stay_in_files else 0)
    predicted_tokens = min(SHARE_FOR_PREDICTED * left_over / waiting_bytes(token_bytes, kept_inputs=0), _MOST_TOKENS)
    layers = [part for part in stream.parts if part.layer is not None]
    return Streaming(
        in_memory=in_memory,
        in_files=streamed - in_memory,
        waiting_inputs=waiting,
        prefix_bytes=estimator.stored_bytes(name for part in layers if not part.is_crossed for name in part.names),
        crossed_bytes=estimator.stored_bytes(name for part in stream.crossed for name in part.names),
        trained_bytes=sum(part.n_bytes for part in stream.trained),
        tokens_per_window=accumulated * tokens + max(0, int(predicted_tokens)) if settings.may_sweep else tokens,
        batches_per_copy=batches,
        shares_copies=settings.may_sweep and batches == accumulated,
    )


def hidden_bytes_of_a_token(estimator: Estimator) -> int:
    """Return the size of one token's state between two layers."""
    item_size = next(dtype for dtype in estimator.loaded.dtypes.values() if dtype.is_floating_point).itemsize
    return int(getattr(text_config(estimator.model), "hidden_size", 1) * item_size)
