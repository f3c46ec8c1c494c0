"""Two cheap signs that a weight in memory has changed."""

import torch

from .lazy_weight import is_lazy
from .torch_internals import write_count

_SAMPLED_ELEMENTS = 16


def stamp_of(weight: torch.Tensor) -> tuple[int, int]:
    """A value that changes when the weight is written to in place or given other data, but not through `.data`."""
    return write_count(weight), 0 if is_lazy(weight) else weight.data_ptr()


def a_few_elements(weight: torch.Tensor) -> torch.Tensor:
    """A view of evenly spaced elements, in which most writes through `.data` show."""
    weight = weight.detach()
    while weight.ndim > 1 and not weight.is_contiguous():
        weight = weight[len(weight) // 2]  # flattening it whole would make a copy
    flat = weight.reshape(-1)
    step = len(flat) // _SAMPLED_ELEMENTS + 1
    return flat[step // 2 :: step]
