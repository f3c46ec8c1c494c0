"""The verdict on a saved model, a checkpoint, or a folder of checkpoints."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...findings import Finding, FreezeError
from ...text import cause
from ..files.folder_survey import (
    RECORD_NAME,
    TRAINER_STATE,
    adapter_folders,
    checkpoints_in,
    holds_no_part_of_a_save,
    is_checkpoint_name,
    loaded_first,
    survey,
)
from ..files.stored_tensors import Damaged
from ..records.record import Digests, Record, check_record, read_record, state_digests, usable_record, was_saved_over
from .base_comparison import BaseModel
from .parallel_scanner import Scanner
from .scanned_folder import ScannedFolder
from .serving_checks import Saved, check_serving
from .structure_checks import Tensors
from .verify_context import VerifyContext
from .weight_checks import WeightChecks

if TYPE_CHECKING:
    from ..files.key_map import KeyGroup


@dataclass
class Report:
    """What `verify_checkpoint` found, and what it could not check."""

    path: str
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    checkpoints: dict[str, str] = field(default_factory=dict)  # the verdict on each folder that was looked at

    @property
    def verdict(self) -> str:
        """The first that applies of "corrupt", "not-checked", "needs-consolidation" and "ok"."""
        return _verdict(self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Return the report, with its verdict, as plain values for JSON."""
        return {**vars(self), "verdict": self.verdict, "findings": [finding.to_dict() for finding in self.findings]}


def _verdict(findings: list[Finding]) -> str:
    if any(finding.severity == "error" for finding in findings):
        return "corrupt"
    codes = {finding.code for finding in findings}
    if "not-checked" in codes:
        return "not-checked"
    if "needs-consolidation" in codes:
        return "needs-consolidation"
    return "ok"


def verify_checkpoint(
    path: str | os.PathLike[str], base: str | os.PathLike[str] | None = None, *, trust_remote_code: bool = False
) -> Report:
    """Check saved weights without loading the model. `base`, a folder or a Hub id, is what they were tuned from."""
    root = Path(path)
    folders = _folders_to_verify(root)
    base_model = None if base is None else BaseModel(os.fspath(base))
    known = VerifyContext(base=base_model, trust_remote_code=trust_remote_code)
    report = Report(str(root))
    for folder in folders:
        check = Verification(folder, known).run()
        report.findings += check.findings
        report.unchecked += [item for item in check.unchecked if item not in report.unchecked]
        report.checkpoints[str(folder)] = check.verdict
    return report


def _folders_to_verify(root: Path) -> list[Path]:
    """Return the checkpoints in `root`, and `root` itself unless it is only a folder of checkpoints."""
    with suppress(PermissionError):  # which the check of the folder reports
        if not root.exists():
            raise FreezeError(f"{root} does not exist. Give a model folder, a checkpoint, or a folder of checkpoints.")
        if root.is_file() and root.suffix not in (".safetensors", ".bin", ".pt", ".pth"):
            raise FreezeError(f"{root} is not a weights file. Give the folder that holds the model.")
        folders = checkpoints_in(root) if root.is_dir() else []
        if not folders or loaded_first(root) or (root / "config.json").exists():
            folders.append(root)
        return folders
    return [root]


class Verification:
    """The check of one folder, or of one file of weights. `run()` fills in the results."""

    def __init__(self, folder: Path, known: VerifyContext) -> None:
        self.path = folder
        self.known = known
        self.scanner = known.scanner or Scanner(with_sums=known.in_run)
        self.findings: list[Finding] = []
        self.unchecked: list[str] = []
        self.tensors: Tensors = {}
        self.groups: list[KeyGroup] = []
        self.digests: Digests = {}

    @property
    def verdict(self) -> str:
        """The verdict on this folder, as `Report.verdict` gives it."""
        return _verdict(self.findings)

    def run(self) -> "Verification":
        """Do the check and return self. A failure of our own code becomes a "not-checked" finding."""
        try:
            self._run()
        except Exception as error:
            self._not_checked(f"{self.path}: {cause(error)}")
        return self

    def misfits_with_config(self) -> list[Finding]:
        """Return the errors in keys and shapes when the save is compared with its config.json.

        Call it after a `run()` that compared with the model in memory, to learn what `hf-freeze verify` would say.
        """
        layout = replace(self.layout, findings=[], unchecked=[])
        checks = WeightChecks(layout, self.tensors, VerifyContext(), whole_folder=True)
        checks.check_structure(checks.expected_from_config())
        return [finding for finding in layout.findings if finding.severity == "error"]

    def _not_checked(self, what: str) -> None:
        """Note that the weights could not be checked, which keeps the verdict from being "ok"."""
        self.unchecked.append(what)
        message = f"The weights were not checked. {what}"
        self.findings.append(Finding("not-checked", "note", message, "", str(self.path)))

    def _run(self) -> None:
        """Read the files, and check any other adapters, the weights, and the digests in hf_freeze.json."""
        known = self.known
        self.whole_folder = self.path.is_dir()
        scanned = self._read_files()
        if self.whole_folder and not known.in_run and holds_no_part_of_a_save(self.folder):
            self.findings.clear()
            self._not_checked("It holds no model, adapter or checkpoint. Give the folder that the run saved to.")
            return
        record = None
        if self.whole_folder:
            self._check_other_adapters()
            if known.is_foreign is None:
                record = self._applicable_record()
        if scanned.readable:
            self._check_weights(record)
        if self.whole_folder and not known.in_run:  # a run checks this of its final save alone
            saved = Saved(self.folder, {key: item.tensor for key, item in self.tensors.items()}, self.layout.is_adapter)
            self.findings += check_serving(saved, known.base.files if known.base else None) if self.tensors else []
        if not known.is_standard:
            self.findings[:] = [finding for finding in self.findings if finding.code != "no-weights"]
        if record is not None:
            # A file that we could read then, and do not understand now, has changed.
            not_understood: Digests = {scanned.name_of(path): {} for path in self.layout.unknown_forms}
            self.findings += check_record(self.folder, record, self.digests | not_understood)
        if self.layout.consolidation:
            self._report_consolidation()
        elif not scanned.readable and self.verdict == "ok" and self.unchecked and not self.layout.is_later_node:
            # No error was found, but the weights were never read, so the verdict must not be "ok".
            self._not_checked(self.unchecked.pop(0))

    def _read_files(self) -> ScannedFolder:
        """Find the folder's files and scan every tensor in them. Set the attributes that the later checks read."""
        is_foreign = self.known.is_foreign or self._foreign_by_record()
        self.layout = survey(self.path, self.known.adapter, is_foreign, self.known.has_weights)
        if not self.known.reads_state:
            self.layout.state.clear()
        self.folder = self.layout.folder
        # Shared with the layout, to which later steps add too.
        self.findings = self.layout.findings
        self.unchecked = self.layout.unchecked
        scanned = ScannedFolder(self.layout, self.scanner)
        self.tensors = scanned.tensors
        self.digests = scanned.digests
        return scanned

    def _foreign_by_record(self) -> Callable[[Path], bool]:
        """Return a test for the state and adapters of another run: those that the record does not list."""
        record = usable_record(self.path) if self.whole_folder else None
        if record is None or not record.digests:
            return lambda _path: False
        subfolders = {name.partition("/")[0] for name in record.digests if "/" in name}
        listed = record.digests.keys() | subfolders

        def is_foreign(path: Path) -> bool:
            """Return whether another run left this file, judging by its absence from the record."""
            name = path.relative_to(self.path).as_posix()
            if path.name.endswith((".json", ".metadata")):
                # The record lists few of these. One is foreign only if it is in a subfolder that is not listed.
                return "/" in name and path.parent.name not in listed
            return name not in listed

        return is_foreign

    def _check_weights(self, record: Record | None) -> None:
        """Check keys, shapes and values, against the model in memory if that applies, or else against config.json."""
        checks = WeightChecks(self.layout, self.tensors, self.known, self.whole_folder)
        # A record has digests only if the save was once verified against the model in memory.
        resumes_verified_save = self.known.in_run and record is not None and bool(record.digests)
        if self.known.is_fresh_save or resumes_verified_save:
            expected = self.known.expected
        else:
            expected = checks.expected_from_config()
        checks.check_structure(expected)
        self.groups = checks.groups
        checks.check_values(expected, record)

    def _check_other_adapters(self) -> None:
        """Verify the adapters in subfolders, and one that lies beside a whole model."""
        inherited = VerifyContext(in_run=self.known.in_run, is_foreign=self.known.is_foreign)
        for folder in adapter_folders(self.layout):
            check = Verification(folder, inherited).run()
            self.findings += check.findings
            for file, digests in check.digests.items():
                self.digests[f"{folder.name}/{file}"] = digests
        model = loaded_first(self.folder)
        adapter = loaded_first(self.folder, adapter=True)
        if model is None or adapter is None or model == adapter:
            return  # the folder does not hold both
        if not self.known.adapter or self.known.in_run:  # and so not again, for the adapter alone
            message = (
                f"{model.name} and {adapter.name} lie side by side. from_pretrained would add the adapter to a model, "
                "even if it has been merged into this one."
            )
            fix = "Move the adapter's files, or the model's, to a folder of their own."
            self.findings.append(Finding("stale-file", "warning", message, fix, str(self.folder)))
        if not self.known.in_run and not self.layout.is_adapter:
            # Calling every file foreign leaves only the adapter's weights to check.
            only_the_adapter = VerifyContext(adapter=True, is_foreign=lambda _path: True)
            self.findings += Verification(self.folder, only_the_adapter).run().findings

    def _applicable_record(self) -> Record | None:
        """Return as much of the folder's record as still applies. Report one that is damaged or stale."""
        path = str(self.folder / RECORD_NAME)
        try:
            record = read_record(self.folder)
        except (Damaged, OSError) as problem:
            message = f"{RECORD_NAME} {problem}, so damage since the save could go unseen."
            self.findings.append(Finding("record", "warning", message, "", path))
            return None
        if record is None:
            return None
        if was_saved_over(self.folder, record, self.digests):
            message = "Another model was saved here after the check, so the weights' digests no longer apply."
            self.findings.append(Finding("record-stale", "warning", message, f"Delete {RECORD_NAME}.", path))
            return Record(digests=state_digests(record.digests))
        # A checkpoint's record is written first, and its state last, so this one may have been interrupted.
        if not record.digests and is_checkpoint_name(self.folder) and not self.layout.state:
            self.layout.require([self.folder / TRAINER_STATE], "Training cannot resume from here.")
        return record

    def _report_consolidation(self) -> None:
        message = "The weights are here only as the engine's shards, which from_pretrained cannot load."
        fix = f"Run: {self.layout.consolidation}"
        self.findings.append(Finding("needs-consolidation", "warning", message, fix, str(self.folder)))
        self.unchecked.append("keys and shapes: they can be checked after consolidation")
