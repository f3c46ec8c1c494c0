"""The data of a lazy weight, for the few ways into torch that ask no tensor subclass: torch.tensor, `other.data =`.

It is marked as a negated view, which torch resolves by `clone` or `copy_` before any operator reads it. We answer those
two, for such views alone.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ..findings import FreezeError
from .torch_internals import NEGATED, as_plain_tensors, negated_view

_NOT_LOADED = (
    "This tensor has the data of a weight that lazy_weights() has left in its file, as after `other.data = weight`, "
    "and so cannot be written to or viewed. Assign weight.clone() instead."
)


def placeholder_like(outline: torch.Tensor, value: Callable[[], torch.Tensor]) -> torch.Tensor:
    """A tensor of this shape and dtype that reads as `value()`. Its own few elements are NaN."""
    _answer_for_negated_views()
    # Each dimension has another stride, so that any view can be told from the whole.
    strides = tuple(range(1, outline.ndim + 1))
    count = 1 + sum((length - 1) * stride for length, stride in zip(outline.shape, strides, strict=True))
    data = torch.full((count,), torch.nan).to(outline.dtype).as_strided(outline.shape, strides)
    vars(data.untyped_storage())["stands_for"] = (outline.shape, strides, value)
    return negated_view(data)


def _true_value(tensor: torch.Tensor, is_written: bool = False) -> torch.Tensor:
    """The value of a placeholder, or any other tensor itself."""
    with as_plain_tensors():
        stands_for = vars(tensor.untyped_storage()).get("stands_for") if tensor.is_neg() else None
        layout = tensor.shape, tensor.stride()
    if stands_for is None:
        return tensor
    shape, strides, value = stands_for
    if is_written or layout != (shape, strides):
        raise FreezeError(_NOT_LOADED)
    return value()


def _clone(keys: Any, tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    return torch.ops.aten.clone.default.redispatch(keys.remove(NEGATED), _true_value(tensor), **options)


def _copy(keys: Any, target: torch.Tensor, source: torch.Tensor, *options: Any) -> torch.Tensor:
    tensors = _true_value(target, is_written=True), _true_value(source)
    return torch.ops.aten.copy_.default.redispatch(keys.remove(NEGATED), *tensors, *options)


@cache
def _answer_for_negated_views() -> torch.library.Library:
    """Register the two operators, for as long as the result lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that this overrides its own entries, which only pass the call on
        library.impl("clone", _clone, NEGATED.name, with_keyset=True)
        library.impl("copy_", _copy, NEGATED.name, with_keyset=True)
    return library
