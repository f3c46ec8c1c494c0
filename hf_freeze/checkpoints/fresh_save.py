"""Verifying what a run has just saved against the model in memory, and recording it."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..engines import ranks
from ..findings import Finding, tolerating_failure
from .layout import TRAINER_STATE, loaded_first
from .record import STATE, Record, usable_record
from .verify import Known, Verification

_NETWORK_DISK_LAG_SECONDS = 15


class FilesBefore:
    """What a folder held before a save, to tell this save's files from another run's."""

    def __init__(self, folder: Path) -> None:
        self.record = usable_record(folder)
        # Not the checkpoints inside it, which may be many.
        inner = (path for home in folder.glob("*/") if "checkpoint-" not in home.name for path in home.glob("*"))
        self._stamps = {path: _stamp(path) for path in [*folder.glob("*"), *inner]}

    def count_in(self, paths: list[Path]) -> None:
        """Files and folders of an earlier save that have been put back."""
        self._stamps |= {path: _stamp(path) for top in paths for path in (top, *top.glob("*"))}

    def new_tensor_files(self, folder: Path) -> list[Path]:
        found = (path for pattern in ("*.safetensors", "*.pt", "global_step*/*.pt") for path in folder.glob(pattern))
        return sorted(path for path in found if not self.is_untouched(path))

    def is_untouched(self, path: Path) -> bool:
        return path in self._stamps and self._stamps[path] == _stamp(path)


def _stamp(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
    return None


def verify_and_record(
    folder: Path, known: Known, before: FilesBefore, record: Record, may_skip_weights: bool, with_config: bool
) -> list[Finding]:
    """`may_skip_weights`: this save may have written none in the usual form, and left those of an earlier one."""
    first, stale = loaded_first(folder, known.adapter), []
    if may_skip_weights and first and before.is_untouched(first):
        message = f"This save left {first.name} as it was, so from_pretrained would load an earlier model."
        stale = [Finding("stale-file", "warning", message, "Move it away.", str(first))]
        known = replace(known, expected=None, start=None, has_weights=False)
    for is_last_try in (ranks.on_this_machine() >= ranks.world_size(), True):
        check = Verification(folder, known).run()
        if check.verdict != "corrupt" or is_last_try:
            break
        time.sleep(_NETWORK_DISK_LAG_SECONDS)
        known = replace(known, scanner=None)
    if check.verdict in ("corrupt", "not-checked"):
        record.write(folder)  # with no digests, in place of any of an earlier save
        return check.findings
    if expected := known.expected:
        frozen = set(record.frozen)
        groups = (group for group in check.groups if all(expected.first_name[name] in frozen for name in group.names))
        record.frozen_keys = [key for group in groups for key in group.keys]
    # save_model() into a checkpoint leaves its state as it was.
    earlier = before.record.digests if before.record and before.is_untouched(folder / TRAINER_STATE) else {}
    record.digests = {file: entries for file, entries in earlier.items() if STATE in entries} | check.digests
    record.write(folder)
    if known.start is not None:
        known.start.peaks |= {g.names[0]: max(check.tensors[key].peak or 0 for key in g.keys) for g in check.groups}
    unchecked = [Finding("not-checked", "note", f"not checked: {item}") for item in check.layout.unread]
    return stale + check.findings + unchecked + (_misfits(check) if with_config and check.tensors else [])


def _misfits(check: Verification) -> list[Finding]:
    """A model that was rebuilt by hand is whole and resumes, and its owner may load it by hand too."""
    with tolerating_failure("The check against config.json"):
        note = (
            "The save is whole, but from_pretrained will not load it as it is, and `hf-freeze verify` calls it corrupt."
        )
        return [
            replace(item, severity="warning", message=f"{note} {item.message}") for item in check.misfits_with_config()
        ]
    return []
