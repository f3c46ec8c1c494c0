"""The choice of where one call's prefix output comes from."""

from dataclasses import dataclass
from enum import Enum, auto


class Route(Enum):
    CACHE = auto()  # it was stored on disk
    RUN_AHEAD = auto()  # it is computed in a window, with other batches'
    LAYERS = auto()  # the layers run, and are watched
    PROBE = auto()  # likewise, and once more to see whether packed samples affect each other


@dataclass(frozen=True)
class Situation:
    """What is known of one call. Where the layers communicate, the last three are agreed between the ranks."""

    is_proved: bool  # in this context, a real pass has shown that the output can stand for the layers
    can_run_ahead: bool
    is_new_packing: bool  # it is packed, and the cache does not know yet whether such samples stay apart
    is_cached: bool  # every sample has an entry, and the context is proved
    is_due_for_check: bool  # it is this hit's turn to be computed again and compared


def choose_route(situation: Situation) -> Route:
    """The cheapest route that is known to be right."""
    if situation.is_new_packing:
        return Route.PROBE
    if situation.is_cached and not situation.is_due_for_check:
        return Route.CACHE
    if situation.is_proved and situation.can_run_ahead:
        return Route.RUN_AHEAD
    return Route.LAYERS
