"""Resuming from a sound checkpoint, with the same frozen set, and with all of its weights."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoints.layout import checkpoints_in
from ..checkpoints.record import Record, usable_record
from ..checkpoints.restore import restore_weights
from ..checkpoints.slim import is_slim
from ..checkpoints.values import matches
from ..checkpoints.verify import Verification
from ..engines import ranks
from ..findings import Finding, FreezeError, tell
from ..models.adapters import has_adapters
from ..models.tree import frozen_names
from ..text import some
from .managed import ManagedTrainer
from .saves import set_aside_together


class Resume:
    def __init__(self, trainer: ManagedTrainer) -> None:
        self.trainer = trainer
        self.folder: Path | None = None
        self.record: Record | None = None
        self.frozen_layers: int | None = None
        self.verified: Verification | None = None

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
        self.frozen_layers = self.record.frozen_layers if self.record else None
        return str(self.folder)

    def _newest_sound(self) -> Path | None:
        skipped: dict[Path, list[Finding]] = {}
        for folder in ranks.gather(checkpoints_in(Path(self.trainer.args.output_dir)))[0][::-1]:
            if errors := self._errors_in(folder):
                skipped[folder] = errors
                continue
            for unsound, reasons in skipped.items():
                # Out of the way, or rotation would keep it in place of a sound one and a later save would mix with it.
                moved = set_aside_together(self.trainer, unsound)
                message = f"Skipped {unsound.name}, now {moved.name}: {reasons[0].message}"
                tell(Finding("skipped-checkpoint", "warning", f"{message} Resuming from {folder.name}."))
            return folder
        reasons = [errors[0] for errors in skipped.values()]
        tell(*reasons, heading=f"No checkpoint in {self.trainer.args.output_dir} is sound, so none is resumed.")
        return None

    def _errors_in(self, folder: Path) -> list[Finding]:
        def verify() -> list[Finding]:
            if not self.trainer.verifying or not self.trainer.args.should_save:
                return []
            # Matching digests say that it is as it was when the live model vouched for it.
            record = usable_record(folder)
            self.verified = Verification(folder, with_bit_sums=True, adapter=has_adapters(self.trainer.model))
            self.verified.run(live=bool(record and record.digests), is_standard=self.trainer.saves_every_weight)
            return [finding for finding in self.verified.findings if finding.severity == "error"]

        return ranks.pooled(ranks.run_without_timeout(verify))

    def before_engine(self) -> None:
        if self.folder is None:
            return
        frozen = set(frozen_names(self.trainer.model))
        if self.record is not None and set(self.record.frozen) != frozen:
            then, layers = set(self.record.frozen), self.record.frozen_layers
            raise FreezeError(
                f"{self.folder} was saved with another frozen set, so its optimizer state belongs to other weights. "
                f"Frozen only then: {some(sorted(then - frozen)) or 'none'}. Frozen only now: "
                f"{some(sorted(frozen - then)) or 'none'}. Resume with the same options"
                f"{'' if layers is None else f' (freeze_top_layers was {layers})'}, or start a new run from it with "
                "from_pretrained()."
            )
        # An engine's own files leave out frozen adapters, and in a slim checkpoint all frozen weights.
        left_out = is_slim(self.folder) or has_adapters(self.trainer.model)
        is_first_build = self.trainer.engine.resumes_by_itself and not self.trainer.history.engine_built
        if is_first_build and frozen and not ranks.on_any(not left_out):
            restore_weights(self.trainer.model, self.trainer.expected_weights(), self.folder, frozen)

    def restore_renamed(self, folder: str) -> None:
        """Trainer loads by name and says nothing of keys that are stored under another, such as Mixtral's experts."""
        engine, model = self.trainer.engine, self.trainer.model
        if engine.resumes_by_itself or has_adapters(model):
            return
        if restored := restore_weights(model, self.trainer.expected_weights(), Path(folder)):
            tell(f"restored {restored} tensors of {Path(folder).name} that Trainer missed, being under other names")

    def load_best(self, load: Callable[[], None]) -> None:
        load()
        self.restore_renamed(self.trainer.state.best_model_checkpoint)

    def load_engine(self, load: Callable[..., None], wrapped: Any, folder: str, *args: Any, **kwargs: Any) -> None:
        as_usual = partial(load, wrapped, folder, *args, **kwargs)
        if ranks.on_any(is_slim(Path(folder))):
            return self.trainer.engine.load_slim(wrapped, Path(folder), as_usual)
        return as_usual()

    def load_optimizer(self, load: Callable[..., None], folder: str | None) -> None:
        if folder is not None:
            self.trainer.engine.before_optimizer_load(self.trainer.optimizer)
        try:
            load(folder)
        except ValueError as error:
            if "parameter group" not in str(error):
                raise
            raise FreezeError(
                f"The optimizer state in {folder} is for another frozen set. Resume with the options that it was saved "
                "with, or start a new run from it with from_pretrained()."
            ) from error

    def confirm(self) -> None:
        """Once the engine has loaded: are the weights in memory those on disk?"""
        if self.folder is None or not self.trainer.verifying:
            return
        start, findings = self.trainer.history.start, []
        if self.verified is not None and start is not None and not self.trainer.saves_its_own_way:
            tensors = self.verified.tensors
            groups = self.trainer.expected_weights().groups(tensors)
            wrong = [g.names[0] for g in groups if matches(g, tensors, start.fingerprints, loaded=True) is False]
            if wrong:
                message = f"{len(wrong)} weights ({some(wrong)}) were not restored from {self.folder}."
                fix = "Load the model with from_pretrained() from that checkpoint, and then resume."
                findings.append(Finding("not-restored", "error", message, fix))
        tell(*ranks.pooled(findings))
