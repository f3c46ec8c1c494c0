"""The Hugging Face Hub: readable errors for its downloads, and the files that are on this disk already."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..findings import FreezeError
from ..text import cause

_IN_ANY_SNAPSHOT = ("config.json", "tokenizer.json")


@contextmanager
def explaining_hub_errors(repository: str) -> Iterator[None]:
    """Turn any failure of a download in this block into a FreezeError that says what to do."""
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise FreezeError(f"{repository} is not a local path, nor a Hub id. Check the spelling.") from error
    except errors.GatedRepoError as error:
        fix = "Accept its terms on the Hub and run `hf auth login`, or give a local folder."
        raise FreezeError(f"{repository} is gated. {fix}") from error
    except Exception as error:
        raise FreezeError(
            f"{repository} is not a local path, and could not be had from the Hub ({cause(error)}). "
            "Check the spelling and the connection; a private model needs `hf auth login`."
        ) from error


def local_folder(name_or_path: str | Path | None, revision: str | None = None) -> Path | None:
    """The folder of a model or tokenizer that is on this disk, by its path or in the Hub's cache. None if it is not."""
    from huggingface_hub import try_to_load_from_cache

    if not name_or_path:
        return None
    try:
        if Path(name_or_path).is_dir():
            return Path(name_or_path)
        cached = (try_to_load_from_cache(str(name_or_path), name, revision=revision) for name in _IN_ANY_SNAPSHOT)
        return next((Path(path).parent for path in cached if isinstance(path, str)), None)
    except (OSError, ValueError):
        return None


def read_saved_json(name_or_path: str | Path | None, file_name: str) -> dict[str, Any] | None:
    """Read a JSON file of a model or tokenizer that is on this disk. None if that fails."""
    folder = local_folder(name_or_path)
    try:
        return json.loads((folder / file_name).read_bytes()) if folder else None
    except (OSError, ValueError):
        return None
