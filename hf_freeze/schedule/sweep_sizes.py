"""Dividing an optimizer step's micro-batches among sweeps."""

from collections.abc import Sequence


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
    for count, size in enumerate(sizes):
        room -= size
        if room < 0:
            return count
    return len(sizes)


def _fewest_sweeps(sizes: Sequence[int], room: float) -> int:
    """A batch that is too large for any sweep counts as one, since it goes through the layers alone."""
    sweeps = 0
    while sizes:
        sizes = sizes[max(1, _most_that_fit(sizes, room)) :]
        sweeps += 1
    return sweeps
