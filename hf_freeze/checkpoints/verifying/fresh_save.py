"""Verifying what a run has just saved against the model in memory, and recording it."""

import os
import time
from dataclasses import replace
from pathlib import Path

from ...engines import ranks
from ...findings import Finding, tolerating_failure
from ..files.folder_survey import TRAINER_STATE, loaded_first
from ..records.record import Digests, Record, state_digests, usable_record
from ..records.stamps import stamps_of
from .verify import Verification
from .verify_context import VerifyContext

_NETWORK_DISK_LAG_SECONDS = 15


class FilesBefore:
    """What a folder held before a save, to tell this save's files from another run's."""

    def __init__(self, folder: Path) -> None:
        self.record = usable_record(folder)
        paths = list(folder.glob("*"))
        for subfolder in folder.glob("*/"):
            if "checkpoint-" not in subfolder.name:  # there may be many checkpoints
                paths.extend(subfolder.glob("*"))
        self._stamps = {path: _stamp(path) for path in paths}

    def treat_as_old(self, paths: list[Path]) -> None:
        """Count files and folders that were put back from an earlier save as having been there before."""
        for top in paths:
            for path in (top, *top.glob("*")):
                self._stamps[path] = _stamp(path)

    def new_tensor_files(self, folder: Path) -> list[Path]:
        """Return the files of weights and training state that the save wrote or rewrote, sorted."""
        paths: list[Path] = []
        for pattern in ("*.safetensors", "*.pt", "global_step*/*.pt"):
            paths.extend(folder.glob(pattern))
        return sorted(path for path in paths if not self.is_untouched(path))

    def is_untouched(self, path: Path) -> bool:
        """Return whether a file was there before the save, and has not been written since."""
        return path in self._stamps and self._stamps[path] == _stamp(path)


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Return numbers that change when a file is written or replaced, or None if they cannot be read."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


def verify_and_record(
    folder: Path, known: VerifyContext, before: FilesBefore, record: Record, may_skip_weights: bool, with_config: bool
) -> list[Finding]:
    """Verify a new save, write its hf_freeze.json, and return the findings.

    `may_skip_weights`: this save may have written no weights in the usual form, and left those of an earlier one.
    `with_config`: also check that the weights fit the saved config.json.
    """
    findings = []
    first = loaded_first(folder, known.adapter)
    if may_skip_weights and first and before.is_untouched(first):
        message = f"This save left {first.name} as it was, so from_pretrained would load an earlier model."
        findings.append(Finding("stale-file", "warning", message, "Move it away.", str(first)))
        known = replace(known, expected=None, start=None, has_weights=False)

    check = _verify_allowing_for_lag(folder, known)
    if check.verdict in ("corrupt", "not-checked"):
        write_stamped(record, folder)  # with no digests, in place of any record of an earlier save
        return check.findings

    if known.expected is not None:
        record.frozen_keys = known.expected.keys_of(set(record.frozen), among=check.tensors)
    record.digests = _digests_of_untouched_state(folder, before) | check.digests
    write_stamped(record, folder)
    # The next save is checked for a blow-up against these peaks, so that steady growth is not reported.
    if known.start is not None:
        for group in check.groups:
            known.start.peaks[group.names[0]] = max(check.tensors[key].peak or 0 for key in group.keys)

    findings += check.findings
    for item in check.layout.unread:
        findings.append(Finding("not-checked", "note", f"not checked: {item}"))
    if with_config and check.tensors:
        findings += _config_warnings(check)
    return findings


def write_stamped(record: Record, folder: Path) -> None:
    """Write a record with the stamps of the folder's weights, by which a later save over them will show."""
    with tolerating_failure("Stamping the saved weights"):
        record.stamps = stamps_of(folder)
    record.write(folder)


def _verify_allowing_for_lag(folder: Path, known: VerifyContext) -> Verification:
    """Verify a folder, and once more after a pause if other machines' files may not have been visible yet."""
    spans_machines = ranks.local_world_size() < ranks.world_size()
    check = Verification(folder, known).run()
    if check.verdict == "corrupt" and spans_machines:
        time.sleep(_NETWORK_DISK_LAG_SECONDS)
        check = Verification(folder, replace(known, scanner=None)).run()
    return check


def _digests_of_untouched_state(folder: Path, before: FilesBefore) -> Digests:
    """Return the old record's digests of optimizer and engine state, if this save left that state alone.

    save_model() into a checkpoint rewrites only the weights, and the new record must still cover the other files.
    """
    # A save that writes training state also writes trainer_state.json, so that file stands for all of it.
    if before.record and before.is_untouched(folder / TRAINER_STATE):
        return state_digests(before.record.digests)
    return {}


def _config_warnings(check: Verification) -> list[Finding]:
    """Warn of each way in which the saved weights do not fit the saved config.json."""
    note = "The save is whole, but from_pretrained will not load it as it is, and `hf-freeze verify` calls it corrupt."
    with tolerating_failure("The check against config.json"):
        errors = check.misfits_with_config()
        # Only warnings: a model that was rebuilt by hand is whole and resumes, and its owner may load it by hand too.
        return [replace(error, severity="warning", message=f"{note} {error.message}") for error in errors]
    return []
