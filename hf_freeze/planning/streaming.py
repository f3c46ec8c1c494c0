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
from .loading import LoadingPeak, loading_peak

DISK_BYTES_PER_SECOND = 5e9  # a good NVMe drive's; the run measures its own


@dataclass(frozen=True)
class Streaming:
    """How one rank streams. Sizes are bytes, of weights as they are stored."""

    in_memory: int  # of the streamed weights, pinned
    in_files: int  # the others, which are read from the disk for each copy
    waiting_inputs: int  # of the layers, between a sweep's forward and its backward
    batches_per_copy: int  # of a layer that backward crosses
    tokens_per_copy: int  # in those batches
    accumulation_to_hide: int | None  # None if backward crosses no streamed layer
    loading: LoadingPeak

    @property
    def disk_limit(self) -> str | None:
        """Words for the speed that the disk allows, or None if it holds back no layer that backward crosses."""
        if not (self.in_files and self.accumulation_to_hide):
            return None
        rate = self.tokens_per_copy * DISK_BYTES_PER_SECOND / (2 * self.in_files)
        return (
            f"reading them twice for every {self.tokens_per_copy:,} tokens allows at most {rate:,.0f} tokens a second "
            f"from a drive of {DISK_BYTES_PER_SECOND / 1e9:.0f} GB/s; more accumulation raises that, as far as the "
            "host holds the layers' inputs"
        )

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
    stream = estimator.storage(settings, estimate.n).stream
    streamed = estimator.stored_bytes(stream.names) if can_stay_in_files else estimate.streamed_bytes
    if not can_stay_in_files:
        room -= streamed
    tokens = estimator.seq_len * settings.argument("per_device_train_batch_size")
    waiting, batches, accumulation_to_hide = 0, 1, None
    if stream.crossed:
        accumulation_to_hide = math.ceil(estimate.visit_tokens / tokens)
        each = _bytes_parked_by_one_batch(estimator, estimate.n, tokens)
        accumulated = settings.argument("gradient_accumulation_steps")
        sweeps = math.ceil(accumulated / int(max(1, min(accumulated, room / each))))
        batches = math.ceil(accumulated / sweeps)
        waiting = batches * each if batches > 1 else 0

    in_memory = int(min(streamed, max(0, room - waiting))) if can_stay_in_files else streamed
    return Streaming(
        in_memory=in_memory,
        in_files=streamed - in_memory,
        waiting_inputs=waiting,
        batches_per_copy=batches,
        tokens_per_copy=batches * tokens,
        accumulation_to_hide=accumulation_to_hide,
        loading=loading_peak(estimator),
    )


def _bytes_parked_by_one_batch(estimator: Estimator, n: int, tokens: int) -> int:
    selection = estimator.select(n)
    item_size = next(dtype for dtype in estimator.loaded.dtypes.values() if dtype.is_floating_point).itemsize
    hidden_bytes = tokens * getattr(text_config(estimator.model), "hidden_size", 1) * item_size
    return bytes_to_park(hidden_bytes, crossed_layers=selection.stack.depth - selection.first_crossed)
