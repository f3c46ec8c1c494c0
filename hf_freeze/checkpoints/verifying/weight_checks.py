"""The checks of a folder's weights, once they have been read: first their keys and shapes, then their values."""

from typing import TYPE_CHECKING

from packaging.version import InvalidVersion, Version

from ...findings import Finding, FreezeError
from ...text import some
from ...versions import installed
from ..files.folder_layout import Layout
from ..files.folder_survey import RECORD_NAME
from ..files.stored_tensors import Damaged, read_json
from ..records.record import Record
from . import structure_checks, value_checks
from .base_comparison import BaseModel, check_against_base, equals_base
from .structure_checks import Tensors, keys_of
from .verify_context import VerifyContext

if TYPE_CHECKING:
    from ..files.key_map import KeyGroup
    from .expected_weights import ExpectedWeights

_AGAINST_A_MODEL = "keys and shapes against a model"


class WeightChecks:
    """Checks the scanned weights of one folder. Call `check_structure` before `check_values`."""

    def __init__(self, layout: Layout, tensors: Tensors, known: VerifyContext, whole_folder: bool) -> None:
        self.layout = layout
        self.tensors = tensors
        self.known = known
        self.whole_folder = whole_folder  # the user gave the folder, and not one file in it
        self.groups: list[KeyGroup] = []
        # Results go into the layout's lists.
        self.findings: list[Finding] = layout.findings
        self.unchecked: list[str] = layout.unchecked

    def expected_from_config(self) -> "ExpectedWeights | None":
        """Return the weights of the model that config.json describes. If it cannot be built, note why."""
        layout = self.layout
        if layout.is_adapter or not layout.standard_names or not (layout.folder / "config.json").exists():
            reason = "no config.json describes these weights" if self.whole_folder else "give the folder for that"
            self.unchecked.append(f"{_AGAINST_A_MODEL}: {reason}")
            return None
        # These import torch, which the other checks do without.
        from ...models.meta import build_on_meta, load_config
        from .expected_weights import ExpectedWeights

        try:
            config = load_config(layout.folder, self.known.trust_remote_code)
            named = list(config.architectures or ())
            model = build_on_meta(config, self.known.trust_remote_code)
            if type(model).__name__ not in named:
                raise FreezeError(f"config.json names {some(named) or 'no architecture'}, not a transformers class.")
            return ExpectedWeights(model)
        except FreezeError as error:
            self.unchecked.append(f"{_AGAINST_A_MODEL}: {error}")
            return None

    def check_structure(self, expected: "ExpectedWeights | None") -> None:
        """Check the keys and shapes, and group the keys by the weights that they fill."""
        layout, tensors = self.layout, self.tensors
        self.findings += structure_checks.check_keys(layout, tensors)
        self.findings += structure_checks.check_empty(tensors, expected)
        if self.whole_folder and layout.standard_names and not layout.is_adapter:
            self.findings += structure_checks.check_quantization(layout.folder, tensors)
        if expected is None or not tensors:
            return
        self.groups = expected.groups(tensors)
        is_quantized = expected.is_quantized or structure_checks.packed_keys(tensors)
        if is_quantized and not layout.is_adapter:
            self.unchecked.append(f"{_AGAINST_A_MODEL}: the weights are quantized")
        elif self.known.is_standard and not expected.is_adapter:
            misfits = list(structure_checks.check_against(expected, self.groups, tensors))
            has_missing_keys = any(finding.code == "missing-keys" for finding in misfits)
            if has_missing_keys and self._saved_by_newer_transformers():
                self.unchecked.append(f"{_AGAINST_A_MODEL}: they follow a newer transformers than this one")
            else:
                self.findings += misfits
            self.findings += structure_checks.check_tokenizer(layout.folder, expected)

    def _saved_by_newer_transformers(self) -> bool:
        """Return whether config.json names a later major version than the one installed."""
        try:
            config = read_json(self.layout.folder / "config.json")
            saved_by = Version(str(config.get("transformers_version")))
            running = Version(str(installed("transformers")))
        except (Damaged, InvalidVersion, OSError):
            return False
        return bool(saved_by.major > running.major)

    def check_values(self, expected: "ExpectedWeights | None", record: Record | None) -> None:
        """Check the values by themselves, and against whatever is known to compare them with.

        That may be the model in memory, the weights at the start of training, and the base model.
        """
        known, tensors = self.known, self.tensors
        in_base = known.base.counterparts(tensors, expected) if known.base else {}
        keys_as_recorded = self._keys_as_recorded(record)
        # The keys whose zeros, NaN or inf are no sign of damage.
        meant = keys_as_recorded | self._keys_with_explained_peaks(in_base)
        if known.is_standard:
            self.findings += value_checks.check_against_memory(known.now, self.groups, tensors)
        if known.start is not None:
            self.findings += value_checks.check_against_start(known.start, self.groups, tensors)

        parameter_keys = set(keys_of(self.groups)) or None  # None if the model is not known
        self.findings += value_checks.check_values(tensors, parameter_keys, meant, self._keys_that_may_be_off(expected))

        # The keys whose values a model in memory is known to have had.
        vouched = set(tensors) if known.is_fresh_save else keys_as_recorded
        not_in_base = {key: scanned for key, scanned in tensors.items() if key not in in_base}
        self.findings += value_checks.check_magnitudes(not_in_base, parameter_keys, vouched)
        if self.layout.is_adapter and known.is_standard:
            self.findings += structure_checks.check_adapter_keys(tensors, vouched)
        if known.base is not None:
            self._check_against_base(known.base, in_base, expected, record, keys_as_recorded)

    def _keys_as_recorded(self, record: Record | None) -> set[str]:
        """Return the keys whose digests are still those in the record."""
        if record is None:
            return set()
        recorded: set[tuple[str, str]] = set()
        for digests in record.digests.values():
            recorded.update(digests.items())
        return {key for key, scanned in self.tensors.items() if (key, scanned.digest) in recorded}

    def _keys_with_explained_peaks(self, in_base: Tensors) -> set[str]:
        """Return the keys whose zeros, NaN or inf, if they have any, the base model or the run has too."""
        # Compared as text, so that NaN equals NaN.
        keys = {key for key, base in in_base.items() if str(base.peak) == str(self.tensors[key].peak)}
        at_start = self.known.start.fingerprints if self.known.start else {}
        keys.update(value_checks.meant_in_run(at_start, self.known.now, self.groups, self.tensors))
        return keys

    def _keys_that_may_be_off(self, expected: "ExpectedWeights | None") -> set[str]:
        """Return the keys that someone may have zeroed to switch a block off: any, if the model is not known."""
        if expected is None or not self.groups:
            return set(self.tensors)
        keys = set()
        for group in self.groups:
            has_zero_tensor = any(self.tensors[key].peak == 0 for key in group.keys)
            if has_zero_tensor and expected.ends_a_block(group.names[0]):
                keys.update(group.keys)
        return keys

    def _check_against_base(
        self,
        base: BaseModel,
        in_base: Tensors,
        expected: "ExpectedWeights | None",
        record: Record | None,
        keys_as_recorded: set[str],
    ) -> None:
        """Report tensors of the base model that the save lacks, and values that differ from it as they should not.

        `in_base`: the base model's tensor for each saved key that has one.
        `keys_as_recorded`: the keys whose digests still match the record, and so were not damaged on disk.
        """
        if self.whole_folder and not self.layout.is_adapter:
            self.findings += base.check_for_losses(self.tensors, expected)
        if self.whole_folder and not self.layout.folder.samefile(base.files.folder):
            self.findings += equals_base(self.tensors, in_base, self.layout.is_adapter)
        frozen_keys = set(record.frozen_keys) if record else None
        self.findings += check_against_base(self.tensors, in_base, frozen_keys, vouched=keys_as_recorded)
        if record is None:
            self.unchecked.append(f"frozen tensors against the base: no {RECORD_NAME} says which were frozen")
        absent = [key for key in self.tensors if key not in in_base]
        if absent:
            self.unchecked.append(f"against the base, which does not have them: {some(absent)}")
