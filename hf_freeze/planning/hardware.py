"""The memory of this machine."""

import os

import torch


def gpu_count() -> int:
    return torch.cuda.device_count()


def gpu_memory() -> int | None:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory if gpu_count() else None


def host_memory() -> int | None:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, OSError, ValueError):
        return None
