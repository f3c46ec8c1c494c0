"""Finding the folder of the model to compare with, and making sure that its figures can be trusted."""

from pathlib import Path

from ..checkpoints.files.folder_survey import readable_tensors
from ..checkpoints.files.stored_tensors import StoredTensor
from ..checkpoints.files.tensor_reader import FLOATS, read_elements
from ..checkpoints.records.base_samples import SAMPLE_LENGTH, evenly_picked
from ..export.choice import bases, local_bases
from ..export.choice.choosing import Chosen, NothingSound, choose
from ..export.files.card_metadata import base_named_in
from ..export.trained_model import holds_adapter
from ..export.weights.comparing import is_as_loaded
from ..findings import FreezeError

_GIVE_BASE = "Give the model to compare it with, as --base."


def folder_named(name: str) -> Path:
    """Return the folder of a local model, or of one on the Hub."""
    return bases.folder_on_disk(name) or bases.fetched_folder(name, revision=None, was_local=False)


def remembered_base(chosen: Chosen) -> Path:
    """Return the base that an export was made from, or that a model's card names."""
    name = (chosen.record and local_bases.recall(chosen.record)) or base_named_in(chosen.folder)
    if not name:
        raise FreezeError(f"The base of {chosen.folder} is not known, or not there. {_GIVE_BASE}")
    folder = folder_named(name)
    ours, theirs = readable_tensors(chosen.folder, adapter=False), readable_tensors(folder, adapter=False)
    copied = [key for key in (chosen.record.frozen_keys if chosen.record else ()) if key in ours and key in theirs]
    if differing := [key for key in evenly_picked(copied) if _starts_differently(ours[key], theirs[key])]:
        raise FreezeError(f"{bases.not_the_base(name, differing)} {_GIVE_BASE}")
    return folder


def _starts_differently(ours: StoredTensor, theirs: StoredTensor) -> bool:
    if ours.dtype not in FLOATS or theirs.dtype not in FLOATS:  # a packed weight was changed by unpacking
        return False
    start = range(min(SAMPLE_LENGTH, ours.numel, theirs.numel))
    return not is_as_loaded(read_elements(ours, start), read_elements(theirs, start))


class SoundBases:
    """Verifies each base once. One with a missing or NaN weight would load, and make any model look good."""

    def __init__(self, trust_remote_code: bool) -> None:
        self._trust_remote_code = trust_remote_code
        self._sound: dict[Path, Path] = {}

    def whole_model_in(self, folder: Path) -> Path:
        """Return the folder of the sound, whole model that this one stands for, or raise."""
        if folder not in self._sound:
            try:
                chosen = choose(folder, self._trust_remote_code, [])
            except NothingSound as error:
                raise FreezeError(f"The base is not sound. {error.problems}") from error
            if chosen.place is None or holds_adapter(chosen, chosen.folder):
                raise FreezeError(f"The base {folder} is no whole model. Export it first, or give it as a MODEL.")
            self._sound[folder] = chosen.folder
        return self._sound[folder]
