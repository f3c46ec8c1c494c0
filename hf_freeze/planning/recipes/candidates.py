"""A draft of a recipe with all that the search asks about it: whether it fits, how well it learns, and how fast."""

import math
from enum import IntEnum
from functools import cached_property

from ...findings import FreezeError
from ..memory.memory_estimate import Estimator
from ..memory.memory_margins import comfortable_limit
from ..memory.run_memory import Estimate
from ..memory.streamed_bytes import Streaming
from ..memory.trained_on_host import MOST_OF_THE_HOST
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
        self.machine = source.machine
        self.run = draft.applied_to(request)
        self.gpu_limit = comfortable_limit(self.run.settings, self.machine.gpu)

    @cached_property
    def estimator(self) -> Estimator:
        return self.source.estimator(self.run.loading).with_options(**vars(self.run.options))

    @cached_property
    def can_be_planned(self) -> bool:
        """False where LoRA has no place in this model, or the run would be refused."""
        try:
            return self._bytes_without_activations > 0
        except FreezeError:
            return False

    @cached_property
    def _bytes_without_activations(self) -> int:
        return self.estimator.without_activations(self.run.settings, self.draft.n).total

    @property
    def might_fit(self) -> bool:
        """Whether it fits the GPU before its activations are counted. This needs no trace."""
        return self.can_be_planned and self._bytes_without_activations <= self.gpu_limit

    @property
    def is_far_too_large(self) -> bool:
        """Whether the rough formula already rules it out, which spares a trace."""
        if not self.might_fit:
            return True
        rough = self.estimator.without_tracing().estimate(self.run.settings, self.draft.n)
        return rough.total > _FAR_TOO_LARGE * self.machine.gpu

    @cached_property
    def _planned(self) -> tuple[Estimate, Streaming | None]:
        return self.source.estimate(self.estimator, self.run.settings, self.draft.n)

    @property
    def estimate(self) -> Estimate:
        return self._planned[0]

    @property
    def streaming(self) -> Streaming | None:
        return self._planned[1]

    @cached_property
    def disk_bytes(self) -> int:
        return self.source.disk_bytes(self.estimator, self.estimate)

    @property
    def fits(self) -> bool:
        """Whether it trains something, and fits the GPU, the host and the disk."""
        return (
            self.might_fit
            and self.estimate.trainable_parameters > 0
            and self.estimate.total <= self.gpu_limit
            and self.estimate.host_bytes <= (self.machine.host or math.inf)
            and self._leaves_room_on_the_host
            and self.disk_bytes <= (self.machine.disk or math.inf)
        )

    @property
    def _leaves_room_on_the_host(self) -> bool:
        """Whether the layers that train there leave some for sweeps."""
        host = self.machine.host or _USUAL_HOST * self.machine.gpu
        return self.trained_on_host <= MOST_OF_THE_HOST * host

    @cached_property
    def trained_on_host(self) -> int:
        """The bytes there of trainable weights, their gradients and their optimizer's state."""
        return self.estimator.host_training(self.run.settings, self.draft.n).n_bytes

    @cached_property
    def speed(self) -> Speed:
        return predict_speed(self.machine.card, self.estimator, self.run.settings, *self._planned)

    @cached_property
    def rough_speed(self) -> Speed:
        """Its speed by the formula, which needs no trace."""
        rough, settings = self.estimator.without_tracing(), self.run.settings
        return predict_speed(self.machine.card, rough, settings, *self.source.estimate(rough, settings, self.draft.n))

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
