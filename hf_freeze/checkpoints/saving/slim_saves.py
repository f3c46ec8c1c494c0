"""Checkpoints that share their frozen weights: written once, then hard-linked.

The shards' names are ones that save_pretrained deletes but never writes, so nothing is written through a link.
"""

import os
import shutil
from pathlib import Path

import xxhash
from torch import nn

from ...config.settings import RunSettings
from ...engines import engine_for
from ...findings import tolerating_failure
from ...models.adapters import has_adapters
from ...models.tree import is_quantized, pretrained_models
from ..files.folder_survey import SAFETENSORS_INDEX
from ..files.shard_writer import Piece, ShardWriter, numbered, split_by_size
from ..files.stored_tensors import Damaged
from ..files.tensor_reader import read_weight_file
from ..verifying.parallel_scanner import Scanner

_FROZEN = "model-frozen-*.safetensors"


def is_slim(folder: Path) -> bool:
    """Return whether a checkpoint keeps its frozen weights in shared shards."""
    return any(folder.glob(_FROZEN))


def is_shared(path: Path) -> bool:
    """Return whether a file is a shard of frozen weights, which other checkpoints may link to."""
    return path.match(_FROZEN)


def why_not_slim(model: nn.Module, settings: RunSettings) -> str | None:
    """Return why this run's checkpoints cannot share their frozen weights, or None if they can."""
    if has_adapters(model):
        return "an adapter checkpoint holds no base weights to begin with"
    if is_quantized(model) or "" not in pretrained_models(model):
        return "the model is quantized, or is not a transformers model"
    if not settings.saves_whole_weights:
        return "ZeRO-3 has no 16-bit gather on save"
    return engine_for(settings).why_not_slim


class SharedShards:
    """The frozen shards of a run's latest checkpoint, which the next checkpoint links to."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}  # by file name
        self._home: Path | None = None  # the checkpoint that holds them

    def adopt(self, folder: Path, scanner: Scanner) -> None:
        """Make later checkpoints link to the frozen shards in `folder`, which the caller knows to be sound."""
        self._digests, self._home = {}, folder
        with tolerating_failure("Reading the frozen shards"):
            self._digests = {path.name: _digest(path, scanner) for path in sorted(folder.glob(_FROZEN))}

    def can_link_into(self, folder: Path, scanner: Scanner) -> bool:
        """Return whether there are shards in another folder to link to, and they are still intact."""
        if self._home is None or not self._digests or self._home.resolve() == folder.resolve():
            return False
        try:
            # They are read in full, since damage to one would spread to every later checkpoint.
            return all(_digest(self._home / name, scanner) == known for name, known in self._digests.items())
        except (Damaged, OSError):
            return False

    def write(self, writer: ShardWriter, trainable: list[Piece], frozen: list[Piece] | None, scanner: Scanner) -> None:
        """Write the trainable shards, the frozen ones and an index. Without `frozen`, those shards are linked."""
        folder = writer.folder
        files = numbered(split_by_size(trainable), "model-trainable")
        if frozen is not None:
            files |= numbered(split_by_size(frozen), "model-frozen")
        writer.write(files)
        if frozen is not None or self._home is None:
            self.adopt(folder, scanner)
        else:
            for name in self._digests:
                link_or_copy(self._home / name, folder / name)
                tensors = read_weight_file(folder / name).tensors
                files[name] = [Piece(tensor.name, tensor.dtype, tensor.shape, tensor) for tensor in tensors]
            self._home = folder
        writer.write_index(files, SAFETENSORS_INDEX)


def link_or_copy(source: Path, target: Path) -> None:
    """Make a hard link, or a copy where the disk cannot."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _digest(path: Path, scanner: Scanner) -> str:
    """Return one digest of a shard's header and all of its tensors."""
    contents = read_weight_file(path)
    tensor_digests = [item.digest for item in scanner.scan(contents.tensors)]
    return xxhash.xxh3_64_hexdigest(contents.header + str(tensor_digests).encode())
