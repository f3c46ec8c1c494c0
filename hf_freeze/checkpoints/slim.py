"""Checkpoints that share their frozen weights: written once, then hard-linked.

The shards' names are ones that save_pretrained deletes but never writes, so nothing is written through a link.
"""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash
from torch import nn

from ..config.settings import RunSettings
from ..engines import engine_for
from ..findings import tolerating_failure
from ..models.adapters import has_adapters
from ..models.tree import is_quantized, plain_name, pretrained_models
from .layout import SAFETENSORS_INDEX
from .safetensors_file import read_safetensors
from .scanner import Scanner
from .stored import Damaged

_FROZEN = "model-frozen-*.safetensors"
State = dict[str, Any]


def is_slim(folder: Path) -> bool:
    return any(folder.glob(_FROZEN))


def is_shared(path: Path) -> bool:
    return path.match(_FROZEN)


def why_not_slim(model: nn.Module, settings: RunSettings) -> str | None:
    if has_adapters(model):
        return "an adapter checkpoint holds no base weights to begin with"
    if is_quantized(model) or "" not in pretrained_models(model):
        return "the model is quantized, or is not a transformers model"
    return engine_for(settings).why_not_slim if settings.saves_whole_weights else "ZeRO-3 has no 16-bit gather on save"


class SharedShards:
    def __init__(self) -> None:
        self._digests: dict[str, str] = {}
        self._home: Path | None = None

    def adopt(self, folder: Path, scanner: Scanner) -> None:
        """Take the frozen shards of a checkpoint that is known to be sound."""
        self._digests, self._home = {}, folder
        with tolerating_failure("Reading the frozen shards"):
            self._digests = {path.name: _digest(path, scanner) for path in sorted(folder.glob(_FROZEN))}

    def can_link_into(self, folder: Path, scanner: Scanner) -> bool:
        """Reads the shards through, since damage to one would spread to every later checkpoint."""
        if self._home is None or not self._digests or self._home.resolve() == folder.resolve():
            return False
        try:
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
        """`write` saves a state dict into `folder` as usual. Unless `afresh`, the known shards are linked in."""
        trainable = {key: tensor for key, tensor in state.items() if plain_name(key) not in frozen}
        shared = {key: tensor for key, tensor in state.items() if key not in trainable}
        for old in [*folder.glob("model*.safetensors"), *folder.glob(SAFETENSORS_INDEX)]:
            old.unlink()
        # Parked under names that the second write does not clean away.
        parked = _write_as(folder, write, shared, "parked") if afresh else []
        _write_as(folder, write, trainable, "model-trainable")
        for path in parked:
            shutil.move(path, path.with_name(path.name.replace("parked", "model-frozen")))  # it copies if it must
        if not afresh and self._home is not None:
            for name in self._digests:
                link_or_copy(self._home / name, folder / name)
            self._home = folder
        else:
            self.adopt(folder, scanner)
        _write_index(folder)


def _write_as(folder: Path, write: Callable[[State], None], state: State, stem: str) -> list[Path]:
    write(state)
    (folder / SAFETENSORS_INDEX).unlink(missing_ok=True)
    written = sorted(folder.glob("model*.safetensors"))
    names = (f"{stem}-{number:05d}-of-{len(written):05d}.safetensors" for number in range(1, len(written) + 1))
    return [Path(shutil.move(path, folder / name)) for path, name in zip(written, names, strict=True)]


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _digest(path: Path, scanner: Scanner) -> str:
    contents = read_safetensors(path)
    return xxhash.xxh3_64_hexdigest(
        contents.header + str([item.digest for item in scanner.scan(contents.tensors)]).encode()
    )


def _write_index(folder: Path) -> None:
    tensors = [t for path in sorted(folder.glob("model-*.safetensors")) for t in read_safetensors(path).tensors]
    index = {
        "metadata": {"total_size": sum(tensor.n_bytes for tensor in tensors)},
        "weight_map": {tensor.name: tensor.path.name for tensor in tensors},
    }
    (folder / SAFETENSORS_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
