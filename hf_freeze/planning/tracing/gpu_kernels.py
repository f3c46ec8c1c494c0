"""Making a step that is traced on a CPU allocate what it would on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from ...models.patching import around

# Autocast runs these in fp32 on CUDA, and leaves them in 16 bits on a CPU.
_FP32_ON_CUDA = """pow exp expm1 log log1p rsqrt reciprocal softplus layer_norm group_norm softmax log_softmax
    cumsum""".split()
# Autocast leaves these alone on CUDA. On a CPU it promotes their inputs, and refuses bf16 ones under fp16.
_UNTOUCHED_ON_CUDA = ("cat", "stack", "index_copy")

_Operator = Callable[..., torch.Tensor]


@contextmanager
def as_on_a_gpu(has_flash_attention: bool) -> Iterator[None]:
    """Patch the functions of torch that allocate differently on a GPU, for the length of a block."""
    # A TorchFunctionMode would be off when a checkpoint computes its layer again.
    with ExitStack() as undo:
        attention = partial(_gpu_attention, has_flash_attention)
        undo.enter_context(around(nn.functional, "scaled_dot_product_attention", attention))
        undo.enter_context(around(nn.functional, "dropout", _gpu_dropout))
        for namespace in (torch, nn.functional):
            for name in _FP32_ON_CUDA:
                if hasattr(namespace, name):
                    undo.enter_context(around(namespace, name, _autocast_to_fp32))
        for name in _UNTOUCHED_ON_CUDA:
            undo.enter_context(around(torch, name, _without_autocast))
        yield


def _without_autocast(original: _Operator, *args: Any, **kwargs: Any) -> torch.Tensor:
    with torch.autocast("cpu", enabled=False):
        return original(*args, **kwargs)


def _autocast_to_fp32(original: _Operator, first: object, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Run an operator in fp32, as CUDA's autocast would and the CPU's does not.

    This applies if autocast is on, the first argument is a 16-bit tensor, and no dtype is asked for.
    """
    is_16_bit = isinstance(first, torch.Tensor) and first.is_floating_point() and first.element_size() == 2
    if is_16_bit and torch.is_autocast_enabled("cpu") and not kwargs.get("dtype"):
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
        return original(torch.Tensor.float(first), *args, **kwargs)
    return original(first, *args, **kwargs)


def _gpu_dropout(
    _original: _Operator, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    """Apply dropout with a mask of bytes, as a GPU does. A CPU keeps one of floats."""
    if not (training and p):
        return input
    output, _mask = torch.native_dropout(input, p, True)
    return output


def _gpu_attention(
    has_flash_attention: bool, original: _Operator, query: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Run scaled_dot_product_attention so that it builds the score matrix only where a GPU would."""
    is_16_bit = torch.is_autocast_enabled("cpu") or query.element_size() == 2
    # Of the kernels that do without the score matrix, only flash attention takes grouped queries.
    if kwargs.get("enable_gqa") and not (has_flash_attention and is_16_bit):
        with sdpa_kernel(SDPBackend.MATH):
            return original(query, *args, **kwargs)
    # Those kernels do their own dropout, where the CPU's would fall back on the matrix.
    kwargs["dropout_p"] = 0.0
    key_value_and_mask = args[:3]
    return original(query, *key_value_and_mask, **kwargs)
