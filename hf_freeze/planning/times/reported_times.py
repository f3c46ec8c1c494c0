"""The figures of time that a plan and each recipe give."""

from dataclasses import dataclass

from ...config.settings import RunSettings
from ..plan_request import Request
from .step_time import Speed


@dataclass(frozen=True)
class Timing:
    """A run's predicted speed. All is None for a run on a CPU."""

    step_seconds: float | None
    tokens_per_second: float | None  # of all GPUs together
    hours: float | None  # None unless the run's steps, tokens or data are known
    bottleneck: str | None  # and what would lift it


def timing_of(speed: Speed, request: Request, settings: RunSettings) -> Timing:
    """Return the figures for a run with these settings and this speed."""
    if settings.argument("use_cpu"):
        return Timing(None, None, None, None)
    seconds = None
    if settings.total_steps:
        seconds = settings.total_steps * speed.step_seconds
    elif request.total_tokens:
        seconds = request.total_tokens / speed.tokens_per_second
    elif samples := request.samples_in_an_epoch():
        steps = request.epochs * samples / (settings.samples_per_step * (settings.world_size or 1))
        seconds = steps * speed.step_seconds
    hours = None if seconds is None else seconds / 3600
    return Timing(speed.step_seconds, speed.tokens_per_second, hours, speed.bottleneck)
