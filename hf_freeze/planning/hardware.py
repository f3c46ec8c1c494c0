"""The memory of this machine."""

import math
from dataclasses import dataclass

import torch

from ..storage import host_memory as host


def memory_limit(given: int | None, on_gpu: bool) -> int | None:
    return given or (torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory if on_gpu else None)


def room_left(given: int | None, device: torch.device, in_use: int) -> float:
    """What could stay on the device beside the largest need so far, which is at least `in_use`."""
    peak = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
    return (memory_limit(given, device.type == "cuda") or math.inf) - max(peak, in_use)


def host_memory() -> int:
    return host.total()


def is_old_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)


@dataclass(frozen=True)
class Machine:
    """In bytes. What is None is not checked."""

    gpu: int  # of each
    host: int | None = None  # of all machines together
    disk: int | None = None
