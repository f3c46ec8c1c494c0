"""Agreement between ranks. Every function here must be called by all of them, except the first three."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar, cast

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


def gather(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def pooled(items: Iterable[T]) -> list[T]:
    """The items of all ranks, each once."""
    return list(dict.fromkeys(item for of_rank in gather(list(items)) for item in of_rank))


def from_first_rank(job: Callable[[], T]) -> T:
    """Rank 0 does a job of any length, and all get its result."""
    return cast(T, gather(run_without_timeout(lambda: job() if rank() == 0 else None))[0])


def on_any(condition: bool) -> bool:
    if world_size() == 1:
        return condition
    device = "cpu" if "gloo" in dist.get_backend() else torch.accelerator.current_accelerator()
    flag = torch.tensor([int(condition)], device=device)
    dist.all_reduce(flag, op=dist.ReduceOp.MAX)
    return bool(flag.item())


def run_or_fail_together(job: Callable[[], T]) -> T:
    """Run a job that does not communicate. If it fails on one rank it fails on all, so that none is left waiting."""
    try:
        result = job()
    except Exception as error:
        gather((FreezeError, str(error)) if isinstance(error, FreezeError) else (RuntimeError, cause(error)))
        raise
    for index, failure in enumerate(gather(None)):
        if failure is not None:
            raise failure[0](f"On rank {index}: {failure[1]}")
    return result


def run_without_timeout(job: Callable[[], T]) -> T:
    """Likewise, for a job of any length: ranks keep meeting while it runs, so no collective times out."""
    if world_size() == 1:
        return job()
    with ThreadPoolExecutor(max_workers=1) as pool:
        future = pool.submit(job)
        while True:
            wait([future], timeout=_POLL_SECONDS)
            if not on_any(not future.done()):
                return run_or_fail_together(future.result)
