"""The changes with which the trainable layers of a streamed run would fit a host that is too small for them."""

import copy
from dataclasses import replace
from typing import NamedTuple

from ..config.settings import RunSettings
from .fitting import Fit, Trial, first_that_fits
from .hardware import Machine
from .memory.memory_estimate import Estimator
from .recipes.drafts import ADAFACTOR, EIGHT_BIT


class WaysToFit(NamedTuple):
    """Each is enough by itself. None or False where there is no such way."""

    n: int | None
    optim: str | None
    without_masters: bool


class _OnHostAlone(Trial):
    """A run with no layer left on the device, so that it holds whatever the device turns out to have room for."""

    def might_fit(self, on_gpu: Fit = Fit.WELL) -> bool:
        return True

    def fits(self, on_gpu: Fit = Fit.WELL) -> bool:
        return self.on_host is not Fit.NO


def ways_to_fit(estimator: Estimator, settings: RunSettings, n: int, room: int, held_per_element: float) -> WaysToFit:
    """Find them for a run with `n` frozen layers, and a host with so many bytes free."""
    estimator = copy.copy(estimator)
    estimator.limit = 1
    run = _OnHostAlone(
        estimator, settings, n, Machine(estimator.limit, free_host=room, held_per_element=held_per_element)
    )
    more_frozen = [choice for choice in estimator.choices() if choice > n]
    smaller_optimizer = first_that_fits(
        (EIGHT_BIT, ADAFACTOR), lambda optim: replace(run, settings=settings.with_arguments(optim=optim))
    )
    can_drop_masters = estimator.options.trainable_dtype is not None and settings.precision != "fp16"
    without_masters = can_drop_masters and replace(run, estimator=estimator.with_options(trainable_dtype=None)).fits()
    return WaysToFit(first_that_fits(more_frozen, lambda n: replace(run, n=n)), smaller_optimizer, without_masters)
