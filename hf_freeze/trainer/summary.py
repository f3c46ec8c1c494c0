"""A run's speed and memory: in each of Trainer's logs, and in the one line with which the run ends."""

import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import psutil
import torch

from ..engines import ranks
from ..findings import tell
from ..freezing.selection import Selection
from ..storage.copy_waits import CopyWaits
from ..text import count, size, some, spans

_GIB = 2**30


class _Totals(NamedTuple):
    tokens: int = 0
    seconds: float = 0
    waiting_seconds: float = 0


class RunSummary:
    """Counts tokens and seconds during training. Evaluation and saves are left out of the speed."""

    def __init__(self, device: torch.device) -> None:
        self.verified: list[str] = []  # the checkpoints that were found sound
        self.waits: CopyWaits | None = None  # of a run that streams
        self._device = device
        self._tokens: int | torch.Tensor = 0  # a sum on the device, so that counting never waits for it
        self._seconds = 0.0
        self._waiting_seconds = 0.0
        self._step_began: float | None = None
        self._at_last_log = _Totals()

    def add_batch(self, batch: object) -> None:
        """Count a micro-batch's tokens, without its padding. The first of a step also starts the clock."""
        if self._step_began is None:
            self._step_began = time.perf_counter()
            if self.waits:
                self.waits.is_timing = True
        if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), torch.Tensor):
            return
        mask = batch.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
            self._tokens = self._tokens + mask.count_nonzero()
        else:
            self._tokens = self._tokens + ids.numel()

    def end_step(self) -> None:
        """Stop the clock at the end of an optimizer step."""
        if self._step_began is not None:
            self._seconds += time.perf_counter() - self._step_began
            self._step_began = None
        if self.waits:
            self.waits.is_timing = False

    def _totals(self) -> _Totals:
        tokens = int(self._tokens)
        self._waiting_seconds += self.waits.take_seconds() if self.waits else 0
        return _Totals(tokens, self._seconds, self._waiting_seconds)

    def add_to_log(self, logs: dict[str, Any]) -> None:
        """Add the figures since the last such entry to one with a training loss.

        They are this rank's, with its tokens taken for every rank's: a script may log on one rank alone.
        """
        if "loss" not in logs or self._seconds == self._at_last_log.seconds:
            return
        totals = self._totals()
        tokens, seconds, waiting = (now - before for now, before in zip(totals, self._at_last_log, strict=True))
        self._at_last_log = totals
        figures = {f"peak_{name.lower()}_memory_gib": round(peak / _GIB, 3) for name, peak in self._peaks().items()}
        if tokens:
            figures["tokens_per_second"] = round(tokens * ranks.world_size() / seconds, 1)
        if self.waits:
            figures["copy_wait_share"] = round(min(1, waiting / seconds), 3)
        for name, value in figures.items():
            logs.setdefault(name, value)

    def tell(self, selection: Selection | None, predicted_speed: str | None) -> None:
        """Print the line. All ranks call it: tokens are added up, and the memory is that of the fullest."""
        totals = self._totals()
        tokens, peaks = sum(ranks.gather(totals.tokens)), ranks.gather(self._peaks())
        parts = []
        if selection is not None:
            layers = f"layers {spans(selection.trainable_layers)}" if selection.trainable_layers else "no layer"
            parts.append(f"trained {layers} ({count(selection.trainable_parameters)} parameters)")
        parts += [f"peak {name} memory {size(max(peak[name] for peak in peaks))}" for name in peaks[0]]
        if tokens and totals.seconds:
            beside = f" ({predicted_speed})" if predicted_speed else ""
            parts.append(f"{tokens / totals.seconds:,.0f} tokens a second{beside}")
        if self.waits and totals.seconds:
            parts.append(f"waited for copies {min(1, totals.waiting_seconds / totals.seconds):.0%} of the time")
        parts.append(f"verified {some(self.verified[::-1])}" if self.verified else "no checkpoint verified")
        tell(f"finished: {'; '.join(parts)}")

    def _peaks(self) -> dict[str, int]:
        """This process's peaks: of what is allocated for tensors on its GPU, and of its resident size."""
        on_gpu = {"GPU": int(torch.cuda.max_memory_allocated(self._device))} if self._device.type == "cuda" else {}
        return on_gpu | {"host": _peak_resident_bytes()}


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024  # ru_maxrss is in bytes on macOS, and KiB on Linux
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
