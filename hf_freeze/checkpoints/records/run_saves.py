"""The saves in a run's output folder, and which run made each."""

from pathlib import Path
from typing import Any, NamedTuple

from ..files.folder_survey import TRAINER_STATE, checkpoints_in
from ..files.stored_tensors import json_in
from ..verifying.verify import Verification
from ..verifying.verify_context import VerifyContext
from .record import Record, Run, usable_record, was_retrained
from .stamps import ADAPTER, MODEL, Stamps, agree, stamps_of


class Save(NamedTuple):
    """A checkpoint, or a final model."""

    folder: Path
    stamps: Stamps
    record: Record | None  # None also if other weights have been saved over those that it describes

    @property
    def run(self) -> Run | None:
        return self.record.run if self.record else None

    @property
    def mark(self) -> str:
        """What a later run notes of it, if it has no record of its own run."""
        return self.stamps.get(MODEL, "") + self.stamps.get(ADAPTER, "") or self.folder.name

    @property
    def state(self) -> dict[str, Any]:
        """Its trainer_state.json, or nothing if that cannot be read."""
        return json_in(self.folder, TRAINER_STATE)

    def has_the_weights_of(self, other: "Save") -> bool:
        """Whether it holds the same weights, and no model or adapter besides."""
        own_places = self.stamps.keys() & {MODEL, ADAPTER} or self.stamps.keys()
        return bool(own_places) and own_places <= other.stamps.keys() and agree(self.stamps, other.stamps)


def save_at(folder: Path) -> Save:
    """Look at one saved folder."""
    stamps, record = stamps_of(folder), usable_record(folder)
    if record and record.stamps:
        has_new_weights = bool((stamps.keys() & {MODEL, ADAPTER}) - record.stamps.keys())
        if has_new_weights or not (agree(stamps, record.stamps) or _is_only_damaged(folder, record)):
            record = None
    return Save(folder, stamps, record)


def _is_only_damaged(folder: Path, record: Record) -> bool:
    """Whether weights that differ from their record's stamps are still its own."""
    if not record.digests:
        return False
    known = VerifyContext(adapter=bool(record.run and record.run.adapters), reads_state=False)
    check = Verification(folder, known).run()
    is_unreadable = not check.tensors or any(item.code in ("truncated", "missing-file") for item in check.findings)
    has_changed = any(item.code in ("changed", "record-stale") for item in check.findings)
    return is_unreadable or (has_changed and not was_retrained(record, check.digests))


def saves_in(output_dir: Path) -> list[Save]:
    """Return a folder's checkpoints by step, and then the model at its top, if it has one."""
    saves = [save_at(folder) for folder in checkpoints_in(output_dir)]
    top = save_at(output_dir)
    # A subfolder with an adapter may as well be a save of the user's own.
    is_a_save = top.stamps.keys() & {MODEL, ADAPTER} or (top.stamps and top.run)
    return [*saves, top] if is_a_save else saves
