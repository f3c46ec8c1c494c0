"""The sums and the peak of each live weight, however an engine shards it."""

from collections.abc import Set
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..engines import ranks
from ..engines.tensors import is_sharded_in_order, local_part
from ..models.mapped_files import FileSpan, as_array, span_of
from ..models.tree import parameters_by_name
from .bit_sums import ROW, BitSums
from .expected_weights import ExpectedWeights
from .scan import CHUNK_BYTES, summarize
from .scanner import on_threads
from .values import Fingerprint, Fingerprints

_CHUNK = 2**22
_STORED_AS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
Summary = tuple[BitSums, float]
_of_files: "WeakKeyDictionary[FileSpan, Summary]" = WeakKeyDictionary()


def take_fingerprints(
    model: nn.Module, expected: ExpectedWeights, sharded: bool, unsaved: Set[torch.Tensor] = frozenset()
) -> Fingerprints:
    """All ranks call it if `sharded`. A weight whose parts do not add up to it (replicated, or on NVMe) is left out."""
    weights = {name: w for name, w in parameters_by_name(model).items() if w.dtype in _STORED_AS and not w.is_meta}
    weights = {name: weight for name, weight in weights.items() if weight not in unsaved}

    def summarize_all() -> dict[str, Summary]:
        parts = {name: local_part(weight) for name, weight in weights.items()}
        parts = {name: part for name, part in parts.items() if part.numel() and part.dtype in _STORED_AS}
        on_host = [name for name, part in parts.items() if part.is_cpu]
        summaries = on_threads(
            lambda name: _on_host(weights[name], parts[name]), on_host, ranks.on_this_machine() if sharded else 1
        )
        return dict(zip(on_host, summaries, strict=True)) | {n: on_device(p) for n, p in parts.items() if not p.is_cpu}

    by_rank = ranks.gather(summarize_all()) if sharded else [summarize_all()]
    fingerprints = {}
    for name in weights.keys() & expected.shapes.keys():
        parts = [summary[name] for summary in by_rank if name in summary]
        if parts and sum(sums.count for sums, _ in parts) == torch.Size(expected.shapes[name]).numel():
            dtype = _STORED_AS[weights[name].dtype]
            fingerprints[name] = Fingerprint(*_joined(parts), dtype, is_sharded_in_order(weights[name]))
    return {alias: fingerprints[name] for alias, name in expected.first_name.items() if name in fingerprints}


def _on_host(weight: torch.Tensor, flat: torch.Tensor) -> Summary:
    span = span_of(weight)
    if span is None:
        return summarize(memoryview(as_array(flat)), _STORED_AS[flat.dtype])
    # A streamed weight that is still as its file has it is read once in a run.
    if span.is_untouched() and span in _of_files:
        return _of_files[span]
    buffer, parts = torch.empty(min(flat.nbytes, CHUNK_BYTES), dtype=torch.uint8), []
    for start in range(0, flat.nbytes, CHUNK_BYTES):
        span.read(start, chunk := buffer[: flat.nbytes - start])
        parts.append(summarize(memoryview(chunk.numpy()), _STORED_AS[flat.dtype]))
    _of_files[span] = _joined(parts)
    return _of_files[span]


def _joined(parts: list[Summary]) -> Summary:
    peak = torch.tensor([peak for _, peak in parts], dtype=torch.float64).max().item()  # max() would pass over a NaN
    return sum((sums for sums, _ in parts), BitSums()), peak


def on_device(flat: torch.Tensor) -> Summary:
    rows, columns, peaks = [], [], []
    for chunk in flat.split(_CHUNK):
        grid = nn.functional.pad(chunk.float().view(torch.int32), (0, -len(chunk) % ROW)).view(-1, ROW).long()
        rows.append(grid.sum(1))
        columns.append(grid.sum(0))
        peaks.append(chunk.abs().max())
    sums = BitSums.from_margins(len(flat), torch.cat(rows).cpu().numpy(), torch.stack(columns).sum(0).cpu().numpy())
    return sums, torch.stack(peaks).max().item()
