"""The memory and the GPU of this machine, or of one that is planned for."""

import math
from dataclasses import dataclass

import torch

from ..config.cards import CARDS, Card, card_like
from ..storage import host_memory as host

USUAL_DISK_SPEED = 5e9  # a good NVMe drive's


def memory_limit(given: int | None, on_gpu: bool) -> int | None:
    """Return the limit that the user gave, or else the current GPU's memory. None if there is neither."""
    if given:
        return given
    if on_gpu:
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return None


def card_here(given: int | None) -> Card:
    """Return the known card that is most like this machine's GPU, or without one like a GPU of `given` bytes."""
    if not torch.cuda.is_available():
        return card_like(given or 0)
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return card_like(properties.total_memory, properties.name)


def room_left(given: int | None, device: torch.device, in_use: int) -> float:
    """Return the device's memory limit less its peak use so far, in bytes. Infinite if there is no limit.

    `given` is the user's limit, if any. The peak is taken to be at least `in_use`.
    """
    on_gpu = device.type == "cuda"
    peak = torch.cuda.max_memory_reserved(device) if on_gpu else 0
    limit = memory_limit(given, on_gpu) or math.inf
    return limit - max(peak, in_use)


def host_memory() -> int:
    """Return this machine's main memory, in bytes."""
    return host.total()


def is_old_gpu(device: torch.device) -> bool:
    """Whether this is an NVIDIA GPU from before Ampere, which has no bf16 and no flash attention."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)


@dataclass(frozen=True)
class Machine:
    """The memory and disk that a run has, in bytes. What is None is not checked."""

    gpu: int  # of each
    card: Card = CARDS["H100"]  # whose rates the GPUs are taken to have
    host: int | None = None  # of all machines together
    disk: int | None = None
    disk_speed: float = USUAL_DISK_SPEED  # bytes a second
    free_host: int | None = None  # for layers that train there, if that is not `host`
    held_per_element: float = 0  # the bytes of the host's that each element of those takes already
