"""The export's processor of pictures or sound: the base's files, with only the settings that the run changed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...checkpoints.files.loader_files import PROCESSOR
from ...checkpoints.files.stored_tensors import json_in
from ...models.meta import without_upstream_logs
from .small_files import copy_files, edit_json, first_with

_WHOLE, _PICTURES_OR_SOUND, _VIDEO = PROCESSOR
# The file that each part has, unless it is inside the whole processor's, as transformers 5 saves it.
_FILE_OF_PART = {
    "image_processor": _PICTURES_OR_SOUND,
    "feature_extractor": _PICTURES_OR_SOUND,
    "video_processor": _VIDEO,
}
_NAMES_A_CLASS = ("_type", "processor_class", "auto_map")  # releases differ in these


def write_processor(target: Path, homes: Sequence[Path], base: Path | None, scratch: Path, is_trusted: bool) -> None:
    """Write the processor's files, if there is one. `homes` are the run's folders."""
    run = first_with(homes, PROCESSOR)
    if base is None or not first_with([base], PROCESSOR):
        copy_files(run, PROCESSOR, target)
        return
    copy_files(base, PROCESSOR, target)
    if run is None:
        return
    for part in ("", *_FILE_OF_PART):
        changes = _changes(_settings_of(part, run), _settings_of(part, base))
        if changes:  # most are only defaults that this release writes out
            changes = _changes(changes, _settings_of(part, _saved_again(base, scratch / "processor", is_trusted)))
        inside = json_in(target, _WHOLE).get(part)
        if changes and isinstance(inside, dict):
            edit_json(target / _WHOLE, {part: inside | changes})
        elif part == "" or json_in(run, _WHOLE).get(part) or not json_in(run, _WHOLE).keys() & _FILE_OF_PART:
            edit_json(target / _FILE_OF_PART.get(part, _WHOLE), changes)


def _settings_of(part: str, folder: Path) -> dict[str, Any]:
    """Return the settings of one part, or with "" those of the processor that holds the parts."""
    whole = json_in(folder, _WHOLE)
    if not part:
        return {key: value for key, value in whole.items() if key not in _FILE_OF_PART}
    return whole[part] if isinstance(whole.get(part), dict) else json_in(folder, _FILE_OF_PART[part])


def _changes(trained: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in trained.items() if base.get(key) != value and not key.endswith(_NAMES_A_CLASS)}


def _saved_again(base: Path, folder: Path, is_trusted: bool) -> Path:
    """Return a folder with the base's processor as this release saves it. It is empty if that cannot be loaded."""
    from transformers import AutoProcessor

    if not folder.exists():
        folder.mkdir()
        try:
            with without_upstream_logs():
                AutoProcessor.from_pretrained(base, trust_remote_code=is_trusted).save_pretrained(folder)
        except Exception:  # as without torchvision. The defaults are then written out, which is right too
            pass
    return folder
