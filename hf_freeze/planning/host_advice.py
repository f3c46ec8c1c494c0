"""The changes with which the trainable layers of a streamed run would fit a host that is too small for them."""

from typing import NamedTuple

from ..config.settings import RunSettings
from .memory.memory_estimate import Estimator
from .recipes.drafts import ADAFACTOR, EIGHT_BIT


class WaysToFit(NamedTuple):
    """Each is enough by itself. None or False where there is no such way."""

    n: int | None
    optim: str | None
    without_masters: bool


def ways_to_fit(estimator: Estimator, settings: RunSettings, n: int, room: int, held_per_element: float) -> WaysToFit:
    """Find them for a run with `n` frozen layers, and a host with so many bytes free."""

    def fits(estimator: Estimator, settings: RunSettings, n: int) -> bool:
        # With no layer left on the device, so that it holds whatever the device turns out to have room for.
        return estimator.most_host_training(settings, n).beyond(held_per_element) <= room

    more_frozen = (choice for choice in estimator.choices() if choice > n and fits(estimator, settings, choice))
    smaller = (optim for optim in (EIGHT_BIT, ADAFACTOR) if fits(estimator, settings.with_arguments(optim=optim), n))
    can_drop_masters = estimator.options.trainable_dtype is not None and settings.precision != "fp16"
    without_masters = can_drop_masters and fits(estimator.with_options(trainable_dtype=None), settings, n)
    return WaysToFit(next(more_frozen, None), next(smaller, None), without_masters)
