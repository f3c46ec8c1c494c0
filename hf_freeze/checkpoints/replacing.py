"""Saving onto a checkpoint that exists: it stays whole until the new one is known to be sound."""

import shutil
from contextlib import suppress
from pathlib import Path

from .layout import RECORD_NAME, TRAINER_STATE, is_training_state, loaded_first, set_aside

_ADAPTER_WEIGHTS = "adapter_model*"


class OldCheckpoint:
    """A checkpoint that is moved out of the way while a new one is saved under its name.

    One process on each machine creates this object, before any rank writes.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.parked: Path | None = None  # where it has been moved to, if it has
        if not (folder / TRAINER_STATE).exists():
            return
        if not folder.is_symlink():
            self.parked = set_aside(folder, "_replaced")
        with suppress(OSError):
            # If it could not be moved, at least no mixture of the two can be resumed.
            (folder / TRAINER_STATE).unlink(missing_ok=True)

    def copy_unreplaced_files(self) -> list[Path]:
        """Copy what the new save does not replace, such as the user's own files, into it. Return the copies."""
        if self.parked is None:
            return []
        copies = []
        for path in sorted(self.parked.iterdir()):
            copy = self.folder / path.name
            if copy.exists() or self._is_replaced(path):
                continue
            # A link is copied as a link: it may lead nowhere.
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, copy, symlinks=True)
            else:
                shutil.copy2(path, copy, follow_symlinks=False)
            copies.append(copy)
        return copies

    def _is_replaced(self, path: Path) -> bool:
        """Return whether the new save makes a file of the old checkpoint obsolete."""
        if is_training_state(path) or path.name == RECORD_NAME:
            return True
        is_adapter = path.match(_ADAPTER_WEIGHTS)
        is_model = path.match("model*.safetensors*") or path.match("pytorch_model*.bin*")
        if not is_adapter and not is_model:
            return False
        # Only a model replaces a model, and only an adapter replaces an adapter.
        new_weights = loaded_first(self.folder, is_adapter)
        return new_weights is not None and new_weights.match(_ADAPTER_WEIGHTS) == is_adapter

    def delete(self) -> None:
        """Delete the old checkpoint, once the new one is known to be sound."""
        if self.parked:
            shutil.rmtree(self.parked, ignore_errors=True)

    def put_back(self) -> None:
        """Give the old checkpoint its name again, if the failed save has been moved out of the way."""
        with suppress(OSError):
            if self.parked and not self.folder.exists():
                self.parked.rename(self.folder)
