"""The weights that a run ended with, whether a checkpoint holds them whole or an adapter has to be merged."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from copy import deepcopy
from typing import Any

from torch import nn

from ...checkpoints.files.key_map import KeyGroup, KeyMap
from ...findings import FreezeError
from ...models.tree import vocabulary_size
from ...text import some
from .model_files import ModelFiles
from .updates import Update


class TrainedWeights(ABC):
    """A trained model. Its weights go by the names that they have with no adapter."""

    def __init__(self, skeleton: nn.Module) -> None:
        self.model_class: Any = type(skeleton)
        self.vocabulary_size = vocabulary_size(skeleton)
        self.config = deepcopy(skeleton.config)
        keys = KeyMap(skeleton)
        keys.add_saved_buffers()
        self.shapes = keys.shapes
        self.first_name = {name: keys.first_name.get(name, name) for name in keys.shapes}

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether the save has this weight, or changes it. Any other is the base's."""

    @abstractmethod
    def update(self, name: str, dtype: str) -> Update:
        """Return a weight that the save or the base has. Any arithmetic is done in this dtype."""

    def update_at(self, group: KeyGroup, key: str) -> Update | None:
        """Return one key of a group of the base's, if the save has that very key."""
        return None

    def is_frozen(self, name: str) -> bool:
        """Whether a weight of the save is known not to have trained."""
        return False

    def dtype_of(self, name: str) -> str | None:
        """Return the dtype in which the save holds a weight whole."""
        return None


class CheckpointWeights(TrainedWeights):
    """A checkpoint's weights. `base` is as the trained class reads it, and `frozen` are as the record names them."""

    def __init__(self, tuned: ModelFiles, base: ModelFiles | None, frozen: Collection[str]) -> None:
        super().__init__(tuned.skeleton)
        self.files, self._base, self._frozen = tuned, base, frozen

    def has(self, name: str) -> bool:
        return name in self.files.group_of

    def update(self, name: str, dtype: str) -> Update:
        base = self._base if self._base and name in self._base.group_of else None
        if not self.has(name):
            assert base is not None
            return Update(base.values(name), None)
        return Update(self.files.values(name), base.values(name) if base and not self.is_frozen(name) else None)

    def update_at(self, group: KeyGroup, key: str) -> Update | None:
        own = self.files.group_of.get(group.names[0])
        if own is None or own.keys != group.keys:
            return None
        base = self._base
        is_comparable = base is not None and key in base.slots and base.has_values_at(key)
        return Update(self.files.values_at(key), base.values_at(key) if base and is_comparable else None)

    def is_frozen(self, name: str) -> bool:
        return self.files.first_name(name) in self._frozen

    def dtype_of(self, name: str) -> str | None:
        return self.files.dtype_of(name) if self.has(name) else None

    def refuse_if_incomplete(self, knows_frozen: bool) -> None:
        """Raise unless what the save lacks, as an engine's shards may, is known to be frozen, and the base has it."""
        missing = [name for name in self.files.names if not self.has(name)]
        not_frozen = [name for name in missing if knows_frozen and not self.is_frozen(name)]
        if not_frozen:
            raise FreezeError(f"The save lacks {some(not_frozen)}, which trained.")
        nowhere = [name for name in missing if self._base is None or name not in self._base.group_of]
        if nowhere:
            raise FreezeError(f"The save lacks the frozen {some(nowhere)}. Give the model that has them with --base.")
