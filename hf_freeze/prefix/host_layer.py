"""One module's streamed weights where they live, on the host, and their layout in the one buffer that travels."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from ..models.mapped_files import as_bytes, span_of
from ..models.torch_internals import own_parameters, write_count
from .link import Link

_ALIGNMENT = 512  # as the allocators', so that kernels are chosen as for a weight of its own


class HostLayer:
    def __init__(self, module: nn.Module, weights: list[torch.Tensor]) -> None:
        self.weights, places = weights, {weight: index for index, weight in enumerate(weights)}
        self.slots = [
            (owner, name, places[weight])
            for owner in module.modules()
            for name, weight in own_parameters(owner).items()
            if weight in places
        ]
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
                into[first - start : end - start].numpy()[:] = as_bytes(weight)[first - offset : end - offset].numpy()

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        parts = zip(self.weights, self._offsets(), strict=False)
        return [buffer[offset : offset + w.nbytes].view(w.dtype).view(w.shape) for w, offset in parts]

    @contextmanager
    def replaced_by(self, tensors: list[Any]) -> Iterator[None]:
        """A weight that the user has replaced since is left alone."""
        slots = [slot for slot in self.slots if own_parameters(slot[0]).get(slot[1]) is self.weights[slot[2]]]
        try:
            self.is_lent = True
            for owner, name, index in slots:
                own_parameters(owner)[name] = tensors[index]
            yield
        finally:
            for owner, name, index in slots:
                own_parameters(owner)[name] = self.weights[index]
            self.is_lent = False
