"""The shorter length at which a run that nearly fits would fit."""

import copy
from dataclasses import replace

from ..findings import Finding
from .data_lengths import DataLengths
from .fitting import Fit, Trial, first_that_fits

_STEPS = 16  # in a whole length
_TRIES = 3  # each needs a trace


def shorter_length_finding(what: str, run: Trial, lengths: DataLengths | None) -> Finding | None:
    """Offer a length of at least half of the run's, if it fits with that and not as it is. `what` names the run."""
    if not run.might_fit() or run.on_gpu is Fit.WELL:
        return None
    seq_len = run.estimator.seq_len
    step = max(1, 2 ** (seq_len // _STEPS).bit_length() // 2)
    # Activations grow about as the length does.
    share = (run.gpu_with_margin - run.least.total) / (run.estimate.total - run.least.total)
    longest = int(share * seq_len) // step * step
    shorter = first_that_fits(range(longest, (seq_len - 1) // 2, -step)[:_TRIES], lambda it: _at_length(run, it))
    if shorter is None:
        return None
    if lengths is None:
        cost = "--data FILE shows how much of your data that would cut."
    else:
        cost = f"Of your samples, that {lengths.what_is_cut(shorter)}."
    return Finding("shorter-length", "note", f"{what} would fit with a longest sequence of {shorter} tokens. {cost}")


def _at_length(run: Trial, seq_len: int) -> Trial:
    estimator = copy.copy(run.estimator)
    estimator.seq_len = seq_len
    return replace(run, estimator=estimator)
