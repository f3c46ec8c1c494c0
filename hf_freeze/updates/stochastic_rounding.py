"""Rounding fp32 values to 16 bits so that, on average, nothing is lost."""

import math
import sys
from functools import cache, partial

import torch
import xxhash

_VALUES_OF_16_BITS = 2**16
# An element's noise is chosen by its position modulo a period. Over many optimizer steps, this short one is enough.
NOISE_PERIOD = _VALUES_OF_16_BITS
_BITS_THAT_FP16_DROPS = 13  # of an fp32
_UPPER_HALF = 1 if sys.byteorder == "little" else 0


class StochasticRounding:
    """Rounds each value up or down, with a chance in proportion to how near it is.

    The result depends on the values and a key alone. So it is the same on every rank and kind of device, and draws
    none of the run's random numbers.
    """

    def __init__(self, period: int = NOISE_PERIOD) -> None:
        self._period = period
        self._noise_on = cache(partial(_noise_table, period))

    def round_into(self, target: torch.Tensor, values: torch.Tensor, key: str, keeps_nan: bool = True) -> None:
        """Write the contiguous fp32 `values`, which this overwrites, into the 16-bit `target` of the same shape.

        A flat tensor may be rounded in slices with the same result, if each starts at a multiple of the period.
        Without `keeps_nan` it is faster, and a NaN may become a zero.
        """
        if keeps_nan:  # CUDA's has all its bits set, so the noise would carry over
            values.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=-math.inf)
        period = self._period
        start = xxhash.xxh3_64_intdigest(key.encode()) % period
        noise = self._noise_on(values.device)[start : start + period]
        if target.dtype == torch.float16:
            noise = noise[: values.numel()] >> (16 - _BITS_THAT_FP16_DROPS)

        # A bf16 is the upper half of an fp32. Noise in the lower half carries into it with just the right chance.
        bits = values.view(-1).view(torch.int32)
        in_whole_periods = len(bits) - len(bits) % period
        if in_whole_periods:
            bits[:in_whole_periods].view(-1, period).add_(noise)
        if left_over := len(bits) - in_whole_periods:
            bits[in_whole_periods:].add_(noise[:left_over])
        if target.dtype == torch.float16:
            bits.bitwise_and_(-(2**_BITS_THAT_FP16_DROPS))
            target.copy_(values)
            return
        upper_halves = bits.view(torch.bfloat16)[_UPPER_HALF::2]
        target.copy_(upper_halves.view(target.shape))


def _noise_table(period: int, device: torch.device) -> torch.Tensor:
    """Every 16-bit number equally often, shuffled, and then the same again. Any window of one period is uniform."""
    # Drawing a number for each element would take longer than the optimizer's step.
    generator = torch.Generator().manual_seed(0)
    shuffled = torch.randperm(period, generator=generator, dtype=torch.int32, device="cpu") % _VALUES_OF_16_BITS
    return shuffled.repeat(2).to(device)
