"""The one map between the names of a model's weights in memory, and their keys on disk."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from ...engines.tensors import full_shape
from ...models.adapters import has_adapters, names_by_saved_key
from ...models.tree import parameters_by_name, plain_name, renamed_as_on_load, unwrapped
from ...versions import is_transformers_4

if TYPE_CHECKING:
    from transformers import PreTrainedModel

State = dict[str, torch.Tensor]


class _Destination(NamedTuple):
    """Where the loader puts one key on disk."""

    names: tuple[str, ...]  # of the weights that it fills
    reshaped: bool = False  # whether it is fused, split or transposed on the way


Translate = Callable[[str], _Destination]


@dataclass
class KeyGroup:
    """Keys on disk that together fill some weights in memory: nearly always one of each."""

    names: tuple[str, ...]  # in memory
    reshaped: bool
    keys: list[str] = field(default_factory=list)  # on disk


class KeyMap:
    """Says which weights each key on disk fills, and turns weights into their tensors on disk.

    Create it before an engine wraps the model: FSDP1 flattens the shapes.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = unwrapped(model)
        weights = parameters_by_name(self._model, aliases=True)
        self.shapes = {name: full_shape(weight) for name, weight in weights.items()}
        self.first_name = _first_names(weights)  # a tied weight's names all map to the first of them
        self._prefix = getattr(self._model, "base_model_prefix", "")
        self._translate = _key_translator(self._model)

    def add_saved_buffers(self) -> None:
        """Count the buffers that a save holds as weights too."""
        for name, tensor in self._model.state_dict().items():
            self.shapes.setdefault(name, tuple(tensor.shape))

    def groups(self, keys: Iterable[str]) -> list[KeyGroup]:
        """Group keys on disk by the weights that they fill. Keys that fill no weight are left out."""
        groups: dict[tuple[str, ...], KeyGroup] = {}
        # Some of upstream's renamings depend on the order in which its loader meets the keys.
        for key in sorted(keys, key=_natural_order):
            translated, reshaped = self._translate(key)
            names = self._known_names(translated)
            if not names:
                # The key may be the weight's own name, saved without upstream's renaming.
                names, reshaped = self._known_names([key]), False
            if names:
                group = groups.setdefault(names, KeyGroup(names, reshaped))
                group.keys.append(key)
        return list(groups.values())

    def keys_of(self, names: Collection[str], among: Iterable[str]) -> list[str]:
        """Return those of some keys that fill only these weights. Of a tied weight, `names` has to hold the first."""
        keys = []
        for group in self.groups(among):
            if all(self.first_name.get(name, name) in names for name in group.names):
                keys += group.keys
        return keys

    def to_disk(self, state: Mapping[str, torch.Tensor]) -> State:
        """Turn weights by name into tensors by key, as transformers 5 saves them. One that is only renamed is kept."""
        if is_transformers_4():
            return dict(state)
        from transformers.core_model_loading import revert_weight_conversion

        converted: State = revert_weight_conversion(self._model, dict(state))
        return converted

    def _known_names(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return those of `names` that the model has, adding or removing base_model_prefix as the loader would."""
        known = []
        for name in names:
            for spelling in (name, f"{self._prefix}.{name}", name.removeprefix(f"{self._prefix}.")):
                if spelling in self.shapes:
                    known.append(spelling)
                    break
        return tuple(known)


def _first_names(weights: dict[str, nn.Parameter]) -> dict[str, str]:
    """Map each name to the first name of the same weight. The two differ only for tied weights."""
    first_by_id: dict[int, str] = {}
    first_names = {}
    for name, weight in weights.items():
        first_names[name] = first_by_id.setdefault(id(weight), name)
    return first_names


def _natural_order(key: str) -> list[str]:
    """Return a sort key that puts layers.2 before layers.10."""
    return [part.zfill(9) for part in key.split(".")]


def _key_translator(model: nn.Module) -> Translate:
    """Return a function that renames a key on disk as this model's loader would."""
    from transformers import PreTrainedModel

    if has_adapters(model):
        names = names_by_saved_key(parameters_by_name(model, aliases=True))
        return lambda key: _Destination((names.get(key, key),))
    if not isinstance(model, PreTrainedModel):
        return lambda key: _Destination((plain_name(key),))
    if is_transformers_4():
        return _v4_translator(model)
    return _v5_translator(model)


def _v4_translator(model: "PreTrainedModel") -> Translate:
    """Follow transformers 4, which fixes legacy names and then applies the first renaming that matches."""
    fix_legacy_name = model._fix_state_dict_key_on_load
    return lambda key: _Destination((renamed_as_on_load(model, fix_legacy_name(key)[0]),))


def _v5_translator(model: "PreTrainedModel") -> Translate:
    """Follow transformers 5, which renames keys and also has converters that fuse or split them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    converters, renamings = [], []
    targets_by_source = {}
    for transform in get_model_conversion_mapping(model):
        if isinstance(transform, WeightConverter):
            converters.append(transform)
            for source in transform.source_patterns:
                targets_by_source[source] = transform.target_patterns
        else:
            renamings.append(transform)

    def translate(key: str) -> _Destination:
        name, source = rename_source_key(key, renamings, converters)
        if source is None:
            return _Destination((name,))
        # Upstream names only the first weight that a converter fills.
        targets = targets_by_source[source]
        names = tuple(name.replace(targets[0], target) for target in targets)
        return _Destination(names, reshaped=True)

    return translate
