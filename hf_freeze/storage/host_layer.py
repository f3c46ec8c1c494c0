"""One module's streamed weights on the host, and putting their copies in their places."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from ..models.torch_internals import own_parameters
from .stored_forms import stored_bytes


class HostLayer:
    """The streamed weights of a layer or an embedding."""

    def __init__(self, module: nn.Module, weights: list[torch.Tensor]) -> None:
        self.module, self.weights = module, weights
        self.is_lent = False
        # Stand-ins, each with its weight's index: those of the last loan, and those that a kernel has kept.
        self._last_lent: list[tuple[int, weakref.ref[nn.Parameter]]] = []
        self._emptied: list[tuple[int, weakref.ref[nn.Parameter]]] = []

    @property
    def n_bytes(self) -> int:
        """What one copy to the device moves. It is worked out afresh, since a user may cast the model."""
        return stored_bytes(self.weights)

    @contextmanager
    def lent(self, stand_ins: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
        """Like `replaced_by`. The stand-ins that were emptied have their values again meanwhile."""
        self._last_lent = [(index, weakref.ref(stand_in)) for index, stand_in in enumerate(stand_ins)]
        self._emptied = [(index, kept) for index, kept in self._emptied if kept() is not None]
        try:
            for index, kept in self._emptied:
                if (stand_in := kept()) is not None:
                    stand_in.data = stand_ins[index].data
            with self.replaced_by(stand_ins) as others:
                yield others
        finally:
            self._empty()

    def empty_kept_stand_ins(self) -> None:
        """After a loan, take the memory from those of its matrices that something still holds, until the next loan.

        Fused kernels such as axolotl's keep their weights for backward, where no checkpoint frees them.
        """
        self._emptied += [(index, kept) for index, kept in self._last_lent if self.weights[index].ndim > 1]
        self._empty()

    def _empty(self) -> None:
        for _, kept in self._emptied:
            if (stand_in := kept()) is not None:
                stand_in.data = torch.empty(0, dtype=stand_in.dtype, device=stand_in.device)

    @contextmanager
    def replaced_by(self, stand_ins: Sequence[nn.Parameter | None]) -> Iterator[list[nn.Parameter]]:
        """Put a stand-in wherever the module holds one of the weights. Yields the module's other parameters.

        The places are looked up each time, since other code may have moved a weight or replaced its owner.
        """
        stand_in_of = dict(zip(map(id, self.weights), stand_ins, strict=True))
        places, others = [], []
        for table in map(own_parameters, self.module.modules()):
            for name, weight in table.items():
                if id(weight) in stand_in_of:
                    places.append((table, name, weight))
                elif weight is not None:
                    others.append(weight)
        try:
            self.is_lent = True
            for table, name, weight in places:
                table[name] = stand_in_of[id(weight)]
            yield others
        finally:
            for table, name, weight in places:
                table[name] = weight
            self.is_lent = False
