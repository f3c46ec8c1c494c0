"""The bytes of what trains, where some of it lives on the host."""

from typing import NamedTuple

from ...config.settings import RunSettings
from ...config.stepping import Stepping
from ...updates.pieces import part_size
from ...updates.round_trips import GROUPS_IN_TRANSIT
from .optimizer_bytes import optimizer_bytes, step_temporaries
from .state_bytes import StateBytes, Weight, total_bytes, total_elements

PROCESS_BYTES = 3 * 2**30  # of the host, for the system and for the process itself
# Of the host, in a choice of ours. Without room for its sweeps a run would crawl.
MOST_OF_THE_HOST = 0.85
# Of the device. Moving less than this to the host makes no run fit.
LEAST_SHARE_TO_MOVE = 0.01


class HostTraining(NamedTuple):
    """What a plan leaves on the host, of all that trains."""

    weights: list[Weight]  # with their gradients and their state
    only_state: list[Weight]
    optim: str

    @property
    def weight_bytes(self) -> int:
        """Their gradients take as much."""
        return total_bytes(self.weights)

    @property
    def state_bytes(self) -> int:
        return int(optimizer_bytes(self.optim, self.weights + self.only_state))

    @property
    def part_size(self) -> int:
        """The most elements that the optimizer steps at once."""
        return part_size(total_elements(self.weights + self.only_state))

    @property
    def n_bytes(self) -> int:
        return 2 * self.weight_bytes + self.state_bytes

    def beyond(self, held_per_element: float) -> float:
        """The bytes still to be found, where each element of the weights takes so many of the host's memory now."""
        return self.n_bytes - held_per_element * total_elements(self.weights)


def training_bytes(weights: list[Weight], optim: str) -> int:
    """Return what these weights take with their gradients and their optimizer's state."""
    return HostTraining(weights, [], optim).n_bytes


def move_to_host(states: StateBytes, on_host: HostTraining) -> None:
    """Take those bytes off the device."""
    moved = dict.fromkeys(("trainable_weights", "gradients"), on_host.weight_bytes)
    for part, n_bytes in (moved | {"optimizer_state": on_host.state_bytes}).items():
        setattr(states, part, getattr(states, part) - n_bytes)
        states.on_host[part] = n_bytes
    states.on_host["process"] = PROCESS_BYTES
    states.gradient_share = 0  # a layer's gradient leaves when it is complete


def round_trip_bytes(settings: RunSettings, on_host: HostTraining) -> float:
    """Return the most that the host's parts take on the device while the optimizer steps them."""
    weights = on_host.weights + on_host.only_state
    item_size = max(weight.item_size for weight in weights)
    part = Weight((on_host.part_size,), item_size, True, layer=None)
    parts = [part] * GROUPS_IN_TRANSIT
    if settings.stepping is Stepping.WEIGHTS:
        parts = sorted(parts + weights, key=lambda weight: -weight.numel)[:GROUPS_IN_TRANSIT]
    # Of a weight that is on the device, only the state travels.
    travelling = [weight for weight in parts if weight not in on_host.only_state]
    return 2 * total_bytes(travelling) + optimizer_bytes(on_host.optim, parts) + step_temporaries(settings, parts[:1])
