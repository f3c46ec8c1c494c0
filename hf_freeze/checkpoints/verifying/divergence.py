"""Stopping a run that has gone non-finite, which Trainer logs as a loss of 0.0."""

from typing import TYPE_CHECKING

import torch

from ...config.dialect import new_rate_option
from ...engines import ranks
from ...findings import Finding, tolerating_failure

if TYPE_CHECKING:
    from accelerate import Accelerator

NON_FINITE_STEPS = 3
# A loss scaler halves its scale on each skip, so no start-up takes this many.
SKIPPED_STEPS = 64
_IGNORED_LABEL = -100

LossAndLabels = tuple[torch.Tensor, object]


class DivergenceWatch:
    """Counts the optimizer steps in a row that had a non-finite loss, or that the loss scaler skipped."""

    def __init__(self) -> None:
        self.batches: list[LossAndLabels] = []  # the micro-batches since the last step; the caller appends them
        self.non_finite = 0
        self.skipped = 0
        self.scale = 0.0  # the loss scale after the last step
        self.reported = False
        self.is_broken = False  # our own counting failed once, and is not tried again

    def after_step(self, step: int, accelerator: "Accelerator") -> list[Finding]:
        """Count an optimizer step, and return an error, once, if the run has diverged. All ranks must call it."""
        batches, self.batches = self.batches, []
        if not self.is_broken:
            self.is_broken = True  # stays so if _count raises
            with tolerating_failure("The watch for divergence"):
                self._count(batches, accelerator)
                self.is_broken = False
        if self.reported:
            return []
        # Ranks compare their counts only every few steps, which keeps that cost out of the other steps.
        if ranks.world_size() > 1 and step % NON_FINITE_STEPS != 0:
            return []
        self.reported = ranks.on_any(self.non_finite >= NON_FINITE_STEPS or self.skipped >= SKIPPED_STEPS)
        if not self.reported:
            return []
        return [self._error(step)]

    def _error(self, step: int) -> Finding:
        if self.skipped >= SKIPPED_STEPS:
            what, steps = "gradients have", SKIPPED_STEPS
        else:
            what, steps = "loss has", NON_FINITE_STEPS
        message = f"The {what} been NaN or inf for {steps} steps in a row, at step {step}. Trainer's log hides this."
        fix = (
            f"Resume from an earlier checkpoint with a lower learning rate and {new_rate_option()}; "
            "prefer bf16 to fp16."
        )
        return Finding("non-finite", "error", message, fix)

    def _count(self, batches: list[LossAndLabels], accelerator: "Accelerator") -> None:
        """Extend or reset the runs of non-finite steps and of skipped steps, given one step's micro-batches.

        A step with only zero losses or fully masked micro-batches proves nothing, and leaves `non_finite` as it is.
        """
        if any(torch.isfinite(loss).all() and loss.any() for loss, _ in batches):
            self.non_finite = 0
        elif any(not torch.isfinite(loss).all() and _has_targets(labels) for loss, labels in batches):
            self.non_finite += 1
        if self._step_was_skipped(accelerator):
            self.skipped += 1
        else:
            self.skipped = 0

    def _step_was_skipped(self, accelerator: "Accelerator") -> bool:
        """Return whether the loss scaler skipped this step. Call it once a step: it remembers the scale."""
        previous_scale = self.scale
        self.scale = accelerator.scaler.get_scale() if accelerator.scaler else 1.0
        # A fused optimizer skips inside its kernel, and only the falling scale shows it.
        return bool(accelerator.optimizer_step_was_skipped or self.scale < previous_scale)


def _has_targets(labels: object) -> bool:
    """Return whether any label is scored. If none is, the loss is 0/0, which does no harm."""
    if not isinstance(labels, torch.Tensor):
        return True
    scored = labels
    if labels.ndim > 1 and labels.shape[-1] > 1:
        scored = labels[..., 1:]  # a language model never scores the first label
    return bool((scored != _IGNORED_LABEL).any())
