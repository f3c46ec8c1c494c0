"""The tensors of a whole export: the trained weights, under the base's keys and in its dtypes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ...checkpoints.files.key_map import KeyGroup, State
from ...checkpoints.files.shard_writer import Piece, split_by_size
from ...checkpoints.files.tensor_reader import FLOATS
from ...findings import FreezeError
from ...freezing.head import forward_reads_tie_setting
from ...models.tree import path_of
from ...text import some
from ..config.configs import TIE, changes_between
from .comparing import are_equal
from .model_files import ModelFiles
from .trained_weights import CheckpointWeights, TrainedWeights
from .updates import Update, UpdateKeeper
from .values import InFile, joined


class WholeModel:
    """The pieces of a trained model. Each is read, merged and rounded only when it is written.

    `layout` gives the keys and dtypes: the base as the trained class reads it, or else the checkpoint itself. `dtype`
    overrides its floats'. With `keeps_other_keys`, what that class does not load comes along.
    """

    def __init__(
        self,
        trained: TrainedWeights,
        layout: ModelFiles,
        keeper: UpdateKeeper,
        dtype: str | None,
        keeps_other_keys: bool,
    ) -> None:
        self._trained, self._layout, self._keeper, self._dtype = trained, layout, keeper, dtype
        self.skeleton = layout.skeleton
        self.unchanged_keys: list[str] = []  # known to be the base's
        self.set_apart = self._names_set_apart()
        self.pieces: list[Piece] = []
        self._covered: set[str] = set()
        for group in layout.groups:
            self._add_group(group)
        added = self._new_weights()
        self._add_other_keys(layout.other_keys if keeps_other_keys else [])
        self._files = {key: slot.stored.path for key, slot in layout.slots.items() if slot.stored}
        if added:
            self._prefix_keys_as_names()
        # The vectors come last, since their rounding depends on how much the matrices have moved.
        self.pieces = sorted([*self.pieces, *added], key=lambda piece: len(piece.shape) < 2)

    @property
    def has_ties(self) -> bool:
        """Whether the layout has tied weights."""
        return any(self._layout.first_name(name) != name for name in self._layout.shapes)

    def shards(self, as_in_layout: bool) -> list[list[Piece]]:
        """Deal the pieces into files: those of the layout, with any new piece in the last, or else files of 5 GB."""
        if not as_in_layout or self._layout.is_unpacked:
            return split_by_size(self.pieces)
        by_file: dict[Path, list[Piece]] = {}
        for piece in self.pieces:
            by_file.setdefault(self._files.get(piece.key) or max(self._files.values()), []).append(piece)
        return [by_file[path] for path in sorted(by_file)]

    def _names_set_apart(self) -> list[str]:
        """Return every name of the layout's tied weights if any two of them trained apart, and else none."""
        trained, layout = self._trained, self._layout
        pairs = [(layout.first_name(name), name) for name in layout.group_of if layout.first_name(name) != name]
        pairs = [pair for pair in pairs if trained.shapes.keys() >= set(pair)]
        if isinstance(trained, CheckpointWeights):
            suspects = [(first, other) for first, other in pairs if trained.first_name[other] != first]
            if trained.config.is_encoder_decoder:  # there the setting may also scale the logits
                return _names_in(pairs) if suspects else []
        else:
            suspects = [pair for pair in pairs if any(map(trained.has, pair))]
        apart = [pair for pair in suspects if not are_equal(*(trained.update(name, "F32").after for name in pair))]
        if apart and trained.config.is_encoder_decoder and not _can_untie(layout, [other for _, other in apart]):
            raise FreezeError(
                f"The adapter sets {some(apart[0])} apart, and this kind of model cannot be untied. "
                "Serve it as an adapter."
            )
        return _names_in(pairs) if apart else []

    def _identity(self, name: str) -> str:
        """Return one name for all the names of a weight that is tied in the export."""
        if name in self.set_apart:
            return name
        return self._layout.first_name(self._trained.first_name[name])

    def _dtype_for(self, stored_dtype: str) -> str:
        return self._dtype if self._dtype and stored_dtype in FLOATS else stored_dtype

    def _add_group(self, group: KeyGroup) -> None:
        trained, layout, name = self._trained, self._layout, group.names[0]
        if name not in trained.shapes:
            return  # the run has dropped it, as when it has fewer layers
        if isinstance(trained, CheckpointWeights) and self._identity(name) in self._covered:
            is_tied_only_now = layout.first_name(name) == name
            if layout is trained.files or is_tied_only_now:  # ZeRO-3 saves a tied weight twice
                return
        self._covered.update(map(self._identity, group.names))
        is_bases = not any(map(trained.has, group.names))
        is_unchanged = is_bases or all(map(trained.is_frozen, group.names))
        self.unchanged_keys += group.keys if is_unchanged else []
        converted: State = {}
        for key in group.keys:
            slot = layout.slots[key]
            dtype = self._dtype_for(slot.dtype)
            same_key = Update(InFile(slot.stored), None) if is_bases and slot.stored else trained.update_at(group, key)
            if same_key and is_unchanged and isinstance(same_key.after, InFile):
                self.pieces.append(_plain_piece(key, same_key.after, dtype))
            elif same_key:
                seed = key if group.reshaped else self._identity(name)
                source = partial(self._keeper.blocks, name, same_key, dtype, seed)
                self.pieces.append(Piece(key, dtype, same_key.after.shape, source))
            elif group.reshaped:
                self.pieces.append(Piece(key, dtype, slot.shape, partial(self._convert, group, key, dtype, converted)))
            else:
                self.pieces.append(Piece(key, dtype, trained.shapes[name], partial(self._blocks, name, dtype)))

    def _blocks(self, name: str, dtype: str) -> Iterator[torch.Tensor]:
        """Yield the elements of a weight as the model has it."""
        trained = self._trained
        update = trained.update(name, self._keeper.working_dtype(dtype))
        if trained.has(name) and not trained.is_frozen(name):
            return self._keeper.blocks(name, update, dtype, seed=self._identity(name))
        return update.after.all_blocks()

    def _convert(self, group: KeyGroup, key: str, dtype: str, waiting: State) -> Iterator[torch.Tensor]:
        """Yield one key of a group that loading reshapes. It is converted once, and each key is let go when written."""
        if key not in waiting:
            shapes = self._trained.shapes
            state = {name: joined(self._blocks(name, dtype), shapes[name], dtype) for name in group.names}
            waiting.update(self._layout.as_on_disk(group, state))
        yield waiting.pop(key)

    def _new_weights(self) -> list[Piece]:
        """Return the pieces that the layout has no key for, such as a classifier's head, or one that was untied."""
        trained, pieces = self._trained, []
        for name, shape in trained.shapes.items():
            if self._identity(name) in self._covered or not (trained.has(name) or name in self.set_apart):
                continue
            self._covered.add(self._identity(name))
            own_dtype = trained.dtype_of(name) or self._layout.main_dtype
            dtype = self._dtype_for(self._layout.main_dtype if own_dtype in FLOATS else own_dtype)
            pieces.append(Piece(name, dtype, shape, partial(self._blocks, name, dtype)))
        return pieces

    def _add_other_keys(self, of_layout: list[str]) -> None:
        """Add what the trained class does not load. The checkpoint's own come first: its class may have had more."""
        trained, layout = self._trained, self._layout
        holders = dict.fromkeys(of_layout, layout)
        self.unchanged_keys += holders
        if isinstance(trained, CheckpointWeights):
            holders |= dict.fromkeys(trained.files.other_keys, trained.files)
        for key, files in holders.items():
            dtype = self._dtype_for(layout.slots.get(key, files.slots[key]).dtype)
            stored = files.slots[key].stored
            if stored:
                self.pieces.append(_plain_piece(key, InFile(stored), dtype))
            else:
                self.pieces.append(Piece(key, dtype, files.slots[key].shape, partial(_blocks_at, files, key)))

    def _prefix_keys_as_names(self) -> None:
        """With a head, a body's keys have a prefix. The loader takes files with it or without, but no mixture."""
        prefix, renamed = f"{self._layout.skeleton.base_model_prefix}.", {}
        for group in self._layout.groups:
            for key in group.keys:
                if group.names[0] == prefix + key or key == prefix + group.names[0]:
                    renamed[key] = group.names[0]
        self.pieces = [replace(piece, key=renamed.get(piece.key, piece.key)) for piece in self.pieces]
        self.unchanged_keys = [renamed.get(key, key) for key in self.unchanged_keys]
        self._files = {renamed.get(key, key): path for key, path in self._files.items()}


def _can_untie(layout: ModelFiles, names: list[str]) -> bool:
    """Whether these names are just the head's, and the setting that unties it does nothing else, as in a T5 it does."""
    skeleton, blueprint = layout.skeleton, layout.blueprint
    head = f"{path_of(skeleton.get_output_embeddings(), skeleton)}.weight"
    changes = changes_between(blueprint.config(), blueprint.with_settings(**{TIE: False}).config())
    return (
        names == [head] and [change.path for change in changes] == [(TIE,)] and not forward_reads_tie_setting(skeleton)
    )


def _names_in(pairs: list[tuple[str, str]]) -> list[str]:
    return list(dict.fromkeys(name for pair in pairs for name in pair))


def _blocks_at(files: ModelFiles, key: str) -> Iterator[torch.Tensor]:
    return files.values_at(key).all_blocks()


def _plain_piece(key: str, values: InFile, dtype: str) -> Piece:
    """Return the piece for a tensor in a file that did not train. Any cast is a loader's, to nearest."""
    return Piece(key, dtype, values.shape, values.stored if values.dtype == dtype else values.all_blocks)
