"""The way from the host to the device. All of streaming that needs CUDA is here."""

import mmap
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from . import host_memory

T = TypeVar("T")


class Link:
    """On a CPU: the same copies as to a GPU, within one memory."""

    pins = False
    # How many times as long as its copy a layer should compute. Here the copy takes cores away from the computing.
    headroom = 40

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, n_bytes: int) -> torch.Tensor:
        """Always afresh: autograd, or a kernel's context, may still hold the last one."""
        with torch.inference_mode(False):
            return torch.empty(n_bytes, dtype=torch.uint8, device=self.device)

    def host_buffer(self, n_bytes: int) -> np.ndarray:
        """Of exactly this size, where torch's pinned memory would round up to a power of two."""
        pages = mmap.mmap(-1, n_bytes, access=mmap.ACCESS_COPY)
        buffer = np.frombuffer(pages, np.uint8)
        self._pin(pages, buffer)
        return buffer

    def _pin(self, pages: mmap.mmap, buffer: np.ndarray) -> None:
        pass

    def mark(self) -> Callable[[], None]:
        """Gives what waits, on any thread, until the device has done all that it has been given so far."""
        return lambda: None

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """For a thread of its own. It runs beside the device's work, and returns when it is done."""
        np.copyto(target.numpy(), source.numpy())

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """The host may read the result only after a mark."""
        return tensor.cpu()

    def ready_to_send(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def room(self, limit: int | None) -> int:
        return host_memory.room()


class CudaLink(Link):
    pins, headroom = True, 3

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def _on_this_card(self, call: Callable[..., T], *args: Any) -> T:
        """A new thread starts on card 0, and would make a context there."""
        torch.cuda.set_device(self.device)
        return call(*args)

    def _pin(self, pages: mmap.mmap, buffer: np.ndarray) -> None:
        runtime, address = torch.cuda.cudart(), buffer.ctypes.data
        # A failure stays on its thread, and the next kernel there would report it.
        with ThreadPoolExecutor(1, "hf_freeze-pin") as thread:
            status = thread.submit(self._on_this_card, runtime.cudaHostRegister, address, buffer.nbytes, 0).result()
        torch.cuda.check_error(int(status))
        weakref.finalize(buffer, runtime.cudaHostUnregister, address).atexit = False
        if hasattr(mmap, "MADV_DONTFORK"):  # or Linux copies pinned pages for each worker of a data loader
            pages.madvise(mmap.MADV_DONTFORK)

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.device))
        return partial(self._on_this_card, event.synchronize)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with self._on_this_card(torch.cuda.stream, self._stream):
            target.copy_(source, non_blocking=True)
        self._stream.synchronize()

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", non_blocking=True)

    def ready_to_send(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._on_this_card(tensor.pin_memory)

    def room(self, limit: int | None) -> int:
        free, allocated = torch.cuda.mem_get_info(self.device)[0], torch.cuda.memory_allocated(self.device)
        return int(min(free + torch.cuda.memory_reserved(self.device), limit or 2**63) - allocated)


def link_to(device: torch.device) -> Link:
    if device.type != "cuda":
        return Link(device)
    return CudaLink(torch.empty(0, device=device).device)  # with its index
