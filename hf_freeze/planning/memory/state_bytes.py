"""A weight as the planner counts it, and the tally of what a device holds besides activations."""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property


@dataclass(frozen=True)
class Weight:
    """What the planner needs to know of one parameter."""

    shape: tuple[int, ...]
    item_size: float  # bytes an element; under 1 in 4 bits
    trainable: bool
    layer: int | None  # None outside the layers
    is_embedding: bool = False

    @cached_property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


def trainable_among(weights: list[Weight]) -> list[Weight]:
    """Return the weights that train."""
    return [weight for weight in weights if weight.trainable]


def total_bytes(weights: list[Weight]) -> int:
    """Add up the weights' bytes."""
    return int(sum(weight.numel * weight.item_size for weight in weights))


def total_elements(weights: list[Weight]) -> int:
    """Add up the weights' elements."""
    return sum(weight.numel for weight in weights)


@dataclass
class StateBytes:
    """The bytes on one device for everything but activations and logits."""

    frozen_weights: float
    trainable_weights: float
    gradients: float
    optimizer_state: float  # with the fp32 masters
    communication_buffers: float = 0
    gathered_layers: float = 0
    optimizer_step: float = 0  # temporaries, which never meet the activations
    reference_model: float = 0
    gradient_share: float = 1  # of each finished gradient, what the backward pass adds; 0 if they are there already
    on_host: dict[str, float] = field(default_factory=dict)  # what one rank offloads, by the part's name

    def parts_on_device(self) -> dict[str, int]:
        """Return the bytes of each part, by name."""
        parts = {}
        for part in fields(self):
            if part.name not in ("gradient_share", "on_host"):
                parts[part.name] = int(getattr(self, part.name))
        return parts

    def shard(self, *parts: str, ranks: int) -> None:
        """Split these parts evenly among the ranks."""
        for part in parts:
            setattr(self, part, getattr(self, part) / ranks)

    def move_to_host(self, *parts: str, share: float = 1) -> None:
        """Offload this share of each of these parts."""
        for part in parts:
            n_bytes = getattr(self, part)
            self.on_host[part] = n_bytes * share
            setattr(self, part, n_bytes * (1 - share))
