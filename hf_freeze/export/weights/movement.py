"""How far each layer moved from the base."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

import torch

from ...text import spans

# The first number in a name, as in "model.layers.12.mlp.up_proj.weight".
_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<index>\d+)(?=\.|$)")


def part_of(name: str) -> str:
    """Return the path of the layer that has this weight, or else of its module."""
    layer = _LAYER.match(name)
    return layer[0] if layer else name.rpartition(".")[0]


def describe_parts(parts: Iterable[str]) -> list[str]:
    """List layers and modules briefly, as in ["model.layers 3-5, 9", "lm_head"]."""
    indices: dict[str, list[int]] = {}
    for part in parts:
        layer = _LAYER.fullmatch(part)
        indices.setdefault(layer["stack"] if layer else part, []).extend([int(layer["index"])] if layer else [])
    return [f"{path} {spans(numbers)}".strip() for path, numbers in indices.items()]


def _in_order(part: str) -> tuple[str, int]:
    layer = _LAYER.fullmatch(part)
    return (layer["stack"], int(layer["index"])) if layer else (part, 0)


def is_in_a_layer(name: str) -> bool:
    return bool(_LAYER.match(name))


class Movement:
    """Sums of squares over the weights that changed, by their layer."""

    def __init__(self) -> None:
        self._change: dict[str, float] = defaultdict(float)
        self._size: dict[str, float] = defaultdict(float)

    def add(self, name: str, change: torch.Tensor, before: torch.Tensor, stands_for: float) -> None:
        """Count some elements of a weight, each of which stands for so many."""
        self._change[part_of(name)] += stands_for * _squares(change)
        self._size[part_of(name)] += stands_for * _squares(before)

    def by_part(self) -> dict[str, float]:
        """Return each layer's change, as a share of the size of its changed weights in the base."""
        moved = {
            part: math.sqrt(change / (self._size[part] or change)) for part, change in self._change.items() if change
        }
        return {part: moved[part] for part in sorted(moved, key=_in_order)}


def _squares(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).square().sum())
