"""How long operations take on a GPU: their arithmetic and their bytes against its published rates."""

from collections import defaultdict
from enum import Enum

from ...config.cards import Card
from ..tracing.operations import Operation, Operations

# The shares of the published rates that kernels reach. They are the same for every card and every run.
MATMUL_EFFICIENCY = 0.75  # an H100 reached 757 of its 989 TFLOPS
ATTENTION_EFFICIENCY = 0.35
MEMORY_EFFICIENCY = 0.8
LINK_EFFICIENCY = 0.8  # and 51 of its 64 GB/s from pinned memory
LAUNCH_SECONDS = 10e-6  # Python's, to start a kernel


class Cause(Enum):
    """What a step's time can go to."""

    ARITHMETIC = "the GPU's arithmetic"
    FP32 = "the GPU's fp32 arithmetic"
    MEMORY = "the GPU's memory bandwidth"
    LAUNCHES = "starting small kernels"
    LINK = "copying frozen layers to the GPU"
    DISK = "reading frozen layers from the disk"
    CACHE = "the cache's files"
    PEERS = "communication between the GPUs"
    OFFLOAD = "the offload"


class Seconds(defaultdict[Cause, float]):
    """Time, by its cause."""

    def __init__(self) -> None:
        super().__init__(float)

    @property
    def total(self) -> float:
        return sum(self.values())

    def add(self, other: "Seconds", times: float = 1) -> None:
        """Add another stretch of time, so many times."""
        for cause, seconds in other.items():
            self[cause] += seconds * times

    def wait_for(self, cause: Cause, seconds: float) -> None:
        """Add the part of a transfer that does not fit in the time so far, which it runs beside."""
        self[cause] += max(0, seconds - self.total)


def seconds_on(card: Card, operations: Operations, fill: float = 1) -> Seconds:
    """Return the time of these operations. Each takes as long as its arithmetic or its bytes, whichever is slower.

    With `fill`, the batch has only that share of the tokens that the operations are for.
    """
    seconds = Seconds()
    for operation, count in operations.items():
        cause, computing = _arithmetic(card, operation)
        moving = memory_seconds(card, operation.n_bytes)
        if moving > computing:
            seconds[Cause.MEMORY] += count * moving * fill
        else:
            seconds[cause] += count * computing * fill
    seconds.wait_for(Cause.LAUNCHES, operations.total() * LAUNCH_SECONDS)
    return seconds


def _arithmetic(card: Card, operation: Operation) -> tuple[Cause, float]:
    if operation.kind == "fp32 matmul":
        return Cause.FP32, operation.flops / (card.fp32_tflops * 1e12 * MATMUL_EFFICIENCY)
    efficiency = ATTENTION_EFFICIENCY if operation.kind == "attention" else MATMUL_EFFICIENCY
    return Cause.ARITHMETIC, operation.flops / (card.half_tflops * 1e12 * efficiency)


def memory_seconds(card: Card, n_bytes: float) -> float:
    """Return the time to read or write these bytes in the GPU's memory."""
    return n_bytes / (card.memory_gb_per_second * 1e9 * MEMORY_EFFICIENCY)


def link_seconds(gb_per_second: float, n_bytes: float) -> float:
    """Return the time to send these bytes over a link with this published rate."""
    return n_bytes / (gb_per_second * 1e9 * LINK_EFFICIENCY)
