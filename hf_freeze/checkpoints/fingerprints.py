"""A summary of live weights that can be compared with a save, without gathering them.

It is the sum of the elements' fp32 bit patterns. That adds up across ranks and across experts, and survives renaming,
transposing and widening, so it is the same however an engine shards a weight and however transformers lays it out on
disk. Any single changed element changes it. It is blind to elements that swap places.
"""

from dataclasses import dataclass

import torch
from torch import nn

from ..engines import ranks
from ..engines.tensors import local_part
from ..models.tree import parameters_by_name
from .expected_weights import ExpectedWeights
from .values import Fingerprint

_CHUNK = 2**22
_STORED_AS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


@dataclass
class _Part:
    numel: int = 0
    bit_sum: int = 0
    peak: float = 0.0


def take_fingerprints(
    model: nn.Module, expected: ExpectedWeights, sharded: bool, frozen_only: bool = False
) -> dict[str, Fingerprint]:
    """All ranks call it if `sharded`. A weight whose parts do not add up to it (replicated, or on NVMe) is left out."""
    weights = {name: weight for name, weight in parameters_by_name(model).items() if weight.dtype in _STORED_AS}
    weights = {name: weight for name, weight in weights.items() if not (frozen_only and weight.requires_grad)}

    def summarize() -> dict[str, _Part]:
        return {name: _summarize(local_part(weight)) for name, weight in weights.items() if not weight.is_meta}

    local = ranks.run_or_fail_together(summarize) if sharded else summarize()
    by_rank = ranks.gather(local) if sharded else [local]
    fingerprints = {}
    for name in local.keys() & expected.shapes.keys():
        parts = [summary[name] for summary in by_rank if name in summary]
        if sum(part.numel for part in parts) == torch.Size(expected.shapes[name]).numel():
            bit_sum, peak = sum(part.bit_sum for part in parts), max(part.peak for part in parts)
            fingerprints[name] = Fingerprint(bit_sum, peak, _STORED_AS[weights[name].dtype])
    return {alias: fingerprints[name] for alias, name in expected.first_name.items() if name in fingerprints}


def _summarize(flat: torch.Tensor) -> _Part:
    if not flat.numel() or not flat.is_floating_point():
        return _Part()
    sums, peaks = [], []
    for chunk in flat.split(_CHUNK):
        sums.append(chunk.float().view(torch.int32).sum(dtype=torch.int64))
        peaks.append(chunk.abs().max())
    return _Part(flat.numel(), sum(torch.stack(sums).tolist()), torch.stack(peaks).max().item())
