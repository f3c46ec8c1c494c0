"""One module's streamed weights where they live, on the host, and their layout in the one buffer that travels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from ..models.mapped_files import as_array, span_of
from ..models.torch_internals import own_parameters, write_count
from .link import Link

_ALIGNMENT = 512  # as the allocators', so that kernels are chosen as for a weight of its own


class HostLayer:
    def __init__(self, module: nn.Module, weights: list[torch.Tensor]) -> None:
        self.module, self.weights = module, weights
        self.is_lent = False
        self._pinned: torch.Tensor | None = None

    def _offsets(self) -> list[int]:
        """The last is the end."""
        return list(accumulate((weight.nbytes + -weight.nbytes % _ALIGNMENT for weight in self.weights), initial=0))

    @property
    def n_bytes(self) -> int:
        return self._offsets()[-1]

    @property
    def stamp(self) -> list[Any]:
        return [(write_count(weight), weight.data_ptr()) for weight in self.weights]

    @property
    def pinned(self) -> torch.Tensor | None:
        """The buffer, for as long as the weights lie in it."""
        base = 0 if self._pinned is None else self._pinned.data_ptr()
        if any(w.data_ptr() != base + offset for w, offset in zip(self.weights, self._offsets(), strict=False)):
            self._pinned = None
        return self._pinned

    def pin(self, link: Link) -> None:
        """The weights move into the buffer, so there is no second copy."""
        buffer = link.host_buffer(self.n_bytes)
        self._pinned = torch.from_numpy(buffer)
        self.read(0, self._pinned)
        for weight, offset in zip(self.weights, self._offsets(), strict=False):
            # Each with a storage of its own: a save would take views of one for tied weights, and clone them all.
            weight.data = (
                torch.from_numpy(buffer[offset : offset + weight.nbytes]).view(weight.dtype).view(weight.shape)
            )

    def read(self, start: int, into: torch.Tensor) -> None:
        """A stretch of the buffer."""
        for weight, offset in zip(self.weights, self._offsets(), strict=False):
            first, end = max(start, offset), min(start + len(into), offset + weight.nbytes)
            if first < end and (span := span_of(weight)):
                span.read(first - offset, into[first - start : end - start])
            elif first < end:
                into[first - start : end - start].numpy()[:] = as_array(weight)[first - offset : end - offset]

    def stand_ins(self, buffer: torch.Tensor) -> list[nn.Parameter]:
        """The weights as they lie in a copy of the buffer, in a form that any code takes for the real ones."""
        stand_ins = []
        for weight, offset in zip(self.weights, self._offsets(), strict=False):
            view = buffer[offset : offset + weight.nbytes].view(weight.dtype).view(weight.shape)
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
