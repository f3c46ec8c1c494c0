"""Where a planned run's streamed weights are on the host, and how many tokens share each copy of a layer."""

import math
from dataclasses import dataclass

from ..config.settings import RunSettings
from ..models.tree import text_config
from ..storage.host_memory import PINNABLE_SHARE
from ..storage.parking import bytes_to_park
from ..storage.transfers import STAGING_BUFFERS, STAGING_BYTES
from ..text import size
from .estimate import Estimate, Estimator


@dataclass(frozen=True)
class Streaming:
    """How one rank streams. Sizes are bytes."""

    in_memory: int = 0  # of the streamed weights, pinned
    in_files: int = 0  # the others, which are read from the disk for each copy
    waiting_inputs: int = 0  # of the layers, between a sweep's forward and its backward
    batches_per_copy: int = 1  # of a layer that backward crosses
    accumulation_to_hide: int | None = None  # None if backward crosses no streamed layer

    @property
    def host_bytes(self) -> int:
        staging = STAGING_BUFFERS * STAGING_BYTES if self.in_files else 0
        return self.in_memory + self.waiting_inputs + staging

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
    room = math.inf if host is None else PINNABLE_SHARE * (host - estimate.host_bytes) / (settings.world_size or 1)
    if not can_stay_in_files:
        room -= estimate.streamed_bytes
    waiting, batches_per_copy, accumulation_to_hide = 0, 1, None
    if estimator.storage(settings, estimate.n).stream.crossed:
        tokens = estimator.seq_len * settings.argument("per_device_train_batch_size")
        accumulation_to_hide = math.ceil(estimate.visit_tokens / tokens)
        each = _bytes_parked_by_one_batch(estimator, estimate.n, tokens)
        batches_per_copy = int(max(1, min(settings.argument("gradient_accumulation_steps"), room / each)))
        waiting = batches_per_copy * each if batches_per_copy > 1 else 0

    in_memory = estimate.streamed_bytes
    if can_stay_in_files:
        in_memory = int(min(in_memory, max(0, room - waiting)))
    return Streaming(in_memory, estimate.streamed_bytes - in_memory, waiting, batches_per_copy, accumulation_to_hide)


def _bytes_parked_by_one_batch(estimator: Estimator, n: int, tokens: int) -> int:
    selection = estimator.select(n)
    item_size = next(dtype for dtype in estimator.loaded.dtypes.values() if dtype.is_floating_point).itemsize
    hidden_bytes = tokens * getattr(text_config(estimator.model), "hidden_size", 1) * item_size
    return bytes_to_park(hidden_bytes, crossed_layers=selection.stack.depth - selection.first_crossed)
