"""Agreement between ranks: sharing values, and failing together.

Every rank must call each function here, except `world_size`, `rank` and `local_world_size`.

Each exchange begins with the same all-reduce of one number, in which a rank says no, yes, or "I have failed". So a rank
that fails inside `failing_together` can answer whichever exchange the others have reached, and none is left waiting.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ..findings import FreezeError, must_stop_the_run, tolerating_failure
from ..text import cause

T = TypeVar("T")
_POLL_SECONDS = 0.2
_NO, _YES, _FAILED = range(3)  # the signals of an exchange, of which the highest wins


@dataclass(frozen=True)
class _Failure:
    """One rank's exception, in a form that can be sent to the others."""

    rank: int
    text: str
    stops_the_run: bool

    @classmethod
    def from_error(cls, error: Exception) -> "_Failure":
        """Describe an exception that was raised on this rank."""
        if must_stop_the_run(error):  # raised on purpose, so its whole message is written for the user
            return cls(rank(), str(error), stops_the_run=True)
        return cls(rank(), cause(error), stops_the_run=False)  # `cause` gives its type and first line

    def as_error(self) -> Exception:
        """The exception to raise for it on another rank."""
        kind = FreezeError if self.stops_the_run else RuntimeError
        return kind(f"On rank {self.rank}: {self.text}")


# Those of torchrun, deepspeed, Open MPI, MPICH or Intel MPI, MVAPICH and Slurm.
_LOCAL_SIZE_VARIABLES = """LOCAL_WORLD_SIZE LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS
    MV2_COMM_WORLD_LOCAL_SIZE SLURM_NTASKS_PER_NODE""".split()


class _FailedElsewhere(BaseException):
    """Carries another rank's failure out to `failing_together`, past any `except Exception` on the way."""

    def __init__(self, failure: _Failure) -> None:
        super().__init__(failure)
        self.failure = failure


def world_size() -> int:
    """The number of ranks, which is 1 outside a distributed run."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return 1


def rank() -> int:
    """This process's rank, which is 0 outside a distributed run."""
    return dist.get_rank() if world_size() > 1 else 0


def local_world_size() -> int:
    """The number of ranks on this machine, as the launcher gives it."""
    for variable in _LOCAL_SIZE_VARIABLES:
        if os.environ.get(variable, "").isdecimal():
            return int(os.environ[variable])
    return world_size()


def on_any(condition: bool) -> bool:
    """Whether the condition is true on any rank."""
    if world_size() == 1:
        return condition
    signal = _highest_signal(_YES if condition else _NO)
    if signal == _FAILED:
        raise _FailedElsewhere(_worst_failure(own=None))
    return signal == _YES


def barrier() -> None:
    """Wait for all ranks. Inside `failing_together`, call it before any collective that is not from this module."""
    on_any(False)


def gather(value: T) -> list[T]:
    """The value of every rank, in the order of the ranks."""
    if world_size() == 1:
        return [value]
    barrier()
    return _all_values(value)


def gather_unique(items: Iterable[T]) -> list[T]:
    """The items of all ranks, each once."""
    items_by_rank = gather(list(items))
    return list(dict.fromkeys(chain.from_iterable(items_by_rank)))


def from_first_rank(job: Callable[[], T]) -> T:
    """Run a job of any length on rank 0 alone, and return its result on all ranks."""

    def job_on_first_rank() -> T | None:
        return job() if rank() == 0 else None

    results = gather(run_without_timeout(job_on_first_rank))
    return cast(T, results[0])


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on all ranks if the block raises on one."""
    if world_size() == 1:
        yield
        return
    barrier()  # so that a failure is never heard inside a block that its rank has not entered
    try:
        yield
        barrier()  # to hear of a failure after the block's last exchange
    except _FailedElsewhere as elsewhere:
        raise elsewhere.failure.as_error() from None
    except Exception as error:
        _highest_signal(_FAILED)  # answers the exchange that the other ranks are waiting in
        worst = _worst_failure(own=_Failure.from_error(error))
        if worst.stops_the_run and not must_stop_the_run(error):
            raise worst.as_error() from error  # or this rank might go on while another stops
        raise


@contextmanager
def tolerating_together(of: str) -> Iterator[None]:
    """Let all ranks go on after the block if it fails on any of them, with one note that says so.

    `of` names the block's work in that note: "<of> failed". An error that is meant to stop the run is still raised.
    """
    with tolerating_failure(of, is_shared=True), failing_together():
        yield


def result_on_all_or_none(of: str, job: Callable[[], T]) -> T | None:
    """Run a check or prepare an optimization. If that fails on any rank, all get None, and so all go without it.

    `of` names the job in the note that reports its failure.
    """
    with tolerating_failure(of, is_shared=True):
        with failing_together():
            result = job()
        return result
    return None


@failing_together()
def run_without_timeout(job: Callable[[], T]) -> T:
    """Run a job of any length on each rank, and wait for all. The job must not communicate.

    It runs on a thread while the ranks poll each other, so that none waits in a collective until that times out.
    """
    if world_size() == 1:
        return job()
    with ThreadPoolExecutor(max_workers=1) as pool:
        future = pool.submit(job)
        while True:
            wait([future], timeout=_POLL_SECONDS)
            is_running_anywhere = on_any(not future.done())
            if not is_running_anywhere:
                return future.result()


def _highest_signal(signal: int) -> int:
    """Exchange signals with all ranks, and return the highest."""
    device = "cpu" if "gloo" in dist.get_backend() else torch.accelerator.current_accelerator()
    signals = torch.tensor([signal], device=device)
    dist.all_reduce(signals, op=dist.ReduceOp.MAX)
    return int(signals.item())


def _all_values(value: T) -> list[T]:
    """Exchange a picklable value with all ranks, with no exchange of signals first."""
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def _worst_failure(own: _Failure | None) -> _Failure:
    """Exchange failures with all ranks, and return the first that stops the run, or else the first of all."""
    failures = [failure for failure in _all_values(own) if failure is not None]
    for failure in failures:
        if failure.stops_the_run:
            return failure
    return failures[0]
