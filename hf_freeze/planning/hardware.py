"""The memory of this machine."""

import psutil
import torch


def gpu_count() -> int:
    return torch.cuda.device_count()


def gpu_memory() -> int | None:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory if gpu_count() else None


def host_memory() -> int:
    return int(psutil.virtual_memory().total)
