"""The one line with which a run ends: what trained, the peak memory, the speed, and which saves were verified."""

import sys
import time
from collections.abc import Mapping

import psutil
import torch

from ..engines import ranks
from ..findings import tell
from ..freezing.selection import Selection
from ..text import count, size, some, spans


class RunSummary:
    """Counts tokens and seconds during training. Evaluation and saves are left out of the speed."""

    def __init__(self, device: torch.device) -> None:
        self.verified: list[str] = []  # the checkpoints that were found sound
        self._device = device
        self._tokens: int | torch.Tensor = 0  # a sum on the device, so that counting never waits for it
        self._seconds = 0.0
        self._step_began: float | None = None

    def add_batch(self, batch: object) -> None:
        """Count a micro-batch's tokens, without its padding. The first of a step also starts the clock."""
        if self._step_began is None:
            self._step_began = time.perf_counter()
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

    def tell(self, selection: Selection | None, predicted_speed: str | None) -> None:
        """Print the line. All ranks call it: tokens are added up, and the memory is that of the fullest."""
        tokens = sum(ranks.gather(int(self._tokens)))
        peak = max(ranks.gather(self._peak_bytes()))
        parts = []
        if selection is not None:
            layers = f"layers {spans(selection.trainable_layers)}" if selection.trainable_layers else "no layer"
            parts.append(f"trained {layers} ({count(selection.trainable_parameters)} parameters)")
        parts.append(f"peak {'GPU' if self._device.type == 'cuda' else 'host'} memory {size(peak)}")
        if tokens and self._seconds:
            beside = f" ({predicted_speed})" if predicted_speed else ""
            parts.append(f"{tokens / self._seconds:,.0f} tokens a second{beside}")
        parts.append(f"verified {some(self.verified[::-1])}" if self.verified else "no checkpoint verified")
        tell(f"finished: {'; '.join(parts)}")

    def _peak_bytes(self) -> int:
        """This process's peak memory: that allocated for tensors on a GPU, or without one its peak resident size."""
        if self._device.type == "cuda":
            return int(torch.cuda.max_memory_allocated(self._device))
        if sys.platform == "win32":
            return int(psutil.Process().memory_info().peak_wset)
        import resource

        unit = 1 if sys.platform == "darwin" else 1024  # ru_maxrss is in bytes on macOS, and KiB on Linux
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
