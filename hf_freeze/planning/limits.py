"""How much of a device's memory a run should plan to use."""

from collections.abc import Iterable
from typing import NamedTuple

from ..config.settings import RunSettings

# A fit that leaves less of a GPU free is narrow: runs that were predicted at 95% have run out.
NARROW_MARGIN = 0.1
_LEAST_AUTO_MARGIN = 0.05  # on any device, a CPU included
# As a share of a run's tensors. So the whole of a GPU's margin is never bought with much over half of the layers.
_WORTH_OF_ALL_LAYERS = 0.2


class Freezing(NamedTuple):
    """One value of N, or of the spacing."""

    setting: int
    needed: float  # bytes on each device
    tensor_bytes: float  # of those
    share_frozen: float  # of the layers


def comfortable_limit(settings: RunSettings, limit: float) -> float:
    """Return the most bytes that a run can need without being a narrow fit."""
    if settings.argument("use_cpu"):
        return limit
    return limit * (1 - NARROW_MARGIN)


def auto_limit(settings: RunSettings, limit: float) -> float:
    """Return the most bytes that "auto" and streaming plan for, where they have a choice."""
    return min(comfortable_limit(settings, limit), limit * (1 - _LEAST_AUTO_MARGIN))


def least_freezing(steps: Iterable[Freezing], limit: float, with_margin: float) -> int | None:
    """Return the setting that "auto" means, of steps that freeze more and more. None if none fits `limit` bytes.

    It is the first that fits `with_margin` bytes, unless that margin would cost too many layers for what it saves.
    """
    fitting = []
    for step in steps:
        if step.needed <= limit:
            fitting.append(step)
        if step.needed <= with_margin:
            break

    def cost(step: Freezing) -> float:
        margin_used = max(0, step.needed - with_margin) / fitting[0].tensor_bytes
        return margin_used + _WORTH_OF_ALL_LAYERS * step.share_frozen

    return min(fitting, key=cost).setting if fitting else None
