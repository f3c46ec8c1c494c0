"""Finding the base model, and making sure that it is the one that was trained on."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from ...checkpoints.files.fetching import fetch_model
from ...checkpoints.files.folder_survey import loaded_first
from ...checkpoints.records.base_samples import COLUMN, SAMPLE_LENGTH, digest_of, evenly_picked, roundings_of
from ...findings import FreezeError
from ...models.hub import local_folder
from ...text import some
from ..export_request import GIVE_BASE
from ..weights.comparing import is_as_loaded, paired
from ..weights.model_files import ModelFiles
from ..weights.movement import is_in_a_layer
from ..weights.values import joined

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_IN_HUB_CACHE = re.compile(r"models--(?P<id>[\w.-]+)/snapshots/\w+/?$")
_COMPARED_ELEMENTS = 4096  # from the start of each frozen weight
_MOST_CONVERTED = 4  # of the weights that have to be read whole to be compared


def hub_id(name: str) -> str | None:
    """Return the Hub id that a model's name stands for, or None if it is a path of this machine's own."""
    cached = _IN_HUB_CACHE.search(Path(name).as_posix())
    if cached:
        return cached["id"].replace("--", "/")
    return name if _HUB_ID.fullmatch(name) and not Path(name).exists() else None


def cached_commit(folder: Path) -> str | None:
    """Return the commit that a folder in the Hub's cache holds, and None for any other."""
    return folder.name if _IN_HUB_CACHE.search(folder.as_posix()) else None


def folder_on_disk(name: str) -> Path | None:
    """Return the folder of a model whose weights are on this disk already, or None."""
    folder = local_folder(name)
    return folder if folder and loaded_first(folder) and (folder / "config.json").exists() else None


def fetched_folder(name: str, revision: str | None, was_local: bool) -> Path:
    """Return the folder of a model, downloading it if it is no local path, and was none for the run."""
    if Path(name).is_dir():
        return Path(name)
    cached = _IN_HUB_CACHE.search(Path(name).as_posix())
    if cached:  # another machine's cache
        name, revision = str(hub_id(name)), Path(name).name
    elif was_local or not _HUB_ID.fullmatch(name):
        raise FreezeError(f"The base model {name} is not there. {GIVE_BASE}")
    try:
        return fetch_model(name, revision)
    except FreezeError as error:
        raise FreezeError(f"{error} {GIVE_BASE}") from error


def frozen_weights_that_differ(tuned: ModelFiles, base: ModelFiles, frozen: Iterable[str]) -> list[str]:
    """Return the weights that were frozen in a checkpoint, and whose first elements are not the base's."""
    names = [name for name in frozen if name in tuned.group_of]
    shared = [name for name in names if name in base.group_of]
    # A new head may be frozen too, but a base has every layer.
    differing = [name for name in names if name not in base.group_of and is_in_a_layer(name)]
    for name in _cheap_to_compare(base, shared):
        ours, theirs = next(paired(tuned, base, name))
        length = min(_COMPARED_ELEMENTS, ours.numel, theirs.numel)
        # An embedding may have gained rows.
        if ours.shape[1:] != theirs.shape[1:] or not is_as_loaded(ours.start(length), theirs.start(length)):
            differing.append(name)
    return differing


def samples_that_differ(base: ModelFiles, samples: Mapping[str, str]) -> list[str]:
    """Return the weights of which an adapter's record has a sample that is not the base's."""
    differing = []
    # Another release of transformers may have had other names for some.
    for name in _cheap_to_compare(base, [name for name in samples if name in base.group_of]):
        if samples[name] not in map(digest_of, roundings_of(_start_of(base, name))):
            differing.append(name)
    return differing


def rows_that_differ(base: ModelFiles, samples: Mapping[str, str], names: Iterable[str]) -> list[str]:
    """Return those of these embeddings and heads whose first column an adapter's record shows not to be the base's."""
    differing = []
    for name in names:
        if name + COLUMN in samples and name in base.group_of:
            values = base.values(name)
            column = joined(
                (block[:: values.shape[1]] for block in values.all_blocks()), values.shape[:1], values.dtype
            )
            if samples[name + COLUMN] not in map(digest_of, roundings_of(column)):
                differing.append(name)
    return differing


def samples_of(base: ModelFiles, names: list[str]) -> dict[str, str]:
    """Return samples of some of these weights, for the record of an adapter."""
    samples = {}
    for name in evenly_picked(_cheap_to_compare(base, [name for name in names if name in base.group_of])):
        samples[name] = digest_of(_start_of(base, name))
    return samples


def _start_of(base: ModelFiles, name: str) -> torch.Tensor:
    return base.values(name).start(SAMPLE_LENGTH)


def _cheap_to_compare(base: ModelFiles, names: list[str]) -> list[str]:
    """Leave out the weights that loading has to convert, but for a few if it has to convert them all."""
    return [name for name in names if base.stored_as_it_is(name)] or evenly_picked(names, _MOST_CONVERTED)


def not_the_base(base_name: str, differing: list[str]) -> str:
    """Say that a model is not the base, as these weights show."""
    return f"{base_name} is not the model that was trained on: it differs in {some(differing)}, which did not train."
