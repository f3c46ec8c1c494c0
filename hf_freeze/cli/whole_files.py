"""Writing a few files so that each is whole or absent, and none replaces another unasked."""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ..findings import FreezeError
from ..text import cause


def write_together(files: Mapping[Path, Iterable[str]], overwrite: bool, folder: Path) -> None:
    """Write each file from its pieces. None gets its name until all are written. `folder` is made if one lies in it."""
    for path in files:
        if os.path.lexists(path) and not overwrite:
            raise FreezeError(f"{path} exists. Give the job another name, or --overwrite.")
    is_new_folder = not folder.exists()
    # A link stays one, and its target is replaced.
    targets = {path: Path(os.path.realpath(path)) for path in files}
    staged = {path: target.with_name(f".{target.name}.{os.getpid()}") for path, target in targets.items()}
    try:
        for path, pieces in files.items():
            if path.parent == folder:
                folder.mkdir(exist_ok=True)
            with staged[path].open("w", encoding="utf-8", errors="surrogateescape") as file:
                if path.exists():  # a job may hold a token, so its mode comes before its text
                    shutil.copymode(path, staged[path])
                file.writelines(pieces)
        for path in files:
            staged[path].replace(targets[path])
    except (OSError, UnicodeError) as error:
        raise FreezeError(f"Cannot write {list(files)[-1]} ({cause(error)}).") from error
    finally:
        for path in staged.values():
            with suppress(OSError):
                path.unlink()
        if is_new_folder:
            with suppress(OSError):  # which it is, unless the folder is empty
                folder.rmdir()
