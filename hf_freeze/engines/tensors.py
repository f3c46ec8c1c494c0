"""The size and the local part of a weight, however it is sharded or quantized. Only the last two communicate."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist

from . import ranks


def is_zero3(weight: torch.Tensor) -> bool:
    """Whether DeepSpeed ZeRO-3 has partitioned this weight."""
    return hasattr(weight, "ds_id")


def is_dtensor(weight: torch.Tensor) -> bool:
    """Whether this is a DTensor, as under FSDP2 or tensor parallelism."""
    return hasattr(weight, "device_mesh")


def full_shape(weight: torch.Tensor) -> tuple[int, ...]:
    """The shape of the whole weight, even if this rank has only a part of it."""
    return tuple(weight.ds_shape if is_zero3(weight) else weight.shape)


def full_numel(weight: torch.Tensor) -> int:
    """The number of parameters in the whole weight, before any sharding or quantization."""
    # bitsandbytes packs two 4-bit values into a byte and keeps the real shape beside them.
    quant_state = getattr(weight, "quant_state", None)
    unpacked_shape = getattr(quant_state, "shape", None)
    if unpacked_shape is not None:
        return math.prod(unpacked_shape)
    return math.prod(full_shape(weight))


def local_part(weight: torch.Tensor) -> torch.Tensor:
    """The elements that this rank holds, flat and without padding."""
    if is_zero3(weight):
        shard = weight.ds_tensor
        start = shard.ds_numel * dist.get_rank(weight.ds_process_group)
        numel_from_start = max(0, weight.ds_numel - start)  # anything past the weight's end is padding
        return shard.detach().flatten()[:numel_from_start]
    return local_tensor(weight).detach().flatten()


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor. Any other tensor is returned as it is."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def is_sharded_in_order(weight: torch.Tensor) -> bool:
    """Whether the ranks' parts, one after another, are the flat weight. Tensor parallelism may split it otherwise."""
    if not is_dtensor(weight):
        return True
    if weight.device_mesh.ndim != 1:
        return False
    sharded_dim = getattr(weight.placements[0], "dim", 0)  # a replicated weight's placement has none
    return sharded_dim == 0


def gathered(weight: torch.Tensor, writable: bool = False) -> AbstractContextManager[None]:
    """A context in which a ZeRO-3 weight is whole on every rank. With `writable`, what rank 0 writes to it is kept."""
    if not is_zero3(weight):
        return nullcontext()
    import deepspeed

    ranks.barrier()
    return deepspeed.zero.GatheredParameters([weight], modifier_rank=0 if writable else None)


def copy_columns(matrix: torch.Tensor, columns: slice) -> torch.Tensor:
    """Copy some columns of a matrix to the host, in fp32. Under ZeRO-3 all ranks call it, and send only those."""
    if not is_zero3(matrix):
        return matrix.detach()[:, columns].to("cpu", torch.float32, copy=True)
    n_rows, width = full_shape(matrix)
    places = width * torch.arange(n_rows)[:, None] + torch.arange(width)[columns]  # in the flat matrix
    part = local_part(matrix)
    places_in_part = places.flatten() - matrix.ds_tensor.ds_numel * dist.get_rank(matrix.ds_process_group)
    own = places_in_part[(places_in_part >= 0) & (places_in_part < len(part))]
    values = torch.cat(ranks.gather(part[own.to(part.device)].to("cpu", torch.float32)))
    # Parts that are on NVMe give no values, and then there are no rows.
    return values.view(places.shape) if values.numel() == places.numel() else torch.empty(0, places.shape[1])
