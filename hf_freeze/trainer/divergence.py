"""Stopping a run that has gone non-finite, which Trainer logs as a loss of 0.0."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ..engines import ranks
from ..findings import Finding
from .context import Context, show, stop_for

NON_FINITE_STEPS = 3
# A loss scaler halves its scale on each skip, so no start-up takes this many.
SKIPPED_STEPS = 64


class DivergenceWatch:
    def __init__(self, context: Context, undo: ExitStack) -> None:
        self.handle, self.options = context.handle, context.verifying
        self.batches: list[tuple[torch.Tensor, Any]] = []
        self.non_finite = self.skipped = 0
        self.scale = 0.0
        self.reported = False
        undo.enter_context(self.handle.around("training_step", self._training_step))

    def _training_step(self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        loss = step(model, inputs, *args, **kwargs)
        self.batches.append((loss, labels))
        return loss

    def after_step(self) -> None:
        batches, self.batches = self.batches, []
        if any(torch.isfinite(loss).all() and loss.any() for loss, _ in batches):
            self.non_finite = 0
        elif any(not torch.isfinite(loss).all() and _has_targets(labels) for loss, labels in batches):
            self.non_finite += 1
        self.skipped = self.skipped + 1 if self._step_was_skipped() else 0
        # Ranks confer only every few steps, which keeps the cost out of the others.
        if self.reported or (ranks.world_size() > 1 and self.handle.state.global_step % NON_FINITE_STEPS):
            return
        if ranks.on_any(self.non_finite >= NON_FINITE_STEPS or self.skipped >= SKIPPED_STEPS):
            self.reported = True
            stuck = self.skipped >= SKIPPED_STEPS
            what = (
                f"gradients have been NaN or inf for {SKIPPED_STEPS}"
                if stuck
                else f"loss has been NaN or inf for {NON_FINITE_STEPS}"
            )
            message = f"The {what} steps in a row, at step {self.handle.state.global_step}. Trainer's log hides this."
            fix = "Resume from an earlier checkpoint with a lower learning rate; prefer --bf16 to fp16."
            goes_on = self.options is not None and self.options.on_corrupt == "warn"
            (show if goes_on else stop_for)([Finding("non-finite", "error", message, fix)])

    def _step_was_skipped(self) -> bool:
        accelerator = self.handle.accelerator
        # A fused optimizer skips inside its kernel, and only the falling scale shows it.
        before, self.scale = self.scale, accelerator.scaler.get_scale() if accelerator.scaler else 1.0
        return bool(accelerator.optimizer_step_was_skipped or self.scale < before)


def _has_targets(labels: Any) -> bool:
    """A fully masked batch has a loss of 0/0 and does no harm. A language model never scores the first label."""
    if not isinstance(labels, torch.Tensor):
        return True
    scored = labels[..., 1:] if labels.ndim > 1 and labels.shape[-1] > 1 else labels
    return bool((scored != -100).any())
