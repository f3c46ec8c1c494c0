"""Cheap signs that a weight in memory has changed, or may have."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from .lazy_weight import is_lazy
from .patching import Patch
from .torch_internals import TENSOR_BASE, write_count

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


def report_aliases(note: Callable[[torch.Tensor], None], undo: ExitStack) -> None:
    """Until `undo` closes, call `note` with each parameter whose `.data`, `detach()` or `numpy()` is taken."""

    def reporting(take: Callable[..., Any]) -> Callable[..., Any]:
        def take_alias(weight: nn.Parameter, *args: Any, **kwargs: Any) -> Any:
            note(weight)
            return take(weight, *args, **kwargs)

        return take_alias

    data = vars(TENSOR_BASE)["data"]
    take_data = reporting(data.__get__)
    undo.enter_context(Patch(nn.Parameter, "data", property(take_data, data.__set__), take_data))
    for name in ("detach", "numpy"):
        method = reporting(getattr(torch.Tensor, name))
        undo.enter_context(Patch(nn.Parameter, name, method, method))
