"""Making a step that is traced on a CPU allocate what it would on a GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from ..models.patching import around

# Autocast runs these in fp32 on CUDA, and leaves them in 16 bits on a CPU.
_IN_FP32 = {"pow", "exp", "expm1", "log", "log1p", "rsqrt", "reciprocal", "softplus", "layer_norm", "group_norm"}
_IN_FP32 |= {"softmax", "log_softmax", "cumsum"}


@contextmanager
def as_on_a_gpu(has_flash_attention: bool) -> Iterator[None]:
    # A TorchFunctionMode would be off when a checkpoint computes its layer again.
    widened = [(owner, name) for owner in (torch, nn.functional) for name in _IN_FP32 if hasattr(owner, name)]
    with ExitStack() as undo:
        undo.enter_context(around(nn.functional, "scaled_dot_product_attention", partial(_attend, has_flash_attention)))
        undo.enter_context(around(nn.functional, "dropout", _dropout))
        for owner, name in widened:
            undo.enter_context(around(owner, name, _in_fp32))
        yield


def _in_fp32(function: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
    is_narrow = isinstance(first, torch.Tensor) and first.is_floating_point() and first.element_size() == 2
    if not (is_narrow and torch.is_autocast_enabled("cpu")) or kwargs.get("dtype"):
        return function(first, *args, **kwargs)
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
    return function(first.float(), *args, **kwargs)


def _dropout(_: Any, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """A GPU keeps a mask of bytes, and a CPU one of floats."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _attend(has_flash_attention: bool, attend: Any, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Of the kernels that do without the score matrix, only flash attention takes grouped queries."""
    is_narrow = torch.is_autocast_enabled("cpu") or query.element_size() == 2
    if kwargs.get("enable_gqa") and not (has_flash_attention and is_narrow):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(query, *args, **kwargs)
    # They do their own dropout, where the CPU's would fall back on the matrix.
    return attend(query, *args[:3], **{**kwargs, "dropout_p": 0.0})
