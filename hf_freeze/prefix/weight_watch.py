"""Noticing that the prefix's weights have changed, with no more than a glance at them for each batch."""

from collections.abc import Callable
from typing import Any

import torch
import xxhash

from ..engines import ranks
from ..engines.tensors import local_part
from ..models.torch_internals import write_count
from ..versions import installed

_CHUNK = 2**22
_SAMPLED_ELEMENTS = 8


class WeightWatch:
    def __init__(self, tensors: Callable[[], list[torch.Tensor]], sharded: bool) -> None:
        """All ranks call it. An engine that shards swaps the tensors in and out, so there we hold on to the shards."""
        self._tensors, self._sharded = tensors, sharded
        if sharded:
            shards = [local_part(tensor) for tensor in tensors()]
            self._tensors = lambda: shards
        self._digest, self._stamps, self._samples = self._read_all(), self._stamp(), self._sample()
        digests = ranks.gather(self._digest) if sharded else [self._digest]
        self.fingerprint = f"{installed('transformers')} {digests}"

    def seem_changed(self) -> bool:
        """A write through `.data` leaves no stamp, so a few elements of each tensor are compared too."""
        if (stamps := self._stamp()) != self._stamps:
            self._stamps = stamps
            return self.have_changed()  # they may only have moved, or been loaded again
        return not all(map(torch.equal, self._sample(), self._samples))

    def have_changed(self) -> bool:
        return self._read_all() != self._digest

    def _stamp(self) -> list[Any]:
        return [] if self._sharded else [(write_count(tensor), tensor.data_ptr()) for tensor in self._tensors()]

    def _sample(self) -> list[torch.Tensor]:
        by_kind: dict[Any, list[torch.Tensor]] = {}
        for flat in (tensor.detach().flatten() for tensor in self._tensors()):
            step = flat.numel() // _SAMPLED_ELEMENTS + 1
            by_kind.setdefault((flat.device, flat.dtype), []).append(flat[step // 2 :: step])
        return [torch.cat(parts).view(torch.uint8) for parts in by_kind.values()]

    def _read_all(self) -> str:
        tensors = self._tensors()
        digest = xxhash.xxh3_128(repr([(tensor.dtype, tensor.numel()) for tensor in tensors]).encode())
        for chunk in (chunk for tensor in tensors if tensor.numel() for chunk in local_part(tensor).split(_CHUNK)):
            digest.update(chunk.cpu().contiguous().view(torch.uint8).numpy())
        return digest.hexdigest()
