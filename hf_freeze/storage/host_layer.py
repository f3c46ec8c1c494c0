"""One module's streamed weights on the host, and their layout in the one flat buffer in which they are copied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from ..models.torch_internals import own_parameters, write_count

_ALIGNMENT = 512  # as the allocators', so that kernels are chosen as for a weight of its own


class HostLayer:
    """The streamed weights of a layer or an embedding."""

    def __init__(self, module: nn.Module, weights: list[torch.Tensor]) -> None:
        self.module, self.weights = module, weights
        self.is_lent = False

    def has_exactly(self, weights: list[torch.Tensor]) -> bool:
        """Whether it holds these very tensors, in this order."""
        return list(map(id, self.weights)) == list(map(id, weights))

    def layout(self) -> list[tuple[torch.Tensor, slice]]:
        """Each weight with its bytes' place in the buffer. It is worked out afresh, since a user may cast the model."""
        layout, start = [], 0
        for weight in self.weights:
            layout.append((weight, slice(start, start + weight.nbytes)))
            start += aligned(weight.nbytes)
        return layout

    @property
    def n_bytes(self) -> int:
        """The length of the buffer."""
        return sum(aligned(weight.nbytes) for weight in self.weights)

    def stamp(self) -> list[tuple[int, int]]:
        """A value that changes when a weight is written to in place, or given other data."""
        return [(write_count(weight), weight.data_ptr()) for weight in self.weights]

    def stand_ins(self, buffer: torch.Tensor) -> list[nn.Parameter]:
        """Make a frozen Parameter for each weight, as a view of `buffer`, which is the layer's copy on the device."""
        stand_ins = []
        for weight, place in self.layout():
            view = buffer[place].view(weight.dtype).view(weight.shape)
            # `.data` gives each a write counter of its own. A parametrization counts as a write, and autograd would
            # take that for a write to all the others.
            stand_ins.append(nn.Parameter(view.data, requires_grad=False))
        return stand_ins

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


def aligned(n_bytes: int) -> int:
    """Rounded up to the alignment."""
    return (n_bytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
