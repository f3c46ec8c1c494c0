"""Rounding fp32 values to 16 bits so that, on average, nothing is lost."""

import math
import sys
from functools import cache

import torch
import xxhash

# An element's noise is chosen by its position modulo this. It is also the number of values that 16 bits can have.
NOISE_PERIOD = 2**16
_BITS_THAT_FP16_DROPS = 13  # of an fp32
_UPPER_HALF = 1 if sys.byteorder == "little" else 0


class StochasticRounding:
    """Rounds each value up or down, with a chance in proportion to how near it is.

    The result depends on the values and a key alone. So it is the same on every rank and kind of device, and draws
    none of the run's random numbers.
    """

    def __init__(self) -> None:
        self._noise_on = cache(_noise_table)

    def round_into(self, target: torch.Tensor, values: torch.Tensor, key: str, keeps_nan: bool = True) -> None:
        """Write the contiguous fp32 `values`, which this overwrites, into the 16-bit `target` of the same shape.

        A flat tensor may be rounded in slices with the same result, if each starts at a multiple of NOISE_PERIOD.
        Without `keeps_nan` it is faster, and a NaN may become a zero.
        """
        if keeps_nan:  # CUDA's has all its bits set, so the noise would carry over
            values.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=-math.inf)
        start = xxhash.xxh3_64_intdigest(key.encode()) % NOISE_PERIOD
        noise = self._noise_on(values.device)[start : start + NOISE_PERIOD]

        # A bf16 is the upper half of an fp32. Noise in the lower half carries into it with just the right chance.
        if target.dtype == torch.float16:
            noise = noise >> (16 - _BITS_THAT_FP16_DROPS)
        bits = values.view(-1).view(torch.int32)
        in_whole_periods = len(bits) - len(bits) % NOISE_PERIOD
        if in_whole_periods:
            bits[:in_whole_periods].view(-1, NOISE_PERIOD).add_(noise)
        if left_over := len(bits) - in_whole_periods:
            bits[in_whole_periods:].add_(noise[:left_over])
        if target.dtype == torch.float16:
            bits.bitwise_and_(-(2**_BITS_THAT_FP16_DROPS))
            target.copy_(values)
            return
        upper_halves = bits.view(torch.bfloat16)[_UPPER_HALF::2]
        target.copy_(upper_halves.view(target.shape))


def _noise_table(device: torch.device) -> torch.Tensor:
    """Every 16-bit number once, shuffled, and then the same again. Any window of one period is exactly uniform."""
    # Drawing a number for each element would take longer than the optimizer's step.
    generator = torch.Generator().manual_seed(0)
    shuffled = torch.randperm(NOISE_PERIOD, generator=generator, dtype=torch.int32, device="cpu")
    return shuffled.repeat(2).to(device)
