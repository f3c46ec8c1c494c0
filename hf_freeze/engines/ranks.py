"""Agreement between ranks. Every function here must be called by all of them, except the first three.

Each exchange begins with the same small one, in which a rank says no, yes, or "I have failed". So a rank that fails
inside `failing_together` can answer whichever exchange the others have reached, and none is left waiting.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ..findings import FreezeError, must_stop_the_run, tolerating_failure
from ..text import cause

T = TypeVar("T")
_POLL_SECONDS = 0.2
_NO, _YES, _FAILED = range(3)


@dataclass(frozen=True)
class _Failure:
    """One rank's exception, in a form that can be sent to the others."""

    rank: int
    text: str
    stops_the_run: bool

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        stops_the_run = must_stop_the_run(error)
        return cls(rank(), str(error) if stops_the_run else cause(error), stops_the_run)

    def as_error(self) -> Exception:
        kind = FreezeError if self.stops_the_run else RuntimeError
        return kind(f"On rank {self.rank}: {self.text}")


class _FailedElsewhere(BaseException):
    """Carries another rank's failure out to `failing_together`, past any `except Exception` on the way."""


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or world_size())


def on_any(condition: bool) -> bool:
    if world_size() == 1:
        return condition
    signal = _highest_signal(_YES if condition else _NO)
    if signal == _FAILED:
        raise _FailedElsewhere(_gravest_failure(None))
    return signal == _YES


def meet() -> None:
    """Wait for all ranks. Inside `failing_together`, call it before any collective that is not from this module."""
    on_any(False)


def gather(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    meet()
    return _all_values(value)


def pooled(items: Iterable[T]) -> list[T]:
    """The items of all ranks, each once."""
    return list(dict.fromkeys(item for of_rank in gather(list(items)) for item in of_rank))


def from_first_rank(job: Callable[[], T]) -> T:
    """Rank 0 does a job of any length, and all get its result."""
    return cast(T, gather(run_without_timeout(lambda: job() if rank() == 0 else None))[0])


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block raises on one rank, it raises on all."""
    if world_size() == 1:
        yield
        return
    meet()  # so that a failure is never heard inside a block that its rank has not entered
    try:
        yield
        meet()
    except _FailedElsewhere as news:
        raise news.args[0].as_error() from None
    except Exception as error:
        _highest_signal(_FAILED)
        gravest = _gravest_failure(_Failure.of(error))
        if gravest.stops_the_run and not must_stop_the_run(error):
            raise gravest.as_error() from error
        raise


@contextmanager
def tolerating_together(of: str) -> Iterator[None]:
    """Around a check: if our code fails in it on any rank, that is one line, and all ranks go on after the block."""
    with tolerating_failure(of, is_shared=True), failing_together():
        yield


def result_on_all_or_none(of: str, job: Callable[[], T]) -> T | None:
    """Run a check or prepare an optimization. If that fails on any rank, all get None, and so all go without it."""
    with tolerating_failure(of, is_shared=True):
        with failing_together():
            result = job()
        return result
    return None


@failing_together()
def run_without_timeout(job: Callable[[], T]) -> T:
    """Run a job of any length that does not communicate. Ranks keep meeting meanwhile, so no collective times out."""
    if world_size() == 1:
        return job()
    with ThreadPoolExecutor(max_workers=1) as pool:
        future = pool.submit(job)
        while True:
            wait([future], timeout=_POLL_SECONDS)
            if not on_any(not future.done()):
                return future.result()


def _highest_signal(signal: int) -> int:
    device = "cpu" if "gloo" in dist.get_backend() else torch.accelerator.current_accelerator()
    signals = torch.tensor([signal], device=device)
    dist.all_reduce(signals, op=dist.ReduceOp.MAX)
    return int(signals.item())


def _all_values(value: T) -> list[T]:
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def _gravest_failure(own: _Failure | None) -> _Failure:
    """The first failure that stops the run, or else the first."""
    failures = [failure for failure in _all_values(own) if failure is not None]
    return max(failures, key=lambda failure: failure.stops_the_run)
