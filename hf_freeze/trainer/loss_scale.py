"""Noticing a loss of the user's that Trainer takes for a share of the step's, though it is a whole mean."""

from typing import Any

import torch

from ..findings import Finding
from ..models.autograd_graph import divides_by
from ..models.torch_internals import as_plain_tensors
from ..models.tree import tensors_in
from .internals import Step
from .managed import ManagedTrainer


class _WatchedCount(torch.Tensor):
    """The number of labels in a step, which notes whether anything has used it."""

    is_used = False

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if isinstance(tensor, cls):
                tensor.is_used = True
        with as_plain_tensors():
            return function(*args, **(kwargs or {}))


class LossScaleWatch:
    """Watches the first training loss, under accumulation."""

    def __init__(self, trainer: ManagedTrainer) -> None:
        self.findings: list[Finding] = []
        self._trainer = trainer
        self._accumulated = trainer.args.gradient_accumulation_steps
        self.is_wanted = self._accumulated > 1 and trainer.behaviour.scales_own_loss and not trainer.is_compiled

    def compute_loss(self, original: Step, *args: Any, **kwargs: Any) -> Any:
        """Compute the loss, and see whether the first uses the count of labels."""
        count = kwargs.get("num_items_in_batch")
        if not (self.is_wanted and self._trainer.model.training and isinstance(count, torch.Tensor)):
            return original(*args, **kwargs)
        self.is_wanted = False
        watched = count.as_subclass(_WatchedCount)
        loss = original(*args, **{**kwargs, "num_items_in_batch": watched})
        if not watched.is_used and not divides_by(loss, self._accumulated):
            message = (
                "Your loss does not use num_items_in_batch, and Trainer does not divide it by the accumulation. If it "
                f"is a mean, the logged loss and the gradients are {self._accumulated} times too large."
            )
            fix = "Pass num_items_in_batch on to the model, or divide a summed loss by it."
            self.findings.append(Finding("loss-scale", "warning", message, fix))
        return loss
