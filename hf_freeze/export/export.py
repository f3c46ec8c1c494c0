"""One export, from choosing the checkpoint to naming the verified folder."""

import json
import shutil
from pathlib import Path
from typing import Any

from ..checkpoints.layout import is_checkpoint_name, loaded_first
from ..checkpoints.record import Digests, Record, usable_record
from ..checkpoints.verify import Verification, VerifyContext
from ..findings import Finding, FreezeError
from ..models.adapters import ADAPTER_CONFIG, ADAPTER_FILES
from ..text import cause, some
from . import bases, side_files
from .adapter_model import AdapterModel, fitted_adapter
from .adapter_settings import read_adapter_config
from .base_choice import BaseChoice
from .card import Facts, is_causal, write_card
from .changes import changes_of
from .choosing import Chosen, choose
from .comparing import Values, values_of
from .consolidation import consolidate, shards_bytes
from .destination import Destination
from .model_files import ModelFiles, stored_tensors
from .movement import Movement, part_of
from .request import Report, Request
from .tensor_files import FLOATS, Piece, main_dtype, write_files, write_model
from .whole_model import WholeModel, check_is_complete, from_adapter, from_checkpoint, measure_merged


def export(request: Request) -> Report:
    """Write the export, or raise FreezeError and leave nothing."""
    report = Report(str(request.out))
    try:
        destination = Destination(request.out)
        chosen = choose(request.checkpoint, request.trust_remote_code, report.findings)
        report.checkpoint, report.reason = str(chosen.folder), chosen.reason
        with destination.working():
            _Export(request, chosen, destination, report).write()
            destination.finish()
    except OSError as error:
        raise FreezeError(f"The export to {request.out} failed, and nothing was kept ({cause(error)}).") from error
    return report


class _Export:
    """Writes one chosen checkpoint into a destination's working folder, and verifies it."""

    def __init__(self, request: Request, chosen: Chosen, destination: Destination, report: Report) -> None:
        self.request, self.chosen, self.destination, self.report = request, chosen, destination, report
        self.target = destination.files
        self.findings = report.findings
        self.record = usable_record(chosen.folder)
        self.frozen = set(self.record.frozen) if self.record else set()
        self.movement = Movement()
        self.base = BaseChoice(request, self.record, self.findings)
        # These are for the card.
        self.model_class = ""
        self.lora_settings: dict[str, Any] = {}
        self.trained: list[str] = []
        self.vocabulary_size: int | None = None

    def write(self) -> None:
        """Write the weights, then the other files, and verify them all."""
        weights = self._plain_weights()
        first_file = loaded_first(weights)
        if first_file and first_file.name in ADAPTER_FILES:
            record = self._write_from_adapter(weights)
        else:
            record = self._write_from_model(weights)

        self.findings += side_files.copy_tokenizer(self.target, self._homes(with_base=True))
        if not self.request.changes_only:
            self.findings += side_files.mend_generation_config(self.target)
        self.report.base, self.report.moved = self.base.name, self.movement.by_part()
        self.findings += self.movement.findings()
        self.findings += write_card(self.target, self._homes(with_base=False), self._facts())
        self._verify(record)

    def _homes(self, with_base: bool) -> list[Path]:
        """Return the folders in which to look for the files beside the weights, in order."""
        homes = [self.chosen.folder]
        if is_checkpoint_name(self.chosen.folder):
            homes.append(self.chosen.folder.parent)  # a run saves its tokenizer, and a user their card, there too
        return [*homes, self.base.files.folder] if self.base.files and with_base else homes

    def _plain_weights(self) -> Path:
        """Return a folder with the weights in plain files, joining an engine's shards if need be."""
        if not self.chosen.is_in_shards:
            return self.chosen.folder
        self.destination.check_room(2 * shards_bytes(self.chosen.folder))
        consolidate(self.chosen.folder, self.destination.scratch, self.request.trust_remote_code)
        return self.destination.scratch

    # From a whole model

    def _write_from_model(self, weights: Path) -> Record:
        request = self.request
        has_config = (self.chosen.folder / "config.json").exists()
        # Changes are found by comparing with the base, and shards may lack a config or the frozen weights.
        self.base.open_for_model(is_needed=request.changes_only or not has_config)
        if self.chosen.is_in_shards:
            config_home = self.base.files.folder if self.base.files and not has_config else self.chosen.folder
            shutil.copyfile(config_home / "config.json", weights / "config.json")
        tuned = ModelFiles(weights, request.trust_remote_code)
        self.model_class = type(tuned.skeleton).__name__
        if self.frozen:
            self.trained = [name for name, _ in tuned.skeleton.named_parameters() if name not in self.frozen]
        self.base.check_against(tuned, is_needed=request.changes_only or self.chosen.is_in_shards)
        if self.chosen.is_in_shards:
            check_is_complete(tuned, self.base.files, self.frozen if self.record else None)

        if request.changes_only:
            return self._write_changes(tuned)
        if tuned.is_packed and request.dtype:
            raise FreezeError(f"The checkpoint is quantized by {tuned.quantizer}, so --dtype cannot apply.")
        whole = from_checkpoint(tuned, self.base.files, self.frozen, request.dtype, self.movement)
        return self._write_whole(whole, config_home=tuned)

    def _write_changes(self, tuned: ModelFiles) -> Record:
        base = self.base.files
        assert base is not None
        changes = changes_of(tuned, base, self.request.dtype, self.movement)
        self.vocabulary_size, self.trained = changes.vocabulary_size, []
        digests = self._write_adapter(changes.pieces)
        changes.config.base_model_name_or_path = self.base.name_for_sharing
        changes.config.task_type = "CAUSAL_LM" if is_causal(self.model_class) else None
        changes.config.save_pretrained(str(self.target))
        side_files.copy_generation_config(self.target, self._homes(with_base=False))
        return Record(digests=digests, base={"samples": bases.samples_of(base, changes.unchanged)})

    # From an adapter

    def _write_from_adapter(self, weights: Path) -> Record:
        settings = read_adapter_config(self.chosen.folder)
        adapter = fitted_adapter(weights, settings, self.base.open_for_adapter(settings))
        base = adapter.base
        self.base.check_samples(base)
        self.model_class = type(base.skeleton).__name__
        self.lora_settings = settings
        if self.request.changes_only:
            return self._copy_adapter(weights, settings, adapter, base)
        if self.base.recorded.get("is_quantized"):
            message = (
                "The adapter was trained on a quantized base, and is merged into the unquantized one. That is usual, "
                "but the result is not quite the model that trained: evaluate it again."
            )
            self.findings.append(Finding("quantized-base", "note", message))
        record = self._write_whole(from_adapter(adapter, base, self.request.dtype, self.movement), config_home=base)
        merged = ModelFiles(self.target, self.request.trust_remote_code, auto_class=base.auto_class)
        measure_merged(adapter, base, merged, self.movement)
        if not self.movement.by_part():
            message = "The merge changed nothing that was measured, so the export seems to equal its base."
            self.findings.append(Finding("equals-base", "warning", message, "Give the adapter that trained."))
        return record

    def _copy_adapter(self, weights: Path, settings: dict[str, Any], adapter: AdapterModel, base: ModelFiles) -> Record:
        """Write an adapter as it is, since it holds only changes already."""
        pieces = []
        for key, stored in stored_tensors(weights, adapter=True).items():
            dtype = self.request.dtype if self.request.dtype and stored.dtype in FLOATS else stored.dtype
            pieces.append(Piece(key, dtype, stored.shape, stored))
        digests = self._write_adapter(pieces)
        shared = settings | {"base_model_name_or_path": self.base.name_for_sharing}
        (self.target / ADAPTER_CONFIG).write_text(json.dumps(shared, indent=2) + "\n")
        side_files.copy_generation_config(self.target, self._homes(with_base=False))
        self.vocabulary_size = adapter.vocabulary_size
        for name in adapter.changed:
            self.movement.add(name, Values(adapter.read(name, FLOATS["F32"])), values_of(base, name))
        return Record(digests=digests, base={key: self.base.recorded.get(key) for key in ("samples", "is_quantized")})

    # Writing

    def _write_adapter(self, pieces: list[Piece]) -> Digests:
        self.destination.check_room(sum(piece.n_bytes for piece in pieces))
        return write_files(self.target, {ADAPTER_FILES[0]: pieces})

    def _write_whole(self, whole: WholeModel, config_home: ModelFiles) -> Record:
        self.destination.check_room(sum(piece.n_bytes for piece in whole.pieces))
        self.findings += whole.findings
        digests = write_model(self.target, whole.pieces)
        changes = dict(whole.config_changes)
        if not config_home.is_packed:
            dtype = main_dtype((piece.dtype, piece.shape) for piece in whole.pieces)
            changes["dtype"] = str(FLOATS[dtype]).removeprefix("torch.")
        side_files.write_config(self.target, config_home.folder, changes, keeps_quantization=config_home.is_packed)
        side_files.copy_model_files(self.target, self._homes(with_base=True))
        return Record(frozen_keys=whole.unchanged_keys, digests=digests)

    def _facts(self) -> Facts:
        return Facts(
            name=self.request.out.resolve().name,
            model_class=self.model_class,
            base_id=self.base.hub_id,
            is_adapter=self.request.changes_only,
            vocabulary_size=self.vocabulary_size,
            lora=self.lora_settings,
            trained_parts=list(self.report.moved or dict.fromkeys(map(part_of, self.trained))),
            state=self.chosen.state,
        )

    def _verify(self, record: Record) -> None:
        """Read all that was written. It has to be what was meant, fit its config, and hold no new NaN or inf."""
        record.write(self.target)
        check = Verification(self.target, VerifyContext(trust_remote_code=self.request.trust_remote_code)).run()
        problems = [item.message for item in check.findings if item.severity == "error" or item.code == "not-checked"]
        unchanged = set(record.frozen_keys)
        broken = [key for key, scanned in check.tensors.items() if not scanned.finite and key not in unchanged]
        is_plain_copy = not (self.base.files or self.request.dtype)  # whose values were verified as they were chosen
        if broken and not is_plain_copy:
            fix = " If float16 overflowed, give --dtype bfloat16."
            has_float16 = any(check.tensors[key].tensor.dtype == "F16" for key in broken)
            problems.append(f"{some(broken)} came out with NaN or inf.{fix if has_float16 else ''}")
        if usable_record(self.target) is None:
            problems.append("Its record could not be written.")
        if problems:
            raise FreezeError(f"The export did not verify, and nothing was kept. {' '.join(problems)}")
