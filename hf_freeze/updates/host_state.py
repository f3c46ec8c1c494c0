"""The weights that live on the host while they train, and the optimizer's state that waits there."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TypeGuard

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from ..storage.link import Link


def is_large_state(name: str, value: object) -> TypeGuard[torch.Tensor]:
    """Whether an entry of a weight's state goes where the weight is stepped. The count of steps has its own rule."""
    return name != "step" and isinstance(value, torch.Tensor) and not value.is_sparse


class HostState:
    """Says what is on the host, and gives the state its memory there."""

    def __init__(self, link: Link, weights: Collection[torch.Tensor], only_state: Collection[torch.Tensor]) -> None:
        """`weights` are on the host with their gradients and state. Those in `only_state` are on the device."""
        self.link = link
        self.weights = set(weights)
        self.with_state = self.weights.union(only_state)
        self._homes = WeakTensorKeyDictionary()

    def new_home(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """An empty tensor on the host, which is pinned if it can be."""
        home = self.link.host_bytes(shape.numel() * dtype.itemsize).view(dtype).view(shape)
        self._homes[home] = True
        return home

    def settle(self, optimizer: Optimizer) -> None:
        """Move to its place any state that a checkpoint, an earlier run or the user has left elsewhere."""
        for group in optimizer.param_groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for weight in group["params"]:
                state = optimizer.state.get(weight, {})
                for name, value in state.items():
                    if weight in self.with_state and is_large_state(name, value):
                        if value not in self._homes:
                            state[name] = self.new_home(value.shape, value.dtype).copy_(value)
                    elif is_large_state(name, value) and not getattr(value, "is_paged", False):
                        state[name] = value.to(weight.device)
                    elif name == "step" and counts_on_device:
                        state[name] = value.to(self.link.device)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A context for load_state_dict(), which puts each weight's state where that weight seems to be."""
        on_device = {weight: weight.data for weight in self.with_state - self.weights}
        try:
            for weight in on_device:
                weight.data = torch.empty((), dtype=weight.dtype).expand(weight.shape)
            yield
        finally:
            for weight, data in on_device.items():
                weight.data = data
