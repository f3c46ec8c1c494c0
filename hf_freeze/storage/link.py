"""Copying between the host and the device. All of streaming that needs CUDA is here."""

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
    """The way to a device. This one is for a CPU: it makes the same copies as to a GPU, within one memory."""

    pins = False  # whether pinning makes copies faster
    # How many times as long as its copy a layer should compute. Here the copy takes cores away from the computing.
    headroom = 40

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, n_bytes: int) -> torch.Tensor:
        """A new buffer on the device. None is ever reused: autograd, or a kernel's context, may still hold it."""
        with torch.inference_mode(False):
            return torch.empty(n_bytes, dtype=torch.uint8, device=self.device)

    def host_buffer(self, n_bytes: int) -> np.ndarray:
        """A pinned buffer of exactly this size, where torch's would be rounded up to a power of two."""
        pages = mmap.mmap(-1, n_bytes, access=mmap.ACCESS_COPY)
        buffer = np.frombuffer(pages, np.uint8)
        self._pin(pages, buffer)
        return buffer

    def host_tensor(self, n_bytes: int) -> torch.Tensor:
        """A tensor of bytes on the host, which is pinned if more can be."""
        try:
            return torch.from_numpy(self.host_buffer(n_bytes))
        except RuntimeError:  # ordinary memory is only slower
            return torch.empty(n_bytes, dtype=torch.uint8)

    def _pin(self, pages: mmap.mmap, buffer: np.ndarray) -> None:
        """Lock the pages in memory for as long as the buffer lives. A CPU has no need."""

    def mark(self) -> Callable[[], None]:
        """Return a function that waits, on any thread, until the device has done all that it has been given so far."""
        return lambda: None

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy bytes either way beside the device's other work, and return when done. Call it on another thread."""
        np.copyto(target.numpy(), source.numpy())

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Start copying a tensor to the host. The host may read the result only after waiting for a `mark`."""
        return tensor.cpu()

    def ready_to_send(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host tensor in the form that is quickest to send to the device."""
        return tensor

    def room(self, limit: int | None) -> int:
        """The bytes that can still be allocated on the device, if it is taken to have no more than `limit`."""
        return host_memory.room()

    def host_room(self) -> int:
        return host_memory.room()


class CudaLink(Link):
    """The way to a GPU. Copies run on a stream of their own, beside the computing."""

    pins = True
    headroom = 3

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def _on_this_card(self, call: Callable[..., T], *args: Any) -> T:
        """Make a CUDA call from any thread. A new thread starts on card 0, and would make a context there."""
        torch.cuda.set_device(self.device)
        return call(*args)

    def _pin(self, pages: mmap.mmap, buffer: np.ndarray) -> None:
        """Register the buffer with CUDA as pinned memory, until it is garbage collected."""
        runtime, address = torch.cuda.cudart(), buffer.ctypes.data
        # On a thread of its own: CUDA remembers a failure per thread, and the next kernel there would raise it.
        with ThreadPoolExecutor(1, "hf_freeze-pin") as thread:
            status = thread.submit(self._on_this_card, runtime.cudaHostRegister, address, buffer.nbytes, 0).result()
        torch.cuda.check_error(int(status))
        unpin = weakref.finalize(buffer, runtime.cudaHostUnregister, address)
        unpin.atexit = False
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
        free, _total = torch.cuda.mem_get_info(self.device)
        within_reach = free + torch.cuda.memory_reserved(self.device)
        if limit:
            within_reach = min(within_reach, limit)
        return int(within_reach - torch.cuda.memory_allocated(self.device))


def link_to(device: torch.device) -> Link:
    """The kind of link that suits the device."""
    if device.type != "cuda":
        return Link(device)
    return CudaLink(torch.empty(0, device=device).device)  # with its index
