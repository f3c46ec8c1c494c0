"""The size and the local part of a weight, however it is sharded or quantized. Only `gathered` communicates."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist

from . import ranks


def is_zero3(weight: torch.Tensor) -> bool:
    return hasattr(weight, "ds_id")


def is_dtensor(weight: torch.Tensor) -> bool:
    return hasattr(weight, "device_mesh")


def full_shape(weight: torch.Tensor) -> tuple[int, ...]:
    return tuple(weight.ds_shape if is_zero3(weight) else weight.shape)


def full_numel(weight: torch.Tensor) -> int:
    # bitsandbytes packs two 4-bit values into a byte and keeps the real shape beside them.
    packed_shape = getattr(getattr(weight, "quant_state", None), "shape", None)
    return math.prod(full_shape(weight) if packed_shape is None else packed_shape)


def local_part(weight: torch.Tensor) -> torch.Tensor:
    """The elements that this rank holds, flat and without padding."""
    if is_zero3(weight):
        shard = weight.ds_tensor
        start = shard.ds_numel * dist.get_rank(weight.ds_process_group)
        return shard.detach().flatten()[: max(0, weight.ds_numel - start)]
    return (weight.to_local() if is_dtensor(weight) else weight).detach().flatten()


def is_sharded_in_order(weight: torch.Tensor) -> bool:
    """Whether the ranks' parts, one after another, are the flat weight. Tensor parallelism may split it otherwise."""
    return not is_dtensor(weight) or (weight.device_mesh.ndim == 1 and getattr(weight.placements[0], "dim", 0) == 0)


def gathered(weight: torch.Tensor, writable: bool = False) -> AbstractContextManager[None]:
    """A ZeRO-3 weight in one piece for a while. What rank 0 writes to it is kept if `writable`."""
    if not is_zero3(weight):
        return nullcontext()
    import deepspeed

    ranks.meet()
    return deepspeed.zero.GatheredParameters([weight], modifier_rank=0 if writable else None)
