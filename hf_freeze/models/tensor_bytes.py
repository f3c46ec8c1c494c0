"""A tensor's raw bytes."""

import numpy as np
import torch


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a flat one of bytes. It is a view if the tensor is contiguous."""
    return tensor.detach().reshape(-1).view(torch.uint8)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The bytes of a tensor on the host, for reading."""
    # Not through numpy(), which fixes the storage's size for good. FSDP frees a weight by resizing its storage.
    return np.from_dlpack(as_bytes(tensor))


def shaped_like(tensor: torch.Tensor, flat_bytes: torch.Tensor) -> torch.Tensor:
    """A view of the bytes with the tensor's dtype and shape."""
    return flat_bytes.view(tensor.dtype).view(tensor.shape)
