"""How far each layer moved from the base, and how much of that a 16-bit dtype loses."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch

from ..findings import Finding
from ..text import spans
from .comparing import Values, in_chunks

# The first number in a name, as in "model.layers.12.mlp.up_proj.weight".
_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<index>\d+)(?=\.|$)")
# A layer's larger tensors are sampled: so many stretches of so many elements.
_STRETCHES, _STRETCH_LENGTH = 256, 256
_MUCH_OF_THE_UPDATE = 0.5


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


class Movement:
    """Sums of squares over the weights that changed, by their layer."""

    def __init__(self) -> None:
        self._change: dict[str, float] = defaultdict(float)
        self._size: dict[str, float] = defaultdict(float)
        self._exact_change = 0.0
        self._rounding = 0.0
        self._rounded_to: torch.dtype | None = None

    def add(self, name: str, tuned: Values, base: Values) -> None:
        """Count a weight, or a part of one."""
        for after, before, weight in _samples(name, tuned, base):
            self._change[part_of(name)] += weight * _squares(after - before)
            self._size[part_of(name)] += weight * _squares(before)

    def add_rounding(self, name: str, exact: Values, base: Values, dtype: torch.dtype) -> None:
        """Count what a cast to `dtype` does to a weight's change."""
        if dtype.itemsize > 2:
            return
        self._rounded_to = dtype
        for after, before, weight in _samples(name, exact, base):
            self._exact_change += weight * _squares(after - before)
            self._rounding += weight * _squares(after.to(dtype).float() - after)

    def by_part(self) -> dict[str, float]:
        """Return each layer's change, as a share of the size of its changed weights in the base."""
        moved = {
            part: math.sqrt(change / (self._size[part] or change)) for part, change in self._change.items() if change
        }
        return {part: moved[part] for part in sorted(moved, key=_in_order)}

    def findings(self) -> list[Finding]:
        """Return a warning if the rounding is large beside the update."""
        share = math.sqrt(self._rounding / self._exact_change) if self._exact_change else 0
        if share < _MUCH_OF_THE_UPDATE:
            return []
        dtype = str(self._rounded_to).removeprefix("torch.")
        message = f"The update is so small that rounding to {dtype} adds an error of {share:.0%} of its size."
        return [Finding("update-rounded", "warning", message, "Export with --dtype float32, and load it in fp32 too.")]


def _samples(name: str, tuned: Values, base: Values) -> Iterator[tuple[torch.Tensor, torch.Tensor, float]]:
    """Yield some elements of both, in fp32, and for how many elements each stands. Added rows are left out."""
    numel = min(tuned.numel, base.numel)
    sampled = _STRETCHES * _STRETCH_LENGTH
    # An embedding is read whole, since only a few of its rows may have changed.
    if numel <= sampled or not _LAYER.match(name):
        for span in in_chunks(numel):
            yield tuned.read([span]).float(), base.read([span]).float(), 1
        return
    step = numel // _STRETCHES
    # Each starts at another place in its step, or all would meet the same columns.
    starts = [index * step + index * _STRETCH_LENGTH % max(1, step - _STRETCH_LENGTH) for index in range(_STRETCHES)]
    stretches = [range(start, start + _STRETCH_LENGTH) for start in starts]
    yield tuned.read(stretches).float(), base.read(stretches).float(), numel / sampled


def _squares(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).square().sum())
