"""The way from the host to the device. All of streaming that needs CUDA is here."""

import mmap
import weakref
from collections.abc import Callable

import numpy as np
import torch

from . import host_memory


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
        whole = np.empty(n_bytes + 2 * mmap.PAGESIZE, np.uint8)
        start = -whole.ctypes.data % mmap.PAGESIZE
        self._pin(whole, whole.ctypes.data + start, n_bytes)
        return whole[start : start + n_bytes]

    def _pin(self, owner: np.ndarray, address: int, n_bytes: int) -> None:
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

    def _pin(self, owner: np.ndarray, address: int, n_bytes: int) -> None:
        torch.cuda.check_error(int(torch.cuda.cudart().cudaHostRegister(address, n_bytes, 0)))
        weakref.finalize(owner, torch.cuda.cudart().cudaHostUnregister, address).atexit = False

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        self._stream.synchronize()

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", non_blocking=True)

    def ready_to_send(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(self._stream):  # which also picks the card, on a thread that has none yet
            return tensor.pin_memory()

    def room(self, limit: int | None) -> int:
        free, allocated = torch.cuda.mem_get_info(self.device)[0], torch.cuda.memory_allocated(self.device)
        return int(min(free + torch.cuda.memory_reserved(self.device), limit or 2**63) - allocated)


def link_to(device: torch.device) -> Link:
    return CudaLink(device) if device.type == "cuda" else Link(device)
