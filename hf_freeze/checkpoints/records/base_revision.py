"""Which commit of a Hub model was loaded. transformers 5 does not keep that, so the Hub's cache has to show it."""

from collections.abc import Callable, Collection
from pathlib import Path

from huggingface_hub import constants

from ...models.hub import local_folder
from ..files.folder_survey import loaded_first, readable_tensors
from ..files.tensor_reader import FLOATS, read_elements
from .base_samples import SAMPLE_LENGTH, digest_of, roundings_of


def cached_revision(repository: str, samples: Callable[[], Collection[str]]) -> str | None:
    """Return the commit in the cache that has the most of these samples of the loaded weights. A tie goes to main."""
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    folders = [folder for folder in sorted(snapshots.glob("*")) if loaded_first(folder)]
    if len(folders) < 2:
        return folders[0].name if folders else None
    loaded, main = set(samples()), local_folder(repository)
    return max(folders, key=lambda folder: (len(loaded & _starts_in(folder)), folder == main)).name


def _starts_in(folder: Path) -> set[str]:
    """The digests of the start of every weight, in each dtype that a run may have loaded it in."""
    digests: set[str] = set()
    for tensor in readable_tensors(folder).values():
        if tensor.dtype in FLOATS and tensor.in_order and tensor.numel >= SAMPLE_LENGTH:
            digests.update(map(digest_of, roundings_of(read_elements(tensor, range(SAMPLE_LENGTH)))))
    return digests
