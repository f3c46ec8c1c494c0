"""The gradients of trainable weights that live on the host. Outside a sweep's backward each is its weight's `.grad`."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils import get_total_norm
from torch.utils.weak import WeakTensorKeyDictionary

from ..models.tensor_bytes import shaped_like
from ..models.torch_internals import gradient_hook_tables, write_count
from .link import Copy, Link, Mark


class _OnDevice(torch.autograd.Function):
    """A weight's copy as a function of the weight, so that autograd sums its gradient on the host."""

    @staticmethod
    def forward(_context: Any, _weight: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
        return copy.detach()

    @staticmethod
    def backward(_context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.cpu(), None


class _Buffer:
    """Pinned memory for one weight's gradient, step after step."""

    def __init__(self, weight: torch.Tensor, link: Link) -> None:
        self.bytes = link.host_bytes(weight.nbytes)
        self._handed_out: weakref.ref[torch.UntypedStorage] | None = None

    def is_free_for(self, weight: torch.Tensor) -> bool:
        """False while someone still holds an earlier step's gradient, which must keep its values."""
        is_held = self._handed_out is not None and self._handed_out() is not None
        return not is_held and len(self.bytes) == weight.nbytes

    def gradient_of(self, weight: torch.Tensor) -> torch.Tensor:
        alias = torch.from_numpy(self.bytes.numpy())  # it has a storage of its own, which can be watched
        self._handed_out = weakref.ref(alias.untyped_storage())
        return shaped_like(weight, alias)


class HostGradients:
    """Connects the stand-ins of a lent layer to the gradients of its weights."""

    def __init__(self) -> None:
        self._buffers: dict[torch.Tensor, _Buffer] = {}
        self._leaving: list[Copy] = []  # the last layer's, whose memory the copy may still be reading
        self._left = Mark()
        self._norms = WeakTensorKeyDictionary()  # by gradient; each with that one's count of writes

    def connected(self, weights: Sequence[torch.Tensor], copies: Sequence[nn.Parameter]) -> list[Any]:
        """Return stand-ins through which each backward pass reaches the weights, with their hooks. That is slow."""
        # Never leaves, even with no gradient to come: autocast would keep a cast of each until the pass ends.
        with torch.inference_mode(False), torch.enable_grad():
            pairs = zip(weights, copies, strict=True)
            return [_OnDevice.apply(weight, copy) if weight.requires_grad else copy for weight, copy in pairs]

    @contextmanager
    def summed_on_device(
        self, weights: Sequence[torch.Tensor], copies: Sequence[nn.Parameter], link: Link
    ) -> Iterator[list[Any]]:
        """Yield stand-ins that sum their own gradients. At the end those start for the host; see `finish`."""
        stand_ins, leaves = self.connected(weights, copies), {}
        for index, weight in enumerate(weights):
            if weight.requires_grad and not _has_hooks_of_others(weight):
                stand_ins[index] = leaves[weight] = nn.Parameter(copies[index].detach())
                if weight.grad is not None:  # go on from an earlier sweep, so that the order of the sum is the usual
                    leaves[weight].grad = weight.grad.to(link.device, non_blocking=True, copy=True)
        yield stand_ins
        gradients = {weight: leaf.grad for weight, leaf in leaves.items() if leaf.grad is not None}
        if gradients:
            leaving = [(self._place_for(weight, link), gradient) for weight, gradient in gradients.items()]
            left = link.copy(leaving, after=[link.mark()])
            for place, gradient in leaving:
                self._norms[place] = get_total_norm([gradient]), write_count(place)
            with link.waits.waiting():
                self._left.hold_device()  # before the earlier gradients are freed, and their memory is used again
            self._leaving, self._left = leaving, left

    def _place_for(self, weight: torch.Tensor, link: Link) -> torch.Tensor:
        """Return the weight's `.grad`, which is made if it has none."""
        if weight.grad is None:
            if weight not in self._buffers or not self._buffers[weight].is_free_for(weight):
                self._buffers[weight] = _Buffer(weight, link)
            weight.grad = self._buffers[weight].gradient_of(weight)
        return weight.grad

    def norm_of(self, gradient: torch.Tensor) -> torch.Tensor | None:
        """The Euclidean norm that a gradient had as it left the device, unless it has been written to since."""
        norm, writes = self._norms.get(gradient, (None, None))
        return norm if writes == write_count(gradient) else None

    def forget_norms(self) -> None:
        """Call it before code that may edit a gradient without a trace."""
        self._norms.clear()

    def finish(self) -> None:
        """Wait until the host has all gradients."""
        self._left.wait()
        self._leaving, self._left = [], Mark()

    def free_buffers(self) -> None:
        self.finish()
        self._buffers.clear()


def _has_hooks_of_others(weight: torch.Tensor) -> bool:
    """Whether a hook may want to change the gradient, as axolotl's do to train some rows. Ours only look."""
    hooks = [hook for table in gradient_hook_tables(weight) for hook in table.values()]
    return not all(str(getattr(hook, "__module__", "")).startswith("hf_freeze.") for hook in hooks)
