"""The TrainingArguments that a checkpoint was saved with, read without running the pickle that holds them."""

import zipfile
from pathlib import Path
from typing import Any

from .inert_pickle import Inert, load_inert
from .stored_tensors import Damaged

_MOST_BYTES = 2**22


def saved_arguments(folder: Path) -> dict[str, Any]:
    """Return the plain values in a checkpoint's training_args.bin, by name. There are none if it cannot be read."""
    try:
        with zipfile.ZipFile(folder / "training_args.bin") as archive:
            member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(member) as file:
                fields = dict(load_inert(file, _MOST_BYTES).root.state)
    except (OSError, zipfile.BadZipFile, Damaged, StopIteration, AttributeError, TypeError, ValueError):
        return {}
    # An enum is pickled as a call of its class with its value.
    plain = {
        name: value.args[0] if isinstance(value, Inert) and value.args else value for name, value in fields.items()
    }
    return {name: value for name, value in plain.items() if isinstance(value, bool | int | float | str)}
