"""What it means that a run fits a machine, and the search for the first of some runs that does."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Protocol, TypeVar

from ..config.settings import RunSettings
from .hardware import Machine
from .memory.memory_estimate import Estimator
from .memory.memory_margins import comfortable_limit
from .memory.run_memory import Estimate
from .memory.streamed_bytes import Streaming
from .memory.trained_on_host import MOST_OF_THE_HOST
from .planned_model import ModelSource

_Choice = TypeVar("_Choice")


class Fit(IntEnum):
    """How a run fits. A verdict of "fits" takes NARROWLY, and whatever we choose or advise takes WELL if it can."""

    NO = 0
    NARROWLY = 1
    WELL = 2


def _fit(needed: float, with_margin: float, limit: float) -> Fit:
    if needed > limit:
        return Fit.NO
    return Fit.WELL if needed <= with_margin else Fit.NARROWLY


@dataclass
class Trial:
    """One run on one machine. What needs a trace is worked out when it is asked for."""

    estimator: Estimator
    settings: RunSettings
    n: int
    machine: Machine
    source: ModelSource | None = None  # if the model has yet to be loaded, which takes room too

    @cached_property
    def least(self) -> Estimate:
        """A lower bound, which needs no trace."""
        return self.estimator.without_activations(self.settings, self.n)

    @cached_property
    def _planned(self) -> tuple[Estimate, Streaming | None]:
        if self.source is None:
            return self.estimator.estimate(self.settings, self.n), None
        return self.source.estimate(self.estimator, self.settings, self.n)

    @property
    def estimate(self) -> Estimate:
        return self._planned[0]

    @property
    def streaming(self) -> Streaming | None:
        return self._planned[1]

    @property
    def gpu_with_margin(self) -> float:
        return comfortable_limit(self.settings, self.machine.gpu)

    @property
    def on_gpu(self) -> Fit:
        return _fit(self.estimate.total, self.gpu_with_margin, self.machine.gpu)

    @cached_property
    def on_host(self) -> Fit:
        """Layers that train there have to leave a margin, for sweeps."""
        machine = self.machine
        if machine.host is not None and self.estimate.host_bytes > machine.host:
            return Fit.NO
        free = machine.host if machine.free_host is None else machine.free_host
        if free is None or not self.estimator.options.stream_weights:
            return Fit.WELL
        training = self.estimator.host_training(self.settings, self.n).beyond(machine.held_per_element)
        return _fit(training, MOST_OF_THE_HOST * free, free)

    @property
    def fit(self) -> Fit:
        return min(self.on_gpu, self.on_host)

    def might_fit(self, on_gpu: Fit = Fit.WELL) -> bool:
        """Whether `fits` is still open before activations are counted."""
        host = self.machine.host
        has_host = host is None or self.least.host_bytes <= host
        return has_host and _fit(self.least.total, self.gpu_with_margin, self.machine.gpu) >= on_gpu

    def fits(self, on_gpu: Fit = Fit.WELL) -> bool:
        """Whether it fits the host well, and the GPU at least so."""
        return self.might_fit(on_gpu) and self.on_gpu >= on_gpu and self.on_host is Fit.WELL


class Triable(Protocol):
    def might_fit(self, on_gpu: Fit = ...) -> bool: ...

    def fits(self, on_gpu: Fit = ...) -> bool: ...


def possible_among(
    choices: Sequence[_Choice], trial_of: Callable[[_Choice], Triable], on_gpu: Fit = Fit.WELL
) -> Sequence[_Choice]:
    """Return the choices from the first that might fit. They need less and less memory. This needs no trace."""
    return choices[bisect_left(choices, True, key=lambda choice: trial_of(choice).might_fit(on_gpu)) :]


def first_that_fits(
    choices: Sequence[_Choice], trial_of: Callable[[_Choice], Triable], on_gpu: Fit = Fit.WELL
) -> _Choice | None:
    """Return the first of the choices that fits, or None. They need less and less memory."""

    def fits(choice: _Choice) -> bool:
        return trial_of(choice).fits(on_gpu)

    # Each try may need a trace, so the two ends come before a search between them.
    possible = possible_among(choices, trial_of, on_gpu)
    if not possible or fits(possible[0]):
        return next(iter(possible), None)
    if not fits(possible[-1]):
        return None
    return possible[bisect_left(possible, True, lo=1, hi=len(possible) - 1, key=fits)]
