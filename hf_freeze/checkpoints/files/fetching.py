"""Getting a model's files from the Hub, or from its cache when the Hub cannot be had."""

from glob import escape
from pathlib import Path

from ...findings import FreezeError
from ...models.hub import explaining_hub_errors, local_folder
from . import loader_files
from .folder_survey import MODEL_FILES, loaded_first, survey

_SMALL_FILES = [
    *(loader_files.CONFIG, loader_files.GENERATION_CONFIG),
    *(*loader_files.TOKENIZER, *loader_files.TEMPLATES, *loader_files.PROCESSOR, *loader_files.LICENCES),
    *("*.py", "*.tiktoken"),  # its own code, which is not run, and what that may read
]


def fetch_model(repository: str, revision: str | None = None) -> Path:
    """Return a folder with a Hub model's weights, and the files that loaders read beside them."""
    try:
        with explaining_hub_errors(repository):
            return _download(repository, revision)
    except FreezeError:
        # Offline, the Hub's client refuses a cache that lacks any of the files, though a run fetches only some.
        cached = local_folder(repository, revision)
        if cached and _has_weights(cached):
            return cached
        raise


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(repository, revision=revision, allow_patterns=_SMALL_FILES))
    commit = folder.name  # so that all the files are of one
    for name in MODEL_FILES:
        snapshot_download(repository, revision=commit, allow_patterns=[name])
        if (folder / name).exists():
            break
    weight_map = survey(folder).weight_map
    if weight_map:  # shards may have any name
        snapshot_download(repository, revision=commit, allow_patterns=sorted(set(map(escape, weight_map.values()))))
    return folder


def _has_weights(folder: Path) -> bool:
    return loaded_first(folder) is not None and all(path.exists() for path in survey(folder).weights)
