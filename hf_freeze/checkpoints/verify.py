"""The verdict on a saved model, a checkpoint, or a folder of checkpoints."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash
from packaging.version import InvalidVersion, Version
from tqdm import tqdm

from ..findings import Finding, FreezeError
from ..text import some
from ..versions import installed
from . import structure, values
from .base_model import BaseModel, check_against_base
from .layout import GO_BACK, RECORD_NAME, adapter_folders, checkpoints_in, loaded_first, read_weight_file, survey
from .record import HEADER, STATE, Digests, Record, check_record, read_record, was_saved_over
from .scan import Scanned, scan
from .stored import Contents, Damaged, read_json
from .values import StartingWeights

if TYPE_CHECKING:
    from .expected_weights import ExpectedWeights, KeyGroup

_PROGRESS_AFTER_SECONDS = 2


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
        return "needs-consolidation" if any(item.code == "needs-consolidation" for item in self.findings) else "ok"

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "verdict": self.verdict, "findings": [finding.to_dict() for finding in self.findings]}


def verify_checkpoint(
    path: str | os.PathLike[str], base: str | os.PathLike[str] | None = None, *, trust_remote_code: bool = False
) -> Report:
    """Check saved weights without loading the model. `base`, a folder or a Hub id, is what they were tuned from."""
    root = Path(path)
    if not root.exists():
        raise FreezeError(f"{root} does not exist. Give a model folder, a checkpoint, or a folder of checkpoints.")
    if root.is_file() and root.suffix not in (".safetensors", ".bin", ".pt", ".pth"):
        raise FreezeError(f"{root} is not a weights file. Give the folder that holds the model.")
    folders = checkpoints_in(root) if root.is_dir() else []
    if not folders or loaded_first(root) or (root / "config.json").exists():
        folders.append(root)
    base_model = None if base is None else BaseModel(os.fspath(base))
    report = Report(str(root))
    for folder in folders:
        check = Verification(folder).run(base=base_model, trust_remote_code=trust_remote_code)
        report.findings += check.findings
        report.unchecked += [item for item in check.unchecked if item not in report.unchecked]
        report.checkpoints[str(folder)] = check.verdict
    return report


class Verification:
    """One folder. Creating it reads every byte once; `run` then judges what was read."""

    def __init__(self, folder: Path, with_bit_sums: bool = False, adapter: bool = False) -> None:
        self.layout = survey(folder, adapter)
        self.folder = self.layout.folder
        self.whole_folder = folder.is_dir()
        self.findings, self.unchecked = self.layout.findings, self.layout.unchecked
        self.tensors: dict[str, Scanned] = {}
        self.groups: list[KeyGroup] = []
        self.digests: Digests = {}
        self.readable = bool(self.layout.weights)
        paths = [*self.layout.weights, *self.layout.state]
        total = sum(path.stat().st_size for path in paths if os.path.isfile(path))
        bar = tqdm(total=total, unit="B", unit_scale=True, delay=_PROGRESS_AFTER_SECONDS, disable=None, leave=False)
        with bar:
            bar.set_description(f"verifying {folder.name!r}", refresh=False)
            for path in self.layout.weights:
                self._read_weights(path, with_bit_sums, bar.update)
            for path, read in self.layout.state.items():
                self._read_state(path, read, bar.update)
        if (self.folder / "config.json").is_file():
            self.digests["config.json"] = {HEADER: xxhash.xxh3_64_hexdigest((self.folder / "config.json").read_bytes())}

    @property
    def verdict(self) -> str:
        return Report(str(self.folder), self.findings).verdict

    def run(
        self,
        *,
        base: BaseModel | None = None,
        expected: "ExpectedWeights | None" = None,
        start: StartingWeights | None = None,
        trust_remote_code: bool = False,
        live: bool = False,
        is_standard: bool = True,
    ) -> "Verification":
        """During a run (`live`), `expected` is of the model in memory. Only a standard save has all its keys."""
        record = self._record()
        if self.readable:
            expected = expected if live else self._expected_from_config(trust_remote_code)
            self._check_structure(expected, is_standard)
            self._check_values(expected, record, base, start)
        if not is_standard:
            self.findings[:] = [finding for finding in self.findings if finding.code != "no-weights"]
        if record is not None:
            self.findings += check_record(self.folder, record, self.digests)
        if self.layout.consolidation:
            message = "The weights are here only as the engine's shards, which from_pretrained cannot load."
            fix = f"Run: {self.layout.consolidation}"
            self.findings.append(Finding("needs-consolidation", "warning", message, fix, str(self.folder)))
            self.unchecked.append("keys and shapes: they can be checked after consolidation")
        if self.whole_folder:
            self._check_other_adapters(live)
        return self

    def _check_other_adapters(self, live: bool) -> None:
        for folder in adapter_folders(self.folder):
            self.findings += Verification(folder).run(live=live).findings
        model, adapter = loaded_first(self.folder), loaded_first(self.folder, adapter=True)
        if model and adapter and model != adapter and live:
            message = f"{model.name} and {adapter.name} lie side by side, so one is from an earlier save."
            fix = "Move that one away: from_pretrained would load both."
            self.findings.append(Finding("stale-file", "warning", message, fix, str(self.folder)))
        elif model != adapter and not self.layout.is_adapter:
            found = Verification(self.folder, adapter=True).run().findings
            self.findings += [finding for finding in found if finding not in self.findings]

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _scan_file(
        self, path: Path, read: Callable[[], Contents], with_bit_sums: bool, advance: Callable[[int], Any]
    ) -> tuple[Contents, list[Scanned]] | None:
        def scan_all() -> tuple[Contents, list[Scanned]]:
            contents = read()
            scanned = [scan(tensor, with_bit_sums, advance) for tensor in contents.tensors]
            failed = [item.tensor.name for item in scanned if not item.checksum_ok]
            if failed:
                raise Damaged("bad-checksum", f"fails its own checksum in {some(failed)}")
            return contents, scanned

        result = self.layout.attempt(path, scan_all)
        if result is not None:
            self.digests[self._name(path)] = {HEADER: xxhash.xxh3_64_hexdigest(result[0].header)}
        return result

    def _read_weights(self, path: Path, with_bit_sums: bool, advance: Callable[[int], Any]) -> None:
        result = self._scan_file(path, partial(read_weight_file, path), with_bit_sums, advance)
        if result is None:
            self.readable = False
            return
        contents, scanned = result
        self.tensors.update({item.tensor.name: item for item in scanned})
        self.digests[self._name(path)].update({i.tensor.name: i.digest for i in scanned})
        if contents.foreign_code and self.layout.standard_names:
            message = f"Loading {path.name} would run {some(contents.foreign_code)}. It was not run."
            self.layout.error("unsafe-pickle", path, message, "Do not load it. Get the weights as safetensors.")

    def _read_state(self, path: Path, read: Callable[[], Contents], advance: Callable[[int], Any]) -> None:
        result = self._scan_file(path, read, False, advance)
        if result is None:
            return
        everything = "".join(item.digest for item in result[1])
        self.digests[self._name(path)][STATE] = xxhash.xxh3_64_hexdigest(everything.encode())
        # A module's own state may hold a mask of infinities; NaN is never sound.
        bad = [i.tensor.name for i in result[1] if not i.finite and (i.peak != i.peak or "model" not in path.name)]
        if bad:
            # Not every DeepSpeed release clears the padding of its partitions, so sound weights outvote them.
            doubtful = path.parent.name.startswith("global_step") and self.readable
            message = f"{path.name} holds NaN or inf in {some(bad)}. Likely a run that diverged."
            self.findings.append(Finding("non-finite", "warning" if doubtful else "error", message, GO_BACK, str(path)))

    def _record(self) -> Record | None:
        try:
            record = read_record(self.folder) if self.whole_folder else None
        except (Damaged, OSError) as problem:
            message = f"{RECORD_NAME} {problem}, so damage since the save could go unseen."
            self.findings.append(Finding("record", "warning", message, "", str(self.folder / RECORD_NAME)))
            return None
        if record is not None and was_saved_over(self.folder, record, self.digests):
            message = "Another model was saved here after the check, so the weights' digests no longer apply."
            path = str(self.folder / RECORD_NAME)
            self.findings.append(Finding("record-stale", "warning", message, f"Delete {RECORD_NAME}.", path))
            return Record(digests={file: entries for file, entries in record.digests.items() if STATE in entries})
        return record

    def _expected_from_config(self, trust_remote_code: bool) -> "ExpectedWeights | None":
        if self.layout.is_adapter or not self.layout.standard_names or not (self.folder / "config.json").exists():
            reason = "no config.json describes these weights" if self.whole_folder else "give the folder for that"
            self.unchecked.append(f"keys and shapes against a model: {reason}")
            return None
        from ..models.meta import build_on_meta, load_config
        from .expected_weights import ExpectedWeights

        try:
            config = load_config(self.folder, trust_remote_code)
            named = list(config.architectures or ())
            model = build_on_meta(config, trust_remote_code)
            if type(model).__name__ not in named:
                raise FreezeError(f"config.json names {some(named) or 'no architecture'}, not a transformers class.")
            return ExpectedWeights(model)
        except FreezeError as error:
            self.unchecked.append(f"keys and shapes against a model: {error}")
            return None

    def _check_structure(self, expected: "ExpectedWeights | None", is_standard: bool) -> None:
        self.findings += structure.check_keys(self.layout, self.tensors)
        self.findings += structure.check_empty(self.tensors, expected)
        if expected is None or not self.tensors:
            return
        self.groups = expected.groups(self.tensors)
        if expected.is_quantized and not self.layout.is_adapter:
            self.unchecked.append("keys and shapes against a model: the weights are quantized")
        elif is_standard and not expected.is_adapter:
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
        except (Damaged, InvalidVersion):
            return False

    def _check_values(
        self, expected: Any, record: Record | None, base: BaseModel | None, start: StartingWeights | None
    ) -> None:
        before = base.counterparts(self.tensors, expected) if base else {}
        # Zeros that were there at the start, or that passed an earlier verification, are meant.
        may_be_zero = {key for key, scanned in before.items() if scanned.peak == 0}
        may_be_zero.update(key for entries in (record.digests.values() if record else ()) for key in entries)
        if start is not None:
            zero_at_start = {name for name, fingerprint in start.fingerprints.items() if fingerprint.peak == 0}
            may_be_zero.update(key for group in self.groups if group.names[0] in zero_at_start for key in group.keys)
            self.findings += values.check_against_start(start, self.groups, self.tensors)
        weights = {key for group in self.groups for key in group.keys} or None
        self.findings += values.check_values(self.tensors, weights, may_be_zero)
        if base is not None:
            self.findings += check_against_base(self.tensors, before, set(record.frozen_keys) if record else None)
            if record is None:
                self.unchecked.append(f"frozen tensors against the base: no {RECORD_NAME} says which were frozen")
            if absent := [key for key in self.tensors if key not in before]:
                self.unchecked.append(f"against the base, which does not have them: {some(absent)}")
