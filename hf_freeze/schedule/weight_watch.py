"""Noticing that the prefix's weights have changed, with no more than a glance at them for each batch."""

import mmap
from collections.abc import Callable
from typing import Any

import torch
import xxhash

from ..engines import ranks
from ..engines.tensors import local_part
from ..models.mapped_files import as_array, passing_over, span_of
from ..models.torch_internals import write_count
from ..versions import installed

_CHUNK = 2**22
_SAMPLED_ELEMENTS = 8


class WeightWatch:
    def __init__(self, tensors: Callable[[], list[torch.Tensor]], sharded: bool, with_fingerprint: bool) -> None:
        """All ranks call it. An engine that shards swaps the tensors in and out, so there we hold on to the shards."""
        self._tensors, self._sharded, self.changes = tensors, sharded, 0
        if sharded:
            shards = [local_part(tensor) for tensor in tensors()]
            self._tensors = lambda: shards
        self._digest = self._read_all() if with_fingerprint else None
        self._stamps, self._samples = self._stamp(), self._sample()
        self.fingerprint = f"{installed('transformers')} {ranks.gather(self._digest) if sharded else [self._digest]}"

    def seem_changed(self) -> bool:
        """Since the last call. A write through `.data` leaves no stamp, so a few elements are compared too."""
        stamps, samples = self._stamp(), self._sample()
        is_changed = len(samples) != len(self._samples) or not all(map(torch.equal, samples, self._samples))
        if stamps != self._stamps:
            is_changed = self._digest is None or self.have_changed()  # they may only have moved, or been loaded again
        self._stamps, self._samples, self._digest = stamps, samples, None if is_changed else self._digest
        self.changes += is_changed
        return is_changed

    def have_changed(self) -> bool:
        return self._read_all() != self._digest

    def _stamp(self) -> list[Any]:
        return [] if self._sharded else [(write_count(tensor), tensor.data_ptr()) for tensor in self._tensors()]

    def _sample(self) -> list[torch.Tensor]:
        by_kind: dict[Any, list[torch.Tensor]] = {}
        for flat in (tensor.detach().flatten() for tensor in self._tensors() if not _is_as_in_its_file(tensor)):
            step = flat.numel() // _SAMPLED_ELEMENTS + 1
            by_kind.setdefault((flat.device, flat.dtype), []).append(flat[step // 2 :: step])
        return [torch.cat(parts).view(torch.uint8) for parts in by_kind.values()]

    def _read_all(self) -> str:
        tensors = self._tensors()
        digest = xxhash.xxh3_128(repr([(tensor.dtype, tensor.numel()) for tensor in tensors]).encode())
        for tensor in (tensor for tensor in tensors if tensor.numel()):
            with passing_over(tensor):
                for chunk in local_part(tensor).split(_CHUNK):
                    digest.update(as_array(chunk.cpu()))
        return digest.hexdigest()


def _is_as_in_its_file(tensor: torch.Tensor) -> bool:
    """By its middle page. Reading elements would bring pages of a streamed weight into memory."""
    span = span_of(tensor) if tensor.nbytes > 4 * mmap.PAGESIZE else None  # a smaller one shares its pages
    return span is not None and span.is_untouched(slice(tensor.nbytes // 2, tensor.nbytes // 2 + 1))
