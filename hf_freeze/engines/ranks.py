"""Agreement between ranks. Every function here must be called by all of them, except the first four."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..findings import FreezeError
from ..text import cause

T = TypeVar("T")
_POLL_SECONDS = 0.2


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or world_size())


def is_main() -> bool:
    # A hand-written loop may freeze before it joins the process group.
    return rank() == 0 and (world_size() > 1 or os.environ.get("RANK", "0") == "0")


def gather(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_any(condition: bool) -> bool:
    if world_size() == 1:
        return condition
    device = "cpu" if "gloo" in dist.get_backend() else torch.accelerator.current_accelerator()
    flag = torch.tensor([int(condition)], device=device)
    dist.all_reduce(flag, op=dist.ReduceOp.MAX)
    return bool(flag.item())


def together(job: Callable[[], T]) -> T:
    """Run a job that does not communicate. If it fails on one rank it fails on all, so that none is left waiting."""
    try:
        result = job()
    except Exception as error:
        gather(str(error) if isinstance(error, FreezeError) else cause(error))
        raise
    for index, failure in enumerate(gather(None)):
        if failure is not None:
            raise FreezeError(f"On rank {index}: {failure}")
    return result


def patiently(job: Callable[[], T]) -> T:
    """As `together`, for a job of any length: ranks keep meeting while it runs, so no collective times out."""
    if world_size() == 1:
        return job()
    with ThreadPoolExecutor(max_workers=1) as pool:
        future = pool.submit(job)
        while True:
            wait([future], timeout=_POLL_SECONDS)
            if not on_any(not future.done()):
                return together(future.result)
