"""The weights that a model expects, and which keys on disk would fill them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..engines.tensors import full_shape
from ..models.adapters import has_adapters, names_by_saved_key
from ..models.tree import is_quantized, parameters_by_name, plain_name, token_embedding, unwrapped
from ..versions import is_transformers_4

# A key on disk gives the names that it fills, and whether it is reshaped on the way.
Translate = Callable[[str], tuple[tuple[str, ...], bool]]


@dataclass
class KeyGroup:
    """Keys on disk that together fill some weights in memory: nearly always one of each."""

    names: tuple[str, ...]
    reshaped: bool
    keys: list[str] = field(default_factory=list)


class ExpectedWeights:
    """Take it before an engine wraps the model: FSDP1 flattens the shapes."""

    def __init__(self, model: nn.Module) -> None:
        model = unwrapped(model)
        weights = parameters_by_name(model, aliases=True)
        self.shapes = {name: full_shape(weight) for name, weight in weights.items()}
        first: dict[int, str] = {}
        self.first_name = {name: first.setdefault(id(weight), name) for name, weight in weights.items()}
        self.buffers = {plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}
        table = getattr(token_embedding(model), "weight", None)
        self.vocabulary_sizes = {self.shapes[name][0] for name, weight in weights.items() if weight is table}
        self.width = full_shape(table)[-1:] if table is not None else None
        self.is_adapter = has_adapters(model)
        self.is_quantized = is_quantized(model)
        self.optional = _patterns(model, "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_save")
        self.harmless = _patterns(model, "_keys_to_ignore_on_load_unexpected")
        self._prefix = getattr(model, "base_model_prefix", "")
        self._translate = _loader_names(model)

    def groups(self, keys: Iterable[str]) -> list[KeyGroup]:
        """Keys that fill no weight are left out."""
        groups: dict[tuple[str, ...], KeyGroup] = {}
        # Some of upstream's renamings depend on the order in which its loader meets the keys.
        for key in sorted(keys, key=lambda key: [part.zfill(9) for part in key.split(".")]):
            names, reshaped = self._translate(key)
            found = tuple(filter(None, map(self._resolve, names)))
            if not found:
                found, reshaped = tuple(filter(None, [self._resolve(key)])), False
            if found:
                groups.setdefault(found, KeyGroup(found, reshaped)).keys.append(key)
        return list(groups.values())

    def ends_a_block(self, name: str) -> bool:
        """Whether it is the matrix by which an attention or MLP block, or a head, gives its result."""
        shape, home = self.shapes[name], name.rsplit(".", 2)[0]
        matrices = [other for other, sizes in self.shapes.items() if len(sizes) > 1 and other.rsplit(".", 2)[0] == home]
        return shape[:1] == self.width or ([name] == matrices[-1:] and shape[0] not in self.vocabulary_sizes)

    def _resolve(self, name: str) -> str | None:
        spellings = (name, f"{self._prefix}.{name}", name.removeprefix(f"{self._prefix}."))
        return next((spelling for spelling in spellings if spelling in self.shapes), None)


def _patterns(model: nn.Module, *attributes: str) -> list[str]:
    return [pattern for attribute in attributes for pattern in getattr(model, attribute, None) or ()]


def _loader_names(model: nn.Module) -> Translate:
    from transformers import PreTrainedModel

    if has_adapters(model):
        names = names_by_saved_key(parameters_by_name(model, aliases=True))
        return lambda key: ((names.get(key, key),), False)
    if not isinstance(model, PreTrainedModel):
        return lambda key: ((plain_name(key),), False)
    return _v4_names(model) if is_transformers_4() else _v5_names(model)


def _v4_names(model: Any) -> Translate:
    renamings = dict(model._checkpoint_conversion_mapping)
    fix_legacy_name = model._fix_state_dict_key_on_load

    def translate(key: str) -> tuple[tuple[str, ...], bool]:
        key = fix_legacy_name(key)[0]
        pattern = next((pattern for pattern in renamings if re.search(pattern, key)), None)
        return (re.sub(pattern, renamings[pattern], key) if pattern else key,), False

    return translate


def _v5_names(model: Any) -> Translate:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
    targets = {source: converter.target_patterns for converter in converters for source in converter.source_patterns}

    def translate(key: str) -> tuple[tuple[str, ...], bool]:
        name, source = rename_source_key(key, renamings, converters)
        if source is None:
            return (name,), False
        return tuple(name.replace(targets[source][0], target) for target in targets[source]), True

    return translate
