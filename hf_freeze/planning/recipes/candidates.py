"""A draft of a recipe with all that the search asks about it: whether it fits, how well it learns, and how fast."""

from dataclasses import replace
from enum import IntEnum
from functools import cached_property

from ...findings import FreezeError
from ..fitting import Fit, Trial
from ..memory.memory_estimate import Estimator
from ..memory.run_memory import Estimate
from ..plan_request import Request
from ..planned_model import ModelSource
from ..times.step_time import Speed, predict_speed
from .drafts import ADAFACTOR, Draft

_FAR_TOO_LARGE = 1.2  # times the GPU's memory
_USUAL_HOST = 3  # likewise, if its size is not given


class Quality(IntEnum):
    """How well a kind of run learns, best first. The quality benchmark has not measured APPROXIMATE."""

    FULL = 0
    MOST_LAYERS = 1  # LoRA on all of them, or half of them whole
    SPACED = 2  # a tenth or more
    APPROXIMATE = 3  # a 4-bit base, or Adafactor
    FEW_LAYERS = 4


class Candidate:
    """One draft, applied to the user's run on the user's machine. What needs a trace is worked out when asked for."""

    def __init__(self, source: ModelSource, request: Request, draft: Draft) -> None:
        self.source, self.request, self.draft = source, request, draft
        self.machine = replace(source.machine, free_host=source.machine.host or _USUAL_HOST * source.machine.gpu)
        self.run = draft.applied_to(request)

    @cached_property
    def estimator(self) -> Estimator:
        return self.source.estimator(self.run.loading).with_options(**vars(self.run.options))

    @cached_property
    def trial(self) -> Trial:
        return Trial(self.estimator, self.run.settings, self.draft.n, self.machine, self.source)

    @cached_property
    def _rough_trial(self) -> Trial:
        """By the formula, which needs no trace."""
        return replace(self.trial, estimator=self.estimator.without_tracing())

    @cached_property
    def can_be_planned(self) -> bool:
        """False where LoRA has no place in this model, or the run would be refused."""
        try:
            return self.trial.least.total > 0
        except FreezeError:
            return False

    def might_fit(self, on_gpu: Fit = Fit.WELL) -> bool:
        """Whether it fits before its activations are counted. This needs no trace."""
        return self.can_be_planned and self.trial.might_fit(on_gpu)

    @property
    def is_far_too_large(self) -> bool:
        """Whether the rough formula already rules it out, which spares a trace."""
        return not self.might_fit() or self._rough_trial.estimate.total > _FAR_TOO_LARGE * self.machine.gpu

    @property
    def estimate(self) -> Estimate:
        return self.trial.estimate

    @cached_property
    def disk_bytes(self) -> int:
        return self.source.disk_bytes(self.estimator, self.estimate)

    def fits(self, on_gpu: Fit = Fit.WELL) -> bool:
        """Whether it fits, trains something, and has room on the disk."""
        if not (self.can_be_planned and self.trial.fits(on_gpu) and self.estimate.trainable_parameters):
            return False
        return self.machine.disk is None or self.disk_bytes <= self.machine.disk

    @cached_property
    def trained_on_host(self) -> int:
        """The bytes there of trainable weights, their gradients and their optimizer's state."""
        return self.estimator.host_training(self.run.settings, self.draft.n).n_bytes

    @cached_property
    def speed(self) -> Speed:
        return self._speed_of(self.trial)

    @cached_property
    def rough_speed(self) -> Speed:
        return self._speed_of(self._rough_trial)

    def _speed_of(self, trial: Trial) -> Speed:
        lengths = self.request.data.lengths
        return predict_speed(self.machine, trial.estimator, trial.settings, trial.estimate, trial.streaming, lengths)

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers in which something trains."""
        return self.estimator.select(self.draft.n).trainable_layers

    @property
    def depth(self) -> int:
        return self.estimator.selector.stack.depth

    @property
    def quality(self) -> Quality:
        """How well it would learn, by the share of layers that train and what it approximates."""
        draft = self.draft
        share = len(self.layers) / self.depth
        least_share = 0.75 if draft.lora else 0.1
        if share < least_share or len(self.layers) < min(3, self.depth):
            return Quality.FEW_LAYERS
        if draft.four_bit or draft.optim == ADAFACTOR:
            return Quality.APPROXIMATE
        if share == 1:
            return Quality.MOST_LAYERS if draft.lora else Quality.FULL
        if share >= 0.5 and not draft.lora:
            return Quality.MOST_LAYERS
        return Quality.SPACED
