"""Saving onto a checkpoint that exists: it stays whole until the new one is known to be sound."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from ...findings import FreezeError
from ...text import cause
from ..files.folder_survey import RECORD_NAME, TRAINER_STATE, is_training_state, loaded_first, set_aside
from ..verifying.verify import Verification
from ..verifying.verify_context import VerifyContext

_ADAPTER_WEIGHTS = "adapter_model*"
_PARKED = "_replaced"
_PARKED_NAME = re.compile(rf"{_PARKED}-(?P<name>checkpoint-\d+)(\.(?P<number>\d+))?")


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
            self.parked = set_aside(folder, _PARKED)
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
            with suppress(OSError):
                (self.parked / TRAINER_STATE).unlink()  # first, so that what a kill leaves is never put back
            shutil.rmtree(self.parked, ignore_errors=True)

    def put_back(self) -> None:
        """Give the old checkpoint its name again, if the failed save has been moved out of the way."""
        with suppress(OSError):
            if self.parked and not self.folder.exists():
                self.parked.rename(self.folder)


def put_back_after_kill(output_dir: Path) -> list[Path]:
    """Give its name again to each old checkpoint whose replacement is missing or unsound. Return those folders."""
    restored = []
    for parked, name in _parked_in(output_dir):
        folder = output_dir / name
        if folder in restored or _is_whole(folder):
            continue
        if folder.exists():
            set_aside(folder)
        try:
            restored.append(parked.rename(folder))
        except OSError as error:
            raise FreezeError(f"{parked} could not be renamed to {name} ({cause(error)}). Do that by hand.") from error
    return restored


def _parked_in(output_dir: Path) -> list[tuple[Path, str]]:
    """The old checkpoints that are out of the way, each with its own name. Of two with one name, the later is first."""
    found = []
    for path in output_dir.glob(f"{_PARKED}-*"):
        match = _PARKED_NAME.fullmatch(path.name)
        if match and (path / TRAINER_STATE).exists():
            found.append((int(match["number"] or 0), path, match["name"]))
    return [(path, name) for _, path, name in sorted(found, reverse=True)]


def _is_whole(folder: Path) -> bool:
    if not (folder / TRAINER_STATE).exists():
        return False
    findings = Verification(folder, VerifyContext(in_run=True)).run().findings
    return not any(finding.severity == "error" for finding in findings)
