"""The fingerprint of each weight in memory, however an engine shards it: sums of its bits, and its largest value."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ...engines import ranks
from ...engines.tensors import is_sharded_in_order, local_part
from ...models.lazy_weight import LazyWeight, Maker, is_lazy
from ...models.tensor_bytes import as_array
from ..files.tensor_reader import CHUNK_BYTES
from .bit_sums import ROW, BitSums
from .expected_weights import ExpectedWeights
from .parallel_scanner import on_threads
from .tensor_pass import summarize
from .value_checks import Fingerprint, Fingerprints

_CHUNK_ELEMENTS = 2**22
_STORED_AS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class Summary(NamedTuple):
    """The checksums and the largest magnitude of a weight, or of a part of one."""

    sums: BitSums
    peak: float


class FileSource(Protocol):
    """What we need of a weight that is mapped from a file, to read it without keeping it in memory."""

    def read(self, start: int, into: torch.Tensor) -> None: ...

    def is_unedited(self) -> bool: ...


SourceOf = Callable[[torch.Tensor], FileSource | None]
_summaries_of_files: "WeakKeyDictionary[FileSource, Summary]" = WeakKeyDictionary()
_summaries_of_makers: "WeakKeyDictionary[Maker, Summary]" = WeakKeyDictionary()


def take_fingerprints(
    weights: Mapping[str, torch.Tensor], expected: ExpectedWeights, sharded: bool, source_of: SourceOf
) -> Fingerprints:
    """Fingerprint these weights, under each of their names. If they are `sharded`, all ranks call it.

    A weight whose parts do not add up to it, because it is replicated or on NVMe, is left out.
    """
    weights = {name: weight for name, weight in weights.items() if weight.dtype in _STORED_AS and not weight.is_meta}
    own = _summarize_local_parts(weights, source_of, processes=ranks.local_world_size() if sharded else 1)
    by_rank = ranks.gather(own) if sharded else [own]

    fingerprints = {}
    for name in weights.keys() & expected.shapes.keys():
        parts = [summaries[name] for summaries in by_rank if name in summaries]
        if parts and sum(part.sums.count for part in parts) == torch.Size(expected.shapes[name]).numel():
            whole, weight = _joined(parts), weights[name]
            fingerprints[name] = Fingerprint(*whole, _STORED_AS[weight.dtype], is_sharded_in_order(weight))
    return {alias: fingerprints[name] for alias, name in expected.first_name.items() if name in fingerprints}


def _summarize_local_parts(
    weights: Mapping[str, torch.Tensor], source_of: SourceOf, processes: int
) -> dict[str, Summary]:
    """Summarize what this rank holds of each weight. `processes` is how many ranks share the machine's cores."""
    summaries, on_host = {}, {}
    for name, weight in weights.items():
        if is_lazy(weight):
            summaries[name] = _of_lazy_weight(weight)
            continue
        part = local_part(weight)
        if not part.numel() or part.dtype not in _STORED_AS:
            continue
        if part.is_cpu:
            on_host[name] = part
        else:
            summaries[name] = on_device(part)

    def summarize_on_host(name: str) -> Summary:
        part, source = on_host[name], source_of(weights[name])
        if source is None:
            return Summary(*summarize(memoryview(as_array(part)), _STORED_AS[part.dtype]))
        return _from_file(source, part.nbytes, part.dtype)

    return summaries | dict(zip(on_host, on_threads(summarize_on_host, on_host, processes), strict=True))


def _of_lazy_weight(weight: LazyWeight) -> Summary:
    """Summarize a lazy weight's value, once: it cannot change without the weight ceasing to be lazy."""
    if weight.maker not in _summaries_of_makers:
        value = memoryview(as_array(weight.maker.value()))
        _summaries_of_makers[weight.maker] = Summary(*summarize(value, _STORED_AS[weight.dtype]))
    return _summaries_of_makers[weight.maker]


def _from_file(source: FileSource, n_bytes: int, dtype: torch.dtype) -> Summary:
    """Summarize a memory-mapped weight a chunk at a time. The result is reused while the weight is unedited."""
    is_unedited = source.is_unedited()
    if is_unedited and source in _summaries_of_files:
        return _summaries_of_files[source]
    buffer = torch.empty(min(n_bytes, CHUNK_BYTES), dtype=torch.uint8)
    parts = []
    for start in range(0, n_bytes, CHUNK_BYTES):
        chunk = buffer[: n_bytes - start]
        source.read(start, chunk)
        parts.append(Summary(*summarize(memoryview(chunk.numpy()), _STORED_AS[dtype])))
    summary = _joined(parts)
    if is_unedited:
        _summaries_of_files[source] = summary
    return summary


def _joined(parts: list[Summary]) -> Summary:
    """The summary of consecutive parts together."""
    peaks = torch.tensor([part.peak for part in parts], dtype=torch.float64)  # Python's max() would pass over a NaN
    return Summary(sum((part.sums for part in parts), BitSums()), peaks.max().item())


def on_device(flat: torch.Tensor) -> Summary:
    """Summarize a flat tensor on its own device, copying only a few sums to the host.

    The bits are laid out in rows of ROW, since BitSums can be computed from the row sums and column sums alone.
    """
    row_sums, column_sums, peaks = [], [], []
    for chunk in flat.split(_CHUNK_ELEMENTS):
        bits = chunk.float().view(torch.int32)
        padded_to_whole_rows = nn.functional.pad(bits, (0, -len(chunk) % ROW))
        grid = padded_to_whole_rows.view(-1, ROW).long()
        row_sums.append(grid.sum(1))
        column_sums.append(grid.sum(0))
        peaks.append(chunk.abs().max())
    rows = torch.cat(row_sums).cpu().numpy()
    columns = torch.stack(column_sums).sum(0).cpu().numpy()
    return Summary(BitSums.from_margins(len(flat), rows, columns), torch.stack(peaks).max().item())
