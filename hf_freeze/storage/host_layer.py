"""One module's streamed weights on the host, and putting their copies in their places."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from ..models.torch_internals import own_parameters, write_count
from .stored_forms import stored_bytes, stored_tensors


class HostLayer:
    """The streamed weights of a layer or an embedding."""

    def __init__(self, module: nn.Module, weights: list[torch.Tensor]) -> None:
        self.module, self.weights = module, weights
        self.is_lent = False

    def has_exactly(self, weights: list[torch.Tensor]) -> bool:
        """Whether it holds these very tensors, in this order."""
        return list(map(id, self.weights)) == list(map(id, weights))

    @property
    def n_bytes(self) -> int:
        """What one copy to the device moves. It is worked out afresh, since a user may cast the model."""
        return stored_bytes(self.weights)

    def stamp(self) -> list[tuple[int, int]]:
        """A value that changes when a weight is written to in place, or given other data."""
        return [(write_count(tensor), tensor.data_ptr()) for tensor in stored_tensors(self.weights)]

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
