"""Putting a weight that trained into the export's dtype, so that its update is kept, and measuring that update."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...checkpoints.files.stored_tensors import ITEM_SIZES
from ...checkpoints.files.tensor_reader import FLOATS, TORCH_NAMES, torch_dtype
from ...findings import Finding
from ...updates.stochastic_rounding import StochasticRounding
from .movement import Movement, is_in_a_layer
from .values import Values

_SAMPLED = 2**14  # elements at the start of each block of a layer's weight
# Rounding to nearest adds less noise, so it is used where it keeps the update to within this share.
_TOLERANCE = 0.01
_LOSS_WORTH_A_WARNING = 0.05
_NOISE_PERIOD = (
    2**21
)  # longer than a block: elements that share their noise err together, and here nothing evens it out


class Update(NamedTuple):
    """A weight as it trained, and as it was before, if that is known."""

    after: Values
    before: Values | None


class UpdateKeeper:
    """Rounds and measures the weights of one export. `rounding` is "stochastic", "nearest", or None to choose."""

    def __init__(self, rounding: str | None) -> None:
        self.rounding = rounding
        self.movement = Movement()
        self._stochastic = StochasticRounding(_NOISE_PERIOD)
        self._has_rounded_stochastically = False
        self._rounded_to = ""
        # The length of the update so far, squared, and how much of that rounding to nearest has lost.
        self._update = self._lost = 0.0

    def working_dtype(self, dtype: str) -> str:
        """Return the dtype in which to merge a weight that will be written in this one."""
        return "F32" if _is_16_bits(dtype) and self.rounding != "nearest" else dtype

    def blocks(self, name: str, update: Update, dtype: str, seed: str) -> Iterator[torch.Tensor]:
        """Yield a weight's elements in this dtype. Equal values with the same `seed` are rounded alike."""
        after = update.after
        if after.dtype not in FLOATS:
            yield from after.all_blocks()
            return
        spans = after.spans()
        rounds = _is_16_bits(dtype) and after.dtype != dtype
        for span, block, before in zip(spans, after.blocks(spans), _samples_before(name, update), strict=True):
            sample = block[: len(before)].float()
            stands_for = len(span) / max(1, len(before))
            self.movement.add(name, sample - before, before, stands_for)
            if rounds and not self._takes_nearest(sample, before, dtype, stands_for, is_vector=len(after.shape) < 2):
                rounded = torch.empty(len(block), dtype=torch_dtype(dtype))
                # A NaN that is made on a CPU has no bits that the noise could carry out of.
                self._stochastic.round_into(rounded, block.float(), f"{seed} {span.start}", keeps_nan=False)
                self._has_rounded_stochastically, self._rounded_to = True, dtype
                yield rounded
            else:
                yield block.to(torch_dtype(dtype))

    def _takes_nearest(
        self, after: torch.Tensor, before: torch.Tensor, dtype: str, stands_for: float, is_vector: bool
    ) -> bool:
        """Decide by a sample of a block whether that is rounded to nearest, and count what it then loses."""
        update = after - before
        error = after - after.to(torch_dtype(dtype)).float()
        size, lost = stands_for * float(update @ update), stands_for * float(update @ error)
        self._update += size
        is_kept = abs(lost) < _TOLERANCE * size
        # A norm's weights are few and large, so their noise would cost more than their update gives, unless that is
        # a real part of the whole.
        is_negligible = is_vector and size > 0 and self._lost + lost < _TOLERANCE * self._update
        is_nearest = self.rounding == "nearest" or (self.rounding is None and (is_kept or is_negligible))
        if is_nearest:
            self._lost, self._rounded_to = self._lost + lost, dtype
        return is_nearest

    def count_rounding_to_nearest(self, update: Update, dtype: str) -> None:
        """Count what is lost of the first block of an update in fp32, where peft has done the rounding itself."""
        if _is_16_bits(dtype) and update.before is not None:
            first = update.after.spans()[:1]
            (after,), (before,) = update.after.blocks(first), update.before.blocks(first)
            self._takes_nearest(after, before.float(), dtype, stands_for=1, is_vector=False)

    def findings(self) -> list[Finding]:
        """Say that the update was rounded stochastically, or that rounding to nearest has lost some of it."""
        dtype = TORCH_NAMES.get(self._rounded_to)
        if self._has_rounded_stochastically:
            return [Finding("rounding", "note", f"Small updates were rounded to {dtype} stochastically, to keep them.")]
        lost = self._lost / self._update if self._update else 0
        if lost < _LOSS_WORTH_A_WARNING:
            return []
        message = f"Rounding to the nearest {dtype} has lost {lost:.0%} of the update."
        return [Finding("update-rounded", "warning", message, "Leave out --rounding, or give --dtype float32.")]


def _is_16_bits(dtype: str) -> bool:
    return dtype in FLOATS and ITEM_SIZES[dtype] == 2


def _samples_before(name: str, update: Update) -> Iterator[torch.Tensor]:
    """Yield, for each block, its first elements as they were before, in fp32. Rows that were added have none."""
    after, before = update
    if before is None or before.shape[1:] != after.shape[1:]:
        return (torch.empty(0) for _ in after.spans())
    # An embedding is read whole, since only a few of its rows may have changed.
    length = _SAMPLED if is_in_a_layer(name) else after.numel
    ends = [(span.start, min(span.stop, span.start + length)) for span in after.spans()]
    spans = [range(min(start, before.numel), min(stop, before.numel)) for start, stop in ends]
    return (block.float() for block in before.blocks(spans))
