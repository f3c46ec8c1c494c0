"""What one micro-batch asks of a GPU, whichever GPU it is: each operator's arithmetic and the bytes that it moves."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

if TYPE_CHECKING:
    from torch._ops import OpOverload

_aten = torch.ops.aten
# By operator, the place among its arguments of a product's left side. The right side follows it.
_LEFT_SIDE = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0, "grouped_mm_fallback": 0}
_LOOKUPS = (_aten.embedding, _aten.index, _aten.index_select, _aten.gather, _aten.nll_loss_forward)
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# Attention's forward pass has two products. Its backward has five, since it computes the scores again.
_ATTENTION_PRODUCTS = {_ATTENTION: 2, f"{_ATTENTION}_backward": 5}


class Operation(NamedTuple):
    """One kernel on the GPU."""

    kind: Literal["matmul", "fp32 matmul", "attention", "other"]
    flops: float
    n_bytes: float  # read and written


Operations = Counter[Operation]


@dataclass(frozen=True)
class Work:
    """The operations of one micro-batch."""

    forward: list[Operations]  # for each layer
    backward: list[Operations]  # with the forward pass that a checkpoint repeats
    outside: Operations  # the embeddings, the head and the loss


def matmul(rows: float, inner: float, columns: float, item_size: int = 2) -> Operation:
    """Describe the product of a rows x inner and an inner x columns matrix."""
    elements = rows * inner + inner * columns + rows * columns
    return Operation("matmul" if item_size < 4 else "fp32 matmul", 2 * rows * inner * columns, elements * item_size)


def moving(n_bytes: float) -> Operation:
    """Describe a kernel whose time is all in reading and writing memory."""
    return Operation("other", 0, n_bytes)


def describe_call(
    func: "OpOverload", args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Any], outputs: list[Any]
) -> Operation | None:
    """Describe a call of an operator that took and gave these tensors. None if it starts no kernel."""
    name = func.overloadpacket.__name__
    if func.is_view or not outputs or "empty" in name or name == "_unsafe_view":
        return None
    written = sum(map(_bytes_touched, outputs))
    if func.overloadpacket in _LOOKUPS:
        return moving(2 * written)
    n_bytes = written + sum(map(_bytes_touched, inputs))
    if name in _LEFT_SIDE:
        left, right = args[_LEFT_SIDE[name] :][:2]
        flops = 2 * left.numel() * right.shape[-1]
        return Operation("matmul" if left.element_size() < 4 else "fp32 matmul", flops, n_bytes)
    if name in _ATTENTION_PRODUCTS:
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        query, key = named["query"], named["key"]
        flops = _ATTENTION_PRODUCTS[name] * 2 * query.numel() * key.shape[-2]
        kind: Any = "attention" if query.element_size() < 4 else "fp32 matmul"
        return Operation(kind, flops / 2 if named.get("is_causal") else flops, n_bytes)
    return moving(n_bytes)


def _bytes_touched(tensor: torch.Tensor) -> int:
    """A broadcast tensor is read only once."""
    return int(min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes()))
