"""How large a sweep is, and what it takes of the host and of the device. The planner calls these too."""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate

from ..storage.streamer import Streamer
from ..storage.waiting_tensors import MOST_LEAVING

SHARE_FOR_PREDICTED = 0.05  # of the host's free memory
FETCHED_AHEAD = 2  # the batches whose inputs are on their way to the device while one is computed
# Hidden states on the device beside those of the batch at work. Backward fetches a gradient with each input.
STATES_IN_TRANSIT = 2 * FETCHED_AHEAD + MOST_LEAVING
# A batch's last hidden state waits too, and one more stands for its masks, positions and router logits.
_STATES_BESIDE_INPUTS = 2
_LEAST_WINDOW_TOKENS = 2048  # since a small layer's times are mostly noise


def waiting_bytes(hidden_bytes: float, kept_inputs: int) -> int:
    """What batches take on the host, given the size of their hidden states, and at how many layers those are kept."""
    return int(hidden_bytes * (kept_inputs + _STATES_BESIDE_INPUTS))


def window_tokens(streamer: Streamer) -> int:
    """How many tokens should share a copy of the prefix, for it to cost little."""
    return max(_LEAST_WINDOW_TOKENS, streamer.link.headroom * streamer.cost.tokens_to_hide_a_copy)


def batches_in_first_sweep(sizes: Sequence[int], room: float) -> int:
    """How many of these batches the next sweep takes, given each one's bytes on the host. 0 if the first is too large.

    The sweeps are as few as fit, and about equal, since a short one would not hide its copies.
    """
    most = _most_that_fit(sizes, room)
    sweeps = _fewest_sweeps(sizes, room)
    for count in range(1, most):
        has_its_share = sum(sizes[:count]) * sweeps >= sum(sizes)
        if has_its_share and _fewest_sweeps(sizes[count:], room) < sweeps:
            return count
    return most


def _most_that_fit(sizes: Sequence[int], room: float) -> int:
    return bisect(list(accumulate(sizes)), room)


def _fewest_sweeps(sizes: Sequence[int], room: float) -> int:
    """A batch that is too large for any sweep counts as one, since it goes through the layers alone."""
    sweeps = 0
    while sizes:
        sizes = sizes[max(1, _most_that_fit(sizes, room)) :]
        sweeps += 1
    return sweeps
