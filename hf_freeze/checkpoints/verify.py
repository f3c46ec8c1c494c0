"""The verdict on a saved model, a checkpoint, or a folder of checkpoints."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.version import InvalidVersion, Version

from ..findings import Finding, FreezeError
from ..text import cause, some
from ..versions import installed
from . import structure, values
from .base_model import BaseModel, check_against_base
from .layout import (
    RECORD_NAME,
    TRAINER_STATE,
    adapter_folders,
    checkpoints_in,
    is_checkpoint_name,
    loaded_first,
    require,
    survey,
)
from .reading import ScannedFolder
from .record import STATE, Digests, Record, check_record, read_record, usable_record, was_saved_over
from .scanner import Scanner
from .stored import Damaged, read_json

if TYPE_CHECKING:
    from .expected_weights import ExpectedWeights, KeyGroup


@dataclass
class Report:
    path: str
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    checkpoints: dict[str, str] = field(default_factory=dict)  # the verdict on each folder that was looked at

    @property
    def verdict(self) -> str:
        if any(finding.severity == "error" for finding in self.findings):
            return "corrupt"
        codes = {finding.code for finding in self.findings}
        return next((code for code in ("not-checked", "needs-consolidation") if code in codes), "ok")

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "verdict": self.verdict, "findings": [finding.to_dict() for finding in self.findings]}


def verify_checkpoint(
    path: str | os.PathLike[str], base: str | os.PathLike[str] | None = None, *, trust_remote_code: bool = False
) -> Report:
    """Check saved weights without loading the model. `base`, a folder or a Hub id, is what they were tuned from."""
    root = Path(path)
    report, folders = Report(str(root)), [root]
    with suppress(PermissionError):  # which the check of the folder reports
        if not root.exists():
            raise FreezeError(f"{root} does not exist. Give a model folder, a checkpoint, or a folder of checkpoints.")
        if root.is_file() and root.suffix not in (".safetensors", ".bin", ".pt", ".pth"):
            raise FreezeError(f"{root} is not a weights file. Give the folder that holds the model.")
        if root.is_dir() and (inside := checkpoints_in(root)):
            folders = inside + [root] * bool(loaded_first(root) or (root / "config.json").exists())
    known = Known(base=None if base is None else BaseModel(os.fspath(base)), trust_remote_code=trust_remote_code)
    for folder in folders:
        check = Verification(folder, known).run()
        report.findings += check.findings
        report.unchecked += [item for item in check.unchecked if item not in report.unchecked]
        report.checkpoints[str(folder)] = check.verdict
    return report


@dataclass(frozen=True)
class Known:
    """What is known of a folder, beyond what is in it."""

    base: BaseModel | None = None
    trust_remote_code: bool = False
    in_run: bool = False  # a run has just saved it, or is about to resume from it
    adapter: bool = False  # an adapter is meant, if a model lies there too
    is_standard: bool = True  # it is to hold every weight, as transformers or PEFT names them
    has_weights: bool = True  # or else any that lie there are another save's
    is_foreign: Callable[[Path], bool] | None = (
        None  # which files this save did not write; by default, the record tells
    )
    expected: "ExpectedWeights | None" = None  # of the model in memory; by default, config.json tells
    now: values.Fingerprints = field(default_factory=dict)  # likewise
    start: values.StartingWeights | None = None
    scanner: Scanner | None = None  # which may have read some of it already


class Verification:
    """The judging of one folder."""

    def __init__(self, folder: Path, known: Known) -> None:
        self.path, self.known = folder, known
        self.findings: list[Finding] = []
        self.unchecked: list[str] = []
        self.tensors: structure.Tensors = {}
        self.groups: list[KeyGroup] = []
        self.digests: Digests = {}
        self.scanner = known.scanner or Scanner(with_sums=known.in_run)

    @property
    def verdict(self) -> str:
        return Report(str(self.path), self.findings).verdict

    def run(self) -> "Verification":
        try:
            self._run()
        except Exception as error:
            self._not_checked(f"{self.path}: {cause(error)}")
        return self

    def _not_checked(self, what: str) -> None:
        self.unchecked.append(what)
        self.findings.append(
            Finding("not-checked", "note", f"The weights were not checked. {what}", "", str(self.path))
        )

    def _run(self) -> None:
        known, self.whole_folder = self.known, self.path.is_dir()
        self.layout = layout = survey(
            self.path, known.adapter, known.is_foreign or self._unrecorded(), known.has_weights
        )
        self.folder, self.findings, self.unchecked = layout.folder, layout.findings, layout.unchecked
        scanned = ScannedFolder(layout, self.scanner)
        self.tensors, self.digests = scanned.tensors, scanned.digests
        if self.whole_folder:
            self._check_other_adapters()
        record = self._record() if self.whole_folder and not known.is_foreign else None
        if scanned.readable:
            # Digests that match say that it is as it was when the model in memory vouched for it.
            is_vouched = known.in_run and (known.is_foreign or (record and record.digests))
            expected = known.expected if is_vouched else self._expected_from_config()
            self._check_structure(expected)
            self._check_values(expected, record)
        if not known.is_standard:
            self.findings[:] = [finding for finding in self.findings if finding.code != "no-weights"]
        if record is not None:
            # A file that we could read then, and do not understand now, has changed.
            changed: Digests = {name: {} for name in map(scanned.name_of, layout.unknown_forms)}
            self.findings += check_record(self.folder, record, self.digests | changed)
        if layout.consolidation:
            message = "The weights are here only as the engine's shards, which from_pretrained cannot load."
            fix = f"Run: {layout.consolidation}"
            self.findings.append(Finding("needs-consolidation", "warning", message, fix, str(self.folder)))
            self.unchecked.append("keys and shapes: they can be checked after consolidation")
        elif not scanned.readable and self.verdict == "ok" and self.unchecked and not layout.is_later_node:
            self._not_checked(self.unchecked.pop(0))

    def _unrecorded(self) -> Callable[[Path], bool]:
        """State and adapters that the record does not list were another run's."""
        record = usable_record(self.path) if self.whole_folder else None
        listed = set(record.digests) if record else set()
        listed |= {name.partition("/")[0] for name in listed if "/" in name}

        def is_foreign(path: Path) -> bool:
            name = path.relative_to(self.path).as_posix()
            if path.name.endswith((".json", ".metadata")):
                return bool(listed) and "/" in name and path.parent.name not in listed
            return bool(listed) and name not in listed

        return is_foreign

    def _check_other_adapters(self) -> None:
        inner = Known(in_run=self.known.in_run, is_foreign=self.known.is_foreign)
        for folder in adapter_folders(self.layout):
            check = Verification(folder, inner).run()
            self.findings += check.findings
            self.digests |= {f"{folder.name}/{file}": digests for file, digests in check.digests.items()}
        model, adapter = loaded_first(self.folder), loaded_first(self.folder, adapter=True)
        if model and adapter and model != adapter and self.known.in_run:
            message = f"{model.name} and {adapter.name} lie side by side, so one is from an earlier save."
            fix = "Move that one away: from_pretrained would load both."
            self.findings.append(Finding("stale-file", "warning", message, fix, str(self.folder)))
        elif model != adapter and not self.layout.is_adapter:
            self.findings += Verification(self.folder, Known(adapter=True, is_foreign=lambda _: True)).run().findings

    def _record(self) -> Record | None:
        try:
            record = read_record(self.folder)
        except (Damaged, OSError) as problem:
            message = f"{RECORD_NAME} {problem}, so damage since the save could go unseen."
            self.findings.append(Finding("record", "warning", message, "", str(self.folder / RECORD_NAME)))
            return None
        if record is not None and was_saved_over(self.folder, record, self.digests):
            message = "Another model was saved here after the check, so the weights' digests no longer apply."
            path = str(self.folder / RECORD_NAME)
            self.findings.append(Finding("record-stale", "warning", message, f"Delete {RECORD_NAME}.", path))
            return Record(digests={file: entries for file, entries in record.digests.items() if STATE in entries})
        # A checkpoint's record is written first, and its state last.
        if record and not record.digests and is_checkpoint_name(self.folder) and not self.layout.state:
            require(self.layout, [self.folder / TRAINER_STATE], "Training cannot resume from here.")
        return record

    def _expected_from_config(self) -> "ExpectedWeights | None":
        if self.layout.is_adapter or not self.layout.standard_names or not (self.folder / "config.json").exists():
            reason = "no config.json describes these weights" if self.whole_folder else "give the folder for that"
            self.unchecked.append(f"keys and shapes against a model: {reason}")
            return None
        from ..models.meta import build_on_meta, load_config
        from .expected_weights import ExpectedWeights

        try:
            config = load_config(self.folder, self.known.trust_remote_code)
            named = list(config.architectures or ())
            model = build_on_meta(config, self.known.trust_remote_code)
            if type(model).__name__ not in named:
                raise FreezeError(f"config.json names {some(named) or 'no architecture'}, not a transformers class.")
            return ExpectedWeights(model)
        except FreezeError as error:
            self.unchecked.append(f"keys and shapes against a model: {error}")
            return None

    def misfits_with_config(self) -> list[Finding]:
        """For a save that was held against the model in memory: the errors that the command would find in it."""
        other = Verification(self.path, Known())
        other.layout, other.folder, other.tensors, other.whole_folder = self.layout, self.folder, self.tensors, True
        other._check_structure(other._expected_from_config())
        return [finding for finding in other.findings if finding.severity == "error"]

    def _check_structure(self, expected: "ExpectedWeights | None") -> None:
        self.findings += structure.check_keys(self.layout, self.tensors)
        self.findings += structure.check_empty(self.tensors, expected)
        if self.whole_folder and self.layout.standard_names and not self.layout.is_adapter:
            self.findings += structure.check_quantization(self.folder, self.tensors)
        if expected is None or not self.tensors:
            return
        self.groups = expected.groups(self.tensors)
        if (expected.is_quantized or structure.packed_keys(self.tensors)) and not self.layout.is_adapter:
            self.unchecked.append("keys and shapes against a model: the weights are quantized")
        elif self.known.is_standard and not expected.is_adapter:
            found = list(structure.check_against(expected, self.groups, self.tensors))
            if any(finding.code == "missing-keys" for finding in found) and self._from_a_newer_transformers():
                self.unchecked.append("keys and shapes against a model: they follow a newer transformers than this one")
            else:
                self.findings += found
            self.findings += structure.check_tokenizer(self.folder, expected)

    def _from_a_newer_transformers(self) -> bool:
        try:
            saved_by = Version(str(read_json(self.folder / "config.json").get("transformers_version")))
            return bool(saved_by.major > Version(str(installed("transformers"))).major)
        except (Damaged, InvalidVersion, OSError):
            return False

    def _check_values(self, expected: "ExpectedWeights | None", record: Record | None) -> None:
        base, start, now, tensors = self.known.base, self.known.start, self.known.now, self.tensors
        before = base.counterparts(tensors, expected) if base else {}
        recorded = {item for entries in (record.digests.values() if record else ()) for item in entries.items()}
        vouched = {key for key, scanned in tensors.items() if (key, scanned.digest) in recorded}
        meant = vouched | {key for key, scanned in before.items() if str(scanned.peak) == str(tensors[key].peak)}
        meant.update(values.meant_in_run(start.fingerprints if start else {}, now, self.groups, tensors))
        if self.known.is_standard:
            self.findings += values.check_against_memory(now, self.groups, tensors)
        if start is not None:
            self.findings += values.check_against_start(start, self.groups, tensors)
        zero = (group for group in self.groups if any(tensors[key].peak == 0 for key in group.keys))
        may_be_off = {key for g in zero if expected and expected.ends_a_block(g.names[0]) for key in g.keys}
        weights = {key for group in self.groups for key in group.keys} or None
        self.findings += values.check_values(tensors, weights, meant, may_be_off if weights else tensors)
        in_memory = tensors if self.known.in_run and self.known.is_foreign else vouched
        unknown = {key: item for key, item in tensors.items() if key not in before}
        self.findings += values.check_magnitudes(unknown, weights, in_memory)
        if self.layout.is_adapter and self.known.is_standard:
            self.findings += structure.check_adapter_keys(tensors, in_memory)
        if base is not None and not self.layout.is_adapter and self.whole_folder:
            self.findings += base.check_for_losses(tensors, expected)
        if base is not None:
            self.findings += check_against_base(tensors, before, set(record.frozen_keys) if record else None, vouched)
            if record is None:
                self.unchecked.append(f"frozen tensors against the base: no {RECORD_NAME} says which were frozen")
            if absent := [key for key in tensors if key not in before]:
                self.unchecked.append(f"against the base, which does not have them: {some(absent)}")
