"""Checkpoints that share their frozen weights: written once, then hard-linked.

The shards' names are ones that save_pretrained deletes but never writes, so nothing is written through a link.
"""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import xxhash
from torch import Tensor, nn

from ..config.settings import RunSettings
from ..engines import engine_for
from ..findings import tolerating_failure
from ..models.adapters import has_adapters
from ..models.tree import is_quantized, plain_name, pretrained_models
from .layout import SAFETENSORS_INDEX
from .safetensors_file import read_safetensors
from .scanner import Scanner
from .stored import Damaged, StoredTensor

_FROZEN = "model-frozen-*.safetensors"
State = dict[str, Tensor]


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

    def save(
        self,
        folder: Path,
        write: Callable[[State], None],
        state: State,
        frozen: set[str],
        afresh: bool,
        scanner: Scanner,
    ) -> None:
        """Save a state dict into `folder` as trainable shards, frozen shards and an index.

        `write` saves a state dict there as usual. The frozen shards are written if `afresh`, and otherwise linked.
        """
        trainable_state, frozen_state = {}, {}
        for key, tensor in state.items():
            if plain_name(key) in frozen:
                frozen_state[key] = tensor
            else:
                trainable_state[key] = tensor
        for old in [*folder.glob("model*.safetensors"), *folder.glob(SAFETENSORS_INDEX)]:
            old.unlink()
        parked = []
        if afresh:
            # save_pretrained deletes the model* shards that it finds, so these wait under another name.
            parked = _write_as(folder, write, frozen_state, "parked")
        _write_as(folder, write, trainable_state, "model-trainable")
        for path in parked:
            final_name = path.name.replace("parked", "model-frozen")
            shutil.move(path, path.with_name(final_name))  # it copies if the disk has no rename
        if afresh or self._home is None:
            self.adopt(folder, scanner)
        else:
            for name in self._digests:
                link_or_copy(self._home / name, folder / name)
            self._home = folder
        _write_index(folder)


def _write_as(folder: Path, write: Callable[[State], None], state: State, stem: str) -> list[Path]:
    """Write a state dict with no index, rename its shards to start with `stem`, and return them."""
    write(state)
    (folder / SAFETENSORS_INDEX).unlink(missing_ok=True)
    written = sorted(folder.glob("model*.safetensors"))
    renamed = []
    for number, path in enumerate(written, start=1):
        target = folder / f"{stem}-{number:05d}-of-{len(written):05d}.safetensors"
        shutil.move(path, target)
        renamed.append(target)
    return renamed


def link_or_copy(source: Path, target: Path) -> None:
    """Make a hard link, or a copy where the disk cannot."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _digest(path: Path, scanner: Scanner) -> str:
    """Return one digest of a shard's header and all of its tensors."""
    contents = read_safetensors(path)
    tensor_digests = [item.digest for item in scanner.scan(contents.tensors)]
    return xxhash.xxh3_64_hexdigest(contents.header + str(tensor_digests).encode())


def _write_index(folder: Path) -> None:
    """Write the index that from_pretrained needs, from the headers of the shards in the folder."""
    tensors: list[StoredTensor] = []
    for path in sorted(folder.glob("model-*.safetensors")):
        tensors += read_safetensors(path).tensors
    index = {
        "metadata": {"total_size": sum(tensor.n_bytes for tensor in tensors)},
        "weight_map": {tensor.name: tensor.path.name for tensor in tensors},
    }
    (folder / SAFETENSORS_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
