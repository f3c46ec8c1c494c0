"""Stopping a run that has gone non-finite, which Trainer logs as a loss of 0.0."""

from typing import Any

import torch

from ..engines import ranks
from ..findings import Finding, tolerating_failure

NON_FINITE_STEPS = 3
# A loss scaler halves its scale on each skip, so no start-up takes this many.
SKIPPED_STEPS = 64


class DivergenceWatch:
    def __init__(self) -> None:
        self.batches: list[tuple[torch.Tensor, Any]] = []  # the loss and labels of each since the last step
        self.non_finite = self.skipped = 0
        self.scale = 0.0
        self.reported = self.is_broken = False

    def after_step(self, step: int, accelerator: Any) -> list[Finding]:
        """All ranks call it."""
        batches, self.batches = self.batches, []
        if not self.is_broken:
            self.is_broken = True
            with tolerating_failure("The watch for divergence"):
                self._count(batches, accelerator)
                self.is_broken = False
        # Ranks confer only every few steps, which keeps the cost out of the others.
        if self.reported or (ranks.world_size() > 1 and step % NON_FINITE_STEPS):
            return []
        self.reported = ranks.on_any(self.non_finite >= NON_FINITE_STEPS or self.skipped >= SKIPPED_STEPS)
        stuck = self.skipped >= SKIPPED_STEPS
        what, steps = ("gradients have", SKIPPED_STEPS) if stuck else ("loss has", NON_FINITE_STEPS)
        message = f"The {what} been NaN or inf for {steps} steps in a row, at step {step}. Trainer's log hides this."
        fix = "Resume from an earlier checkpoint with a lower learning rate; prefer --bf16 to fp16."
        return [Finding("non-finite", "error", message, fix)] if self.reported else []

    def _count(self, batches: list[tuple[torch.Tensor, Any]], accelerator: Any) -> None:
        if any(torch.isfinite(loss).all() and loss.any() for loss, _ in batches):
            self.non_finite = 0
        elif any(not torch.isfinite(loss).all() and _has_targets(labels) for loss, labels in batches):
            self.non_finite += 1
        self.skipped = self.skipped + 1 if self._step_was_skipped(accelerator) else 0

    def _step_was_skipped(self, accelerator: Any) -> bool:
        # A fused optimizer skips inside its kernel, and only the falling scale shows it.
        before, self.scale = self.scale, accelerator.scaler.get_scale() if accelerator.scaler else 1.0
        return bool(accelerator.optimizer_step_was_skipped or self.scale < before)


def _has_targets(labels: Any) -> bool:
    """A fully masked batch has a loss of 0/0 and does no harm. A language model never scores the first label."""
    if not isinstance(labels, torch.Tensor):
        return True
    scored = labels[..., 1:] if labels.ndim > 1 and labels.shape[-1] > 1 else labels
    return bool((scored != -100).any())
