"""The tensors of a whole export: the tuned weights, in the base's layout and dtypes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import xxhash

from ..checkpoints.base_samples import evenly_picked
from ..checkpoints.expected_weights import KeyGroup
from ..findings import Finding, FreezeError
from ..models.tensor_bytes import as_array
from ..text import some
from .adapter_model import AdapterModel
from .comparing import Values, paired, values_of
from .model_files import ModelFiles, State
from .movement import Movement
from .tensor_files import FLOATS, TORCH_DTYPES, Piece

_MERGES_IN_FP32 = 4  # to see what rounding does
_LARGEST_IN_FP32 = 2**25  # elements, unless there is no smaller weight
ReadWeight = Callable[[str, torch.dtype], torch.Tensor]


@dataclass
class WholeModel:
    """What to write, and what that changes in the config."""

    pieces: list[Piece] = field(default_factory=list)
    unchanged_keys: list[str] = field(default_factory=list)  # known to be the base's
    config_changes: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


class _Layout:
    """Makes pieces with the keys, shards and dtypes of one saved model. `dtype` overrides its floats'."""

    def __init__(self, files: ModelFiles, dtype: str | None) -> None:
        self.files, self._dtype = files, dtype

    def dtype(self, stored_dtype: str) -> str:
        """Return the dtype to write for one that the model has."""
        return self._dtype if self._dtype and stored_dtype in FLOATS else stored_dtype

    def piece(self, key: str, source: Any, shape: tuple[int, ...] | None = None) -> Piece:
        """Return the piece for one of the model's keys, with another tensor in it."""
        slot = self.files.slots[key]
        return Piece(
            key, self.dtype(slot.dtype), shape or slot.shape, source, slot.stored.path if slot.stored else None
        )

    def copied(self, group: KeyGroup) -> list[Piece]:
        """Return the model's own pieces for a group."""
        if all(self.files.slots[key].stored for key in group.keys):
            return [self.piece(key, self.files.slots[key].stored) for key in group.keys]
        return self.computed(group, lambda name, _: self.files.read(name))

    def computed(self, group: KeyGroup, read: ReadWeight, shape: tuple[int, ...] | None = None) -> list[Piece]:
        """Return the pieces for a group whose weights `read` gives. `shape` is that of a single one, if it is new."""
        dtype = TORCH_DTYPES[self.dtype(self.files.slots[group.keys[0]].dtype)]
        waiting: State = {}  # a group is converted once, and each of its tensors is let go when it has been written

        def tensor_for(key: str) -> torch.Tensor:
            if key not in waiting:
                waiting.update(self.files.as_on_disk(group, {name: read(name, dtype) for name in group.names}))
            return waiting.pop(key)

        return [self.piece(key, partial(tensor_for, key), None if group.reshaped else shape) for key in group.keys]

    def with_added(self, pieces: list[Piece], added: list[Piece]) -> list[Piece]:
        """Return the pieces with some that the model has no key for, which join its last shard."""
        if not added:
            return pieces
        last_shard = max((piece.shard for piece in pieces if piece.shard), default=None)
        # Old files have no prefix, as they had no head. The loader takes only one kind of key.
        prefix = f"{self.files.skeleton.base_model_prefix}."
        prefixed = {
            group.keys[0]: group.names[0] for group in self.files.groups if group.names[0] == prefix + group.keys[0]
        }
        renamed = [replace(piece, key=prefixed.get(piece.key, piece.key)) for piece in pieces]
        return renamed + [replace(piece, shard=last_shard) for piece in added]


def from_checkpoint(
    tuned: ModelFiles, base: ModelFiles | None, frozen: Collection[str], dtype: str | None, movement: Movement
) -> WholeModel:
    """Lay a whole checkpoint out as its base. `frozen` names the weights that are known not to have trained."""
    if tuned.is_packed:
        pieces = [Piece(key, slot.dtype, slot.shape, slot.stored) for key, slot in tuned.slots.items() if slot.stored]
        message = f"The checkpoint is quantized by {tuned.quantizer}, and is exported as it is."
        return WholeModel(pieces, findings=[Finding("quantized-base", "note", message)])
    if base is None:
        return _by_itself(tuned, frozen, dtype)

    layout, whole = _Layout(base, dtype), WholeModel()
    covered: set[str] = set()
    for group in base.groups:
        name = group.names[0]
        is_in_checkpoint = any(each in tuned.group_of for each in group.names)
        if not is_in_checkpoint and tuned.first_name(name) not in tuned.names:
            continue  # the tuned model is of another class, without this weight
        covered.update(map(tuned.first_name, group.names))
        # An engine's shards may leave frozen weights out.
        pieces = _from_tuned(tuned, layout, group) if is_in_checkpoint else layout.copied(group)
        whole.pieces += pieces
        if not is_in_checkpoint or all(tuned.first_name(each) in frozen for each in group.names):
            whole.unchanged_keys += group.keys
        elif pieces[0].dtype in FLOATS:
            _measure(tuned, base, name, FLOATS[pieces[0].dtype], movement)

    added = []
    for group in tuned.groups:
        if tuned.first_name(group.names[0]) not in covered:
            covered.add(tuned.first_name(group.names[0]))
            added += _Layout(tuned, dtype or base.main_dtype).copied(group)
    if type(base.skeleton) is type(tuned.skeleton) and not base.auto_class:
        whole.pieces += [layout.piece(key, base.slots[key].stored) for key in base.other_keys]
    whole.pieces = layout.with_added(whole.pieces, added)
    return whole


def _from_tuned(tuned: ModelFiles, layout: _Layout, group: KeyGroup) -> list[Piece]:
    """Return the pieces for one of the base's groups, straight from the checkpoint's files where they have them."""
    own = tuned.group_of[group.names[0]]
    if own.keys == group.keys:
        slots = [tuned.slots[key] for key in own.keys]
    elif not (own.reshaped or group.reshaped):
        slots = [tuned.slots[own.keys[0]]] * len(group.keys)  # the same tensor, under the base's key or keys
    else:
        return layout.computed(group, lambda name, _: tuned.read(name))
    return [layout.piece(key, slot.stored, slot.shape) for key, slot in zip(group.keys, slots, strict=True)]


def _measure(tuned: ModelFiles, base: ModelFiles, name: str, dtype: torch.dtype, movement: Movement) -> None:
    for after, before in paired(tuned, base, name):
        movement.add(name, after, before)
        movement.add_rounding(name, after, before, dtype)


def _by_itself(tuned: ModelFiles, frozen: Collection[str], dtype: str | None) -> WholeModel:
    """Lay a checkpoint out with no base. Masters go back to the frozen weights' dtype, which was the loaded one."""
    frozen_dtypes = [tuned.dtype_of(name) for name in frozen if name in tuned.group_of]
    is_mixed = len({slot.dtype for slot in tuned.slots.values()} & FLOATS.keys()) > 1
    if dtype is None and is_mixed and len(set(frozen_dtypes)) == 1:
        dtype = frozen_dtypes[0]
    layout = _Layout(tuned, dtype)
    whole, covered = WholeModel(), set()
    for group in tuned.groups:
        first_name = tuned.first_name(group.names[0])
        if first_name not in covered:  # ZeRO-3 saves a tied weight twice
            covered.add(first_name)
            whole.pieces += layout.copied(group)
            whole.unchanged_keys += group.keys if first_name in frozen else []
    whole.pieces += [layout.piece(key, tuned.slots[key].stored) for key in tuned.other_keys]
    # A slim checkpoint's shards mean nothing here.
    whole.pieces = [replace(piece, shard=None) for piece in whole.pieces]
    return whole


def from_adapter(adapter: AdapterModel, base: ModelFiles, dtype: str | None, movement: Movement) -> WholeModel:
    """Lay the base out with the adapter merged into it. Each merge waits until its piece is written."""
    layout, whole = _Layout(base, dtype), WholeModel()
    changed = adapter.changed
    for group in base.groups:
        name, key = group.names[0], group.keys[0]
        if changed.isdisjoint(group.names):
            whole.pieces += layout.copied(group)
            whole.unchanged_keys += group.keys
        elif adapter.merges_by_rows(name) and len(group.keys) == 1:
            as_dtype = FLOATS[layout.dtype(base.dtype_of(name))]
            whole.pieces.append(layout.piece(key, partial(adapter.read_by_rows, name, as_dtype)))
        else:
            whole.pieces += layout.computed(group, adapter.read, adapter.shapes[name])
    whole.pieces += [layout.piece(key, base.slots[key].stored) for key in base.other_keys]

    main_dtype = layout.dtype(base.main_dtype)
    untied = _no_longer_tied(adapter, base, FLOATS[main_dtype])
    if untied and (base.config.is_encoder_decoder or base.auto_class):
        # In a T5, for one, the setting that unties them also changes the logits' scale.
        raise FreezeError(
            f"The adapter sets {some(untied)} apart, and this kind of model cannot be untied. Serve it as an adapter."
        )
    have_keys = {name for group in base.groups for name in group.names}
    added = [
        Piece(name, main_dtype, adapter.shapes[name], partial(adapter.read, name, FLOATS[main_dtype]))
        for name in untied
    ]
    whole.pieces = layout.with_added(whole.pieces, [piece for piece in added if piece.key not in have_keys])
    if untied:
        whole.config_changes["tie_word_embeddings"] = False
        message = f"The adapter sets {some(untied)} apart, so they are no longer tied."
        whole.findings.append(Finding("untied", "note", message))
    if adapter.vocabulary_size:
        whole.config_changes["vocab_size"] = adapter.vocabulary_size
    _measure_rounding(adapter, base, FLOATS[main_dtype], movement)
    return whole


def measure_merged(adapter: AdapterModel, base: ModelFiles, merged: ModelFiles, movement: Movement) -> None:
    """Count how far the weights of a written merge are from the base's."""
    # One name of each group, and of each weight that is still tied.
    names = {merged.group_of[name].names[0] for name in adapter.changed if name in merged.group_of}
    for name in names:
        for after, before in paired(merged, base, name):
            movement.add(name, after, before)


def _no_longer_tied(adapter: AdapterModel, base: ModelFiles, dtype: torch.dtype) -> list[str]:
    """Return every name of the base's tied weights if the adapter sets any two of them apart, and else none."""

    def digest(name: str) -> int:
        return int(xxhash.xxh3_64_intdigest(as_array(adapter.read(name, dtype))))

    pairs = [(base.first_name(name), name) for name in base.group_of if base.first_name(name) != name]
    for first, other in pairs:
        if not adapter.changed.isdisjoint((first, other)) and digest(first) != digest(other):
            return list(dict.fromkeys(name for pair in pairs for name in pair))
    return []


def _measure_rounding(adapter: AdapterModel, base: ModelFiles, dtype: torch.dtype, movement: Movement) -> None:
    """Merge a few weights in fp32 too, and take those that are saved whole as they are."""
    if dtype.itemsize > 2:
        return
    sizes = {name: torch.Size(adapter.shapes[name]).numel() for name in adapter.merged or sorted(adapter.changed)}
    limit = max(_LARGEST_IN_FP32, min(sizes.values(), default=0))
    for name in evenly_picked([name for name, size in sizes.items() if size <= limit], _MERGES_IN_FP32):
        movement.add_rounding(name, Values(adapter.read(name, torch.float32)), values_of(base, name), dtype)


def check_is_complete(tuned: ModelFiles, base: ModelFiles | None, frozen: Collection[str] | None) -> None:
    """Raise unless what an engine's shards lack is known to be frozen, and the base has it."""
    missing = [name for name in tuned.names if name not in tuned.group_of]
    not_frozen = [name for name in missing if frozen is not None and name not in frozen]
    if not_frozen:
        raise FreezeError(f"The shards lack {some(not_frozen)}, which trained.")
    if missing and base is None:
        raise FreezeError(f"The shards lack the frozen {some(missing)}. Give the model that has them with --base.")
