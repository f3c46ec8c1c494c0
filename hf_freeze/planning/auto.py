"""What "auto" and a plan's `smallest_n` mean: the least freezing that fits, with a margin if that is cheap."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..config.parsing import AUTO, layer_count
from ..config.settings import RunSettings
from .memory.memory_estimate import Estimator
from .memory.memory_margins import comfortable_limit

# As a share of a run's tensors. So the whole of a GPU's margin is never bought with much over half of the layers.
_WORTH_OF_ALL_LAYERS = 0.2
FitsHost = Callable[[int], bool]  # by N


class _Freezing(NamedTuple):
    """One way to freeze a model, and the value of N or of the spacing that gives it."""

    value: int
    estimator: Estimator
    n: int


def choose(
    estimator: Estimator, settings: RunSettings, limit: float, fits_host: FitsHost | None = None
) -> tuple[int, int]:
    """Return the options' N and train_every. "auto" becomes the least that fits, or the most if nothing does."""
    stack, options = estimator.selector.stack, estimator.options
    if options.n != AUTO:
        n = layer_count(options.n, stack.depth, stack.path)
    elif options.train_every == AUTO:
        n = stack.depth // 4  # the spacing makes it fit
    else:
        smallest = smallest_n(estimator, settings, limit, fits_host)
        if smallest is None:  # if no N fits the host, giving up layers for it would gain nothing
            smallest = smallest_n(estimator, settings, limit)
        n = max(estimator.choices(), default=0) if smallest is None else smallest
    if isinstance(options.train_every, int):
        return n, options.train_every
    widest = max(1, stack.depth - n)
    spacings = (_Freezing(k, estimator.with_options(train_every=k), n) for k in range(1, widest + 1))
    return n, _least(spacings, settings, limit) or widest


def smallest_n(
    estimator: Estimator, settings: RunSettings, limit: float, fits_host: FitsHost | None = None
) -> int | None:
    """Return the N that "auto" takes on a device of `limit` bytes, or None if none fits."""
    choices = (n for n in estimator.choices() if fits_host is None or fits_host(n))
    return _least((_Freezing(n, estimator, n) for n in choices), settings, limit)


def _least(ways: Iterable[_Freezing], settings: RunSettings, limit: float) -> int | None:
    """Return the value of the first way that leaves a margin, unless that costs too many layers for what it saves.

    The ways freeze more and more. None if none fits at all.
    """
    with_margin = comfortable_limit(settings, limit)
    cost_by_value: dict[int, float] = {}
    tensor_bytes = 0  # of the first that fits
    for value, estimator, n in ways:
        if not estimator.fits(settings, n, limit):
            continue
        estimate, selection = estimator.estimate(settings, n), estimator.select(n)
        tensor_bytes = tensor_bytes or estimate.peak_tensor_bytes
        margin_used = max(0, estimate.total - with_margin) / tensor_bytes
        share_frozen = len(selection.frozen_layers) / selection.stack.depth
        cost_by_value[value] = margin_used + _WORTH_OF_ALL_LAYERS * share_frozen
        if not margin_used:
            break
    return min(cost_by_value, key=cost_by_value.__getitem__, default=None)
