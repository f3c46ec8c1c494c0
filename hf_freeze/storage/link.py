"""Copying between the host and the device. All of streaming that needs CUDA is here."""

import mmap
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from ..models.tensor_bytes import as_array
from . import host_memory
from .copy_waits import CopyWaits

T = TypeVar("T")
Copy = tuple[torch.Tensor, torch.Tensor]  # a target and its source


class Mark:
    """A point in the device's work. This one is for a CPU, which has always got there."""

    def is_reached(self) -> bool:
        return True

    def wait(self) -> None:
        """Return when the device has got there. Any thread may call it."""

    def hold_device(self) -> None:
        """Make the work that the device is given from now on wait for it."""


class Link:
    """The way to a device. This one is for a CPU: it makes the same copies as to a GPU, within one memory."""

    pins = False  # whether more memory can be pinned, which makes copies faster
    # How many times as long as its copy a layer should compute. Here the copy takes cores away from the computing.
    headroom = 40

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.waits = CopyWaits(device)

    def allocate(self, n_bytes: int) -> torch.Tensor:
        """A new buffer on the device. None is ever reused: autograd, or a kernel's context, may still hold it."""
        with torch.inference_mode(False):
            return torch.empty(n_bytes, dtype=torch.uint8, device=self.device)

    def pinned_bytes(self, n_bytes: int, is_small: bool = False) -> torch.Tensor:
        """A pinned tensor of exactly this size, where torch's would be rounded up to a power of two."""
        pages = mmap.mmap(-1, max(n_bytes, 1), access=mmap.ACCESS_COPY)
        buffer = np.frombuffer(pages, np.uint8)
        self._pin(pages, buffer, is_small)
        with torch.inference_mode(False):
            return torch.from_numpy(buffer)[:n_bytes]

    def host_bytes(self, n_bytes: int, is_small: bool = False) -> torch.Tensor:
        """A tensor of bytes on the host, which is pinned if it can be. A small one is tried even after a failure."""
        try:
            if self.pins or is_small:
                return self.pinned_bytes(n_bytes, is_small)
        except RuntimeError:  # ordinary memory is only slower
            pass
        with torch.inference_mode(False):
            return torch.empty(n_bytes, dtype=torch.uint8)

    def _pin(self, pages: mmap.mmap, buffer: np.ndarray, is_small: bool) -> None:
        """Lock the pages in memory for as long as the buffer lives. A CPU has no need."""

    def mark(self) -> Mark:
        """The end of all that the device has been given so far."""
        return Mark()

    def copy(self, copies: list[Copy], after: Iterable[Mark] = ()) -> Mark:
        """Start copies that all go the same way, beside the device's other work. Returns the mark of their end."""
        for target, source in copies:
            # Through numpy, which takes one thread and leaves torch's to the computing.
            np.copyto(target.reshape(-1).view(torch.uint8).numpy(), as_array(source))
        return Mark()

    def ready_to_send(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host tensor in the form that is quickest to send to the device."""
        return tensor

    def room(self, limit: int | None) -> int:
        """The bytes that can still be allocated on the device, if it is taken to have no more than `limit`."""
        return host_memory.room()


class _CudaMark(Mark):
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.device = stream.device
        self.event = torch.cuda.Event(blocking=True)
        self.event.record(stream)

    def is_reached(self) -> bool:
        return bool(self.event.query())

    def wait(self) -> None:
        _on_card(self.device, self.event.synchronize)

    def hold_device(self) -> None:
        self.event.wait(torch.cuda.current_stream(self.device))


class CudaLink(Link):
    """The way to a GPU. Copies run beside the computing, on one stream for each direction."""

    pins = True
    headroom = 3

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._to_card, self._to_host = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._unpinners: list[Callable[[], object]] = []

    def _pin(self, pages: mmap.mmap, buffer: np.ndarray, is_small: bool) -> None:
        """Register the buffer with CUDA as pinned memory, until it is garbage collected."""
        if hasattr(mmap, "MADV_DONTFORK"):  # or Linux copies pinned pages for each worker of a data loader
            pages.madvise(mmap.MADV_DONTFORK)
        runtime, address = torch.cuda.cudart(), buffer.ctypes.data
        # On a thread of its own: CUDA remembers a failure per thread, and the next kernel there would raise it.
        with ThreadPoolExecutor(1, "hf_freeze-pin") as thread:
            status = thread.submit(_on_card, self.device, runtime.cudaHostRegister, address, buffer.nbytes, 0).result()
        if int(status):
            self._stop_pinning()
            torch.cuda.check_error(int(status))
        unpin = weakref.finalize(buffer, runtime.cudaHostUnregister, address)
        unpin.atexit = False
        self._unpinners.append(unpin)
        if not (self.pins or is_small):  # another thread has met the cap, and this took the room that it gave back
            unpin()

    def _stop_pinning(self) -> None:
        """Unpin all. The system has a cap, as WSL2 does, and Trainer's loader fails if it finds none of that left."""
        self.pins = False
        _on_card(self.device, torch.cuda.synchronize, self.device)
        unpinners, self._unpinners = self._unpinners, []
        for unpin in unpinners:
            unpin()

    def mark(self) -> Mark:
        return _CudaMark(torch.cuda.current_stream(self.device))

    def copy(self, copies: list[Copy], after: Iterable[Mark] = ()) -> Mark:
        stream = self._to_host if copies and copies[0][0].is_cpu else self._to_card
        with _on_card(self.device, torch.cuda.stream, stream):
            for mark in after:
                mark.hold_device()
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        return _CudaMark(stream)

    def ready_to_send(self, tensor: torch.Tensor) -> torch.Tensor:
        return _on_card(self.device, tensor.pin_memory)

    def room(self, limit: int | None) -> int:
        free, _total = torch.cuda.mem_get_info(self.device)
        within_reach = free + torch.cuda.memory_reserved(self.device)
        if limit:
            within_reach = min(within_reach, limit)
        return int(within_reach - torch.cuda.memory_allocated(self.device))


def _on_card(device: torch.device, call: Callable[..., T], *args: Any) -> T:
    """Make a CUDA call from any thread. A new thread starts on card 0, and would make a context there."""
    torch.cuda.set_device(device)
    return call(*args)


def link_to(device: torch.device) -> Link:
    """The kind of link that suits the device."""
    if device.type != "cuda":
        return Link(device)
    return CudaLink(torch.empty(0, device=device).device)  # with its index
