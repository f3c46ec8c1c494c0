"""Saving onto a checkpoint that exists: it stays whole until the new one is known to be sound."""

import shutil
from contextlib import suppress
from pathlib import Path

from .layout import RECORD_NAME, TRAINER_STATE, is_training_state, loaded_first, set_aside


class OldCheckpoint:
    """One process on each machine makes it, before any rank writes."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.parked = folder, None
        if (folder / TRAINER_STATE).exists():
            self.parked = None if folder.is_symlink() else set_aside(folder, "_replaced")
            with suppress(OSError):
                # Where there is no rename, at least no mixture of the two can be resumed.
                (folder / TRAINER_STATE).unlink(missing_ok=True)

    def hand_over(self) -> list[Path]:
        """Copy in what a save does not replace, such as the user's own files. Gives the copies."""
        copies = []
        for path in sorted(self.parked.iterdir()) if self.parked else ():
            copy = self.folder / path.name
            if not copy.exists() and not self._is_replaced(path):
                # A link is copied as a link: it may lead nowhere.
                if path.is_dir() and not path.is_symlink():
                    shutil.copytree(path, copy, symlinks=True)
                else:
                    shutil.copy2(path, copy, follow_symlinks=False)
                copies.append(copy)
        return copies

    def _is_replaced(self, path: Path) -> bool:
        kinds = {"adapter_model*": True, "model*.safetensors*": False, "pytorch_model*.bin*": False}
        kind = next((is_adapter for pattern, is_adapter in kinds.items() if path.match(pattern)), None)
        first = None if kind is None else loaded_first(self.folder, kind)
        has_successor = first is not None and first.match("adapter_model*") == kind
        return has_successor or is_training_state(path) or path.name == RECORD_NAME

    def delete(self) -> None:
        if self.parked:
            shutil.rmtree(self.parked, ignore_errors=True)

    def put_back(self) -> None:
        """Once the failed save has been set aside. If that could not be done, it stays where it is."""
        with suppress(OSError):
            if self.parked and not self.folder.exists():
                self.parked.rename(self.folder)
