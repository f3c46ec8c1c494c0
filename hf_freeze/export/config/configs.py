"""The export's config.json: the base's, with only what the run changed, in the base's spelling."""

import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ...findings import FreezeError
from ...text import holds_local_path, some
from .blueprint import Blueprint, sub_configs
from .rope_spelling import ROPE, in_both_spellings, write_in_old_spelling

if TYPE_CHECKING:
    from transformers import PretrainedConfig

Settings = dict[str, Any]
Path = tuple[str, ...]  # the keys that lead to a setting, through the configs of a model's parts
TIE = "tie_word_embeddings"
_DTYPE_KEYS = ("dtype", "torch_dtype")
# These say how a model was loaded or trained, and not what it is.
_OF_THE_RUN = """architectures auto_map dtype torch_dtype transformers_version quantization_config use_cache return_dict
    gradient_checkpointing output_attentions output_hidden_states output_router_logits attn_implementation""".split()


class Change(NamedTuple):
    """A setting that differs from the base's."""

    path: Path
    before: Any
    after: Any


def changes_between(base: "PretrainedConfig", trained: "PretrainedConfig") -> list[Change]:
    """Return the settings that a run changed. Both configs are as one release of transformers has read them."""
    before = _by_path(base)
    after = _by_path(trained)
    return [Change(path, before.get(path), value) for path, value in after.items() if before.get(path) != value]


def _by_path(config: "PretrainedConfig") -> dict[Path, Any]:
    parts = sub_configs(config)
    flat: dict[Path, Any] = {}
    for key, value in json.loads(json.dumps(config.to_dict(), default=str)).items():
        if key in parts:
            flat |= {(key, *path): inner for path, inner in _by_path(parts[key]).items()}
        elif key == ROPE and isinstance(value, dict):
            flat[(key,)] = {name: inner for name, inner in value.items() if name != "type"}  # an alias of rope_type
        elif key not in _OF_THE_RUN and not key.startswith("_"):
            flat[(key,)] = value
    return flat


def with_changes(base: Blueprint, changes: list[Change]) -> Settings:
    """Return the base's settings with these changes. Each spelling is proved by reading it back."""
    if not changes:
        return deepcopy(base.settings)
    wanted = _by_path(base.config()) | {change.path: change.after for change in changes}
    for spell in (_as_the_base_would, _in_both_ways, _as_this_release_would):
        settings = spell(base, changes)
        with suppress(FreezeError):
            read_back = _by_path(replace(base, settings=settings).config())
            if all(read_back.get(path) == value for path, value in wanted.items()):
                return settings
    names = some(".".join(change.path) for change in changes)
    raise FreezeError(
        f"The run changed {names}, which no config.json can tell this transformers. Export with the one that trained."
    )


def _as_the_base_would(base: Blueprint, changes: list[Change]) -> Settings:
    settings = deepcopy(base.settings)
    for change in changes:
        *parents, key = change.path
        owner = _part_of(settings, parents)
        is_rope = key == ROPE and isinstance(change.after, dict)
        if is_rope and (ROPE not in owner or "rope_theta" in owner):
            write_in_old_spelling(change.after, owner)
        if not is_rope or ROPE in owner:
            owner[key] = change.after
        # Some files have the text model's settings at their top as well.
        if parents == ["text_config"] and key in settings and settings[key] == change.before:
            settings[key] = change.after
    return settings


def _part_of(settings: Settings, parents: list[str]) -> Settings:
    """Return the settings of one part of a model. An older file may have those of its text model at its top."""
    for key in parents:
        if isinstance(settings.get(key), dict):
            settings = settings[key]
    return settings


def _in_both_ways(base: Blueprint, changes: list[Change]) -> Settings:
    return _set_all(_as_the_base_would(base, changes), changes)


def _as_this_release_would(base: Blueprint, changes: list[Change]) -> Settings:
    return _set_all(json.loads(base.config().to_json_string()), changes)


def _set_all(settings: Settings, changes: list[Change]) -> Settings:
    for change in changes:
        *parents, key = change.path
        _part_of(settings, parents)[key] = change.after
    return settings


def for_older_readers(trained: Blueprint) -> Settings:
    """Return the settings of a model that has no base to follow, so that transformers 4 reads them rightly too."""
    both = in_both_spellings(deepcopy(trained.settings))
    with suppress(FreezeError):
        if not changes_between(trained.config(), replace(trained, settings=both).config()):
            return both
    return deepcopy(trained.settings)


def without_local_paths(settings: Settings, published: Settings) -> Settings:
    """Return the settings without those that are paths, such as a script's data file, unless the Hub has them so."""
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key != "id2label":
            kept[key] = without_local_paths(value, published.get(key) or {})
        elif value == published.get(key) or not (isinstance(value, str) and holds_local_path(value)):
            kept[key] = value
    return kept


def made_for_serving(settings: Settings, dtype: str | None) -> Settings:
    """Return the settings with the cache on, and no folder's name. With a `dtype`, the weights are plain ones."""
    served = {}
    for key, value in settings.items():
        if key == "_name_or_path" or (key == "quantization_config" and dtype):
            continue
        if isinstance(value, dict) and key != "quantization_config":
            value = made_for_serving(value, dtype)
        elif key in _DTYPE_KEYS and dtype and value:
            value = dtype
        elif key == "use_cache" and value is False:
            value = True  # Trainer turns it off, and generating is slow without it
        served[key] = value
    return served


def set_tied(config: "PretrainedConfig", is_tied: bool) -> None:
    """Say in a config, and in its text model's, whether the head is the embedding."""
    for part in (config, config.get_text_config(decoder=True)):
        if part is config or hasattr(part, TIE):
            setattr(part, TIE, is_tied)
