"""Resuming from a sound checkpoint, with the same frozen set, and with all of its weights."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoints.layout import TRAINER_STATE, checkpoints_in, is_optional_for_resume
from ..checkpoints.record import Record, usable_record
from ..checkpoints.restore import has_keys_under_other_names, restore_weights
from ..checkpoints.slim import is_slim
from ..checkpoints.values import matches
from ..checkpoints.verify import Known, Verification
from ..engines import ranks
from ..findings import Finding, FreezeError, tell
from ..models.adapters import has_adapters
from ..models.tree import frozen_names, parameters_by_name
from ..text import cause, some
from .managed import ManagedTrainer
from .saves import set_aside_together


class Resume:
    def __init__(self, trainer: ManagedTrainer) -> None:
        self.trainer = trainer
        self.folder: Path | None = None
        self.record: Record | None = None
        self.choice: tuple[int, int] | None = None  # the N and the spacing of the run that saved it
        self.verified: Verification | None = None

    @ranks.failing_together()
    def choose(self, given: Any) -> Any:
        """What to pass to Trainer in place of the user's resume_from_checkpoint."""
        # From a command line it arrives as a word.
        if given is True or (given in ("True", "true") and not os.path.isdir(given)):
            given, self.folder = True, self._newest_sound()
        elif isinstance(given, (str, os.PathLike)) and ranks.on_any(os.path.isdir(given)):
            self.folder = Path(given)
            heading = f"Cannot resume from {given}. resume_from_checkpoint=True takes the newest sound one."
            tell(*self._errors_in(self.folder), heading=heading, stop=self.trainer.stops_on_damage)
        if self.folder is None:
            return given
        self.record = ranks.gather(usable_record(self.folder) if ranks.rank() == 0 else None)[0]
        if self.record and self.record.frozen_layers is not None:
            self.choice = self.record.frozen_layers, self.record.train_every
        return str(self.folder)

    def _newest_sound(self) -> Path | None:
        skipped: dict[Path, list[Finding]] = {}
        for folder in ranks.gather(checkpoints_in(Path(self.trainer.args.output_dir)))[0][::-1]:
            if errors := self._errors_in(folder):
                skipped[folder] = errors
                continue
            if ranks.on_any(self.trainer.args.should_save and not _has_state(folder)):
                tell(f"{folder.name} holds a model, and no training state to resume from")
                continue
            for unsound, reasons in skipped.items():
                # Out of the way, or rotation would keep it in place of a sound one and a later save would mix with it.
                message = f"Skipped {unsound.name}: {reasons[0].message} {set_aside_together(self.trainer, unsound)}."
                tell(Finding("skipped-checkpoint", "warning", f"{message} Resuming from {folder.name}."))
            return folder
        reasons = [errors[0] for errors in skipped.values()]
        tell(*reasons, heading=f"No checkpoint in {self.trainer.args.output_dir} is sound, so none is resumed.")
        return None

    def _errors_in(self, folder: Path) -> list[Finding]:
        """Those that would spoil a resume."""
        trainer = self.trainer

        def verify() -> list[Finding]:
            if not trainer.verifying or not trainer.args.should_save:
                return []
            known = Known(in_run=True, adapter=has_adapters(trainer.model), is_standard=trainer.saves_every_weight)
            self.verified = Verification(folder, known).run()
            return [item for item in self.verified.findings if item.severity == "error" or item.code == "not-checked"]

        findings = ranks.pooled(ranks.run_without_timeout(verify))
        errors = [finding for finding in findings if finding.severity == "error" and not _resumes_despite(finding)]
        if not errors:
            fix = "The run resumes all the same, as it would without hf_freeze."
            tell(
                *(replace(item, severity="warning", fix=fix) if item.severity == "error" else item for item in findings)
            )
        return errors

    def before_engine(self) -> None:
        trainer, frozen = self.trainer, set(frozen_names(self.trainer.model))
        if self.folder is None or not trainer.engine.resumes_by_itself:
            return
        if self.record is not None and set(self.record.frozen) != frozen:
            raise self._another_frozen_set()
        # An engine's own files leave out frozen adapters, and in a slim checkpoint all frozen weights.
        left_out = is_slim(self.folder) or has_adapters(trainer.model)
        if frozen and not trainer.history.engine_built and not ranks.on_any(not left_out):
            restore_weights(trainer.model, trainer.expected_weights(), self.folder, frozen)

    def _another_frozen_set(self) -> FreezeError:
        now, then = set(frozen_names(self.trainer.model)), set(self.record.frozen if self.record else ())
        differences = (
            f"Frozen only then: {some(sorted(then - now)) or 'none'}. Only now: {some(sorted(now - then)) or 'none'}."
        )
        if now == then:
            differences = (
                "The same weights are frozen, so the model has others that train, as with or without untie_head."
            )
        n, train_every = self.choice or (None, 1)
        spacing = f", and train_every {train_every}" if train_every > 1 else ""
        layers = "" if n is None else f" (freeze_top_layers was {n}{spacing})"
        return FreezeError(
            f"{self.folder} was saved with another frozen set, so its optimizer state belongs to other weights. "
            f"{differences} Resume with the same options{layers}, or start a new run from it with from_pretrained()."
        )

    @property
    def thawed_earlier(self) -> set[str]:
        """What trained when the checkpoint was saved, and is frozen now or was to be."""
        selection = self.trainer.history.selection
        frozen = {*frozen_names(self.trainer.model), *(selection.requested if selection else ())}
        return frozen.difference(self.record.frozen) if self.record else set()

    @ranks.failing_together()
    def restore_renamed(self, folder: str) -> None:
        """Load the keys that are stored under another name, such as Mixtral's experts. Trainer skips those."""
        engine, model, path = self.trainer.engine, self.trainer.model, Path(folder)
        if engine.resumes_by_itself or has_adapters(model):
            return
        try:
            if not has_keys_under_other_names(model, path):
                return
            restored = restore_weights(model, self.trainer.expected_weights(), path)
        except Exception as error:
            raise FreezeError(
                f"Only part of {folder} could be loaded ({cause(error)}), so the model in memory is a mixture: do not "
                "save it. The checkpoint is unchanged. Load it with from_pretrained()."
            ) from error
        if restored:
            tell(f"restored {restored} tensors of {path.name} that Trainer missed, being under other names")

    def load_best(self, load: Callable[[], None]) -> None:
        load()
        self.restore_renamed(self.trainer.state.best_model_checkpoint)

    def load_engine(self, load: Callable[..., None], wrapped: Any, folder: str, *args: Any, **kwargs: Any) -> None:
        as_usual = partial(load, wrapped, folder, *args, **kwargs)
        if ranks.on_any(is_slim(Path(folder))):
            return self.trainer.engine.load_slim(wrapped, Path(folder), as_usual)
        return as_usual()

    def load_optimizer(self, load: Callable[..., None], folder: str | None) -> None:
        """Its state goes by position, so it must hold the weights that it held then, whichever of them train now."""
        trainer, optimizer = self.trainer, self.trainer.optimizer
        if folder is None:
            return load(folder)
        trainer.engine.before_optimizer_load(optimizer)
        while True:
            try:
                load(folder)
                break
            except ValueError as error:
                if "parameter group" not in str(error):
                    raise
                if not trainer.history.pruned.restore(optimizer):
                    raise self._another_frozen_set() from error
        if self.record and not trainer.engine.resumes_by_itself and optimizer.state:
            weights, held = parameters_by_name(trainer.model), {w for g in optimizer.param_groups for w in g["params"]}
            if any(weights[name] not in held for name in self.thawed_earlier):
                raise self._another_frozen_set()
        return None

    @ranks.tolerating_together("The check of the resume")
    def confirm(self) -> None:
        """Once the engine has loaded: are the weights in memory those on disk?"""
        if self.folder is None or not self.trainer.verifying:
            return
        tell(*ranks.pooled(self._not_restored()))

    def _not_restored(self) -> list[Finding]:
        start, expected = self.trainer.history.start, self.trainer.history.expected
        if self.verified is None or start is None or expected is None or self.trainer.saves_its_own_way:
            return []
        tensors = self.verified.tensors
        wrong = [g.names[0] for g in expected.groups(tensors) if matches(g, tensors, start.fingerprints, True) is False]
        message = f"{len(wrong)} weights ({some(wrong)}) were not restored from {self.folder}."
        fix = "Load the model with from_pretrained() from that checkpoint, and then resume."
        return [Finding("not-restored", "error", message, fix)] if wrong else []


def _has_state(folder: Path) -> bool:
    """If that cannot be told, Trainer is left to try."""
    try:
        return (folder / TRAINER_STATE).exists()
    except OSError:
        return True


def _resumes_despite(finding: Finding) -> bool:
    """Trainer loads into the model that it has, and reads no tokenizer."""
    path = Path(finding.file or "")
    if finding.code == "missing-file" and is_optional_for_resume(path):
        return True
    is_unread = path.match("*token*.json") or path.name in ("vocab.json", "generation_config.json")
    return is_unread or finding.code in ("tied-differs", "vocabulary")
