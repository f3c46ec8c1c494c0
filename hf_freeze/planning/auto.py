"""What "auto" and a plan's `smallest_n` mean: the least freezing that fits, with a margin if that is cheap."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from ..config.parsing import AUTO, layer_count
from .fitting import Fit, Trial, first_that_fits

# As a share of a run's tensors. So the whole of a GPU's margin is never bought with much over half of the layers.
_WORTH_OF_ALL_LAYERS = 0.2


def choose(run: Trial) -> tuple[int, int]:
    """Return the options' N and train_every. "auto" becomes the least that fits, or the most if nothing does.

    The trial's own `n` is not looked at, here or in `smallest_n`.
    """
    estimator = run.estimator
    stack, options = estimator.selector.stack, estimator.options
    on_any_host = replace(run, machine=replace(run.machine, host=None, free_host=None))
    if options.n != AUTO:
        n = layer_count(options.n, stack.depth, stack.path)
    elif options.train_every == AUTO:
        n = stack.depth // 4  # the spacing makes it fit
    else:
        smallest = smallest_n(run)
        if smallest is None:  # if no N fits the host, giving up layers for it would gain nothing
            smallest = smallest_n(on_any_host)
        n = max(estimator.choices(), default=0) if smallest is None else smallest
    if isinstance(options.train_every, int):
        return n, options.train_every

    def at_spacing(k: int) -> Trial:
        return replace(on_any_host, estimator=estimator.with_options(train_every=k), n=n)

    widest = max(1, stack.depth - n)
    return n, _least(range(1, widest + 1), at_spacing) or widest


def smallest_n(run: Trial) -> int | None:
    """Return the N that "auto" takes for a run, or None if none fits."""
    return _least(run.estimator.choices(), lambda n: replace(run, n=n))


def _least(values: Sequence[int], make_trial: Callable[[int], Trial]) -> int | None:
    """Return the first value that leaves a margin, unless that costs too many layers for what it saves.

    The values freeze more and more. None if none fits at all.
    """
    trial_of = cache(make_trial)
    narrow = first_that_fits(values, trial_of, Fit.NARROWLY)
    if narrow is None:
        return None
    fitting = values[values.index(narrow) :]
    with_margin = first_that_fits(fitting, trial_of)
    if with_margin is not None:
        fitting = fitting[: fitting.index(with_margin) + 1]

    def cost(value: int) -> float:
        trial = trial_of(value)
        selection = trial.estimator.select(trial.n)
        margin_used = max(0, trial.estimate.total - trial.gpu_with_margin) / trial_of(narrow).estimate.peak_tensor_bytes
        return margin_used + _WORTH_OF_ALL_LAYERS * len(selection.frozen_layers) / selection.stack.depth

    return min((value for value in fitting if trial_of(value).fits(Fit.NARROWLY)), key=cost)
