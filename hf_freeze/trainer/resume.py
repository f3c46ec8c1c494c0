"""Resuming from a sound checkpoint, with the same frozen set, and with all of its weights."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..checkpoints.blueprint import Group
from ..checkpoints.layout import checkpoints_in, set_aside
from ..checkpoints.record import Record, usable_record
from ..checkpoints.restore import restore_weights
from ..checkpoints.slim import is_slim
from ..checkpoints.values import matches
from ..checkpoints.verify import Verification
from ..engines import ranks
from ..engines.deepspeed import DeepSpeed, load_without_frozen
from ..findings import Finding, FreezeError, say
from ..models.tree import has_adapters
from ..text import some
from .context import Context, report, show, stop_for


class Resume:
    def __init__(self, context: Context) -> None:
        self.context, self.handle = context, context.handle
        self.folder: Path | None = None
        self.record: Record | None = None
        self.verified: Verification | None = None

    def choose(self, given: Any, undo: ExitStack) -> Any:
        """What to pass to Trainer in place of the user's resume_from_checkpoint."""
        if not (self.context.freezing or self.context.verifying):
            return given
        undo.enter_context(self.handle.around("load_checkpoint", self._load_checkpoint))
        undo.enter_context(self.handle.around("load_best", self._load_best))
        undo.enter_context(self.handle.around("load_optimizer", self._load_optimizer))
        undo.enter_context(self.handle.around_deepspeed_load(_load_deepspeed))
        # From a command line it arrives as a word.
        if given is True or (given in ("True", "true") and not os.path.isdir(given)):
            given, self.folder = True, self._newest_sound()
        elif isinstance(given, (str, os.PathLike)) and ranks.on_any(os.path.isdir(given)):
            self.folder = Path(given)
            errors = self._errors_in(self.folder)
            if self.context.verifying and self.context.verifying.on_corrupt == "warn":
                show(errors)
            else:
                stop_for(errors, f"Cannot resume from {given}. resume_from_checkpoint=True takes the newest sound one.")
        if self.folder is None:
            return given
        self.record = ranks.gather(usable_record(self.folder) if ranks.rank() == 0 else None)[0]
        return str(self.folder)

    def _newest_sound(self) -> Path | None:
        skipped: dict[Path, list[Finding]] = {}
        for folder in ranks.gather(checkpoints_in(Path(self.handle.args.output_dir)))[0][::-1]:
            if errors := self._errors_in(folder):
                skipped[folder] = errors
                continue
            for unsound, reasons in skipped.items():
                # Out of the way, or rotation would keep it in place of a sound one and a later save would mix with it.
                moved = ranks.together(lambda: set_aside(unsound) if self.handle.is_first_on_machine else None)  # noqa: B023
                message = f"Skipped {unsound.name}, now {moved.name if moved else 'set aside'}: {reasons[0].message}"
                show([Finding("skipped-checkpoint", "warning", f"{message} Resuming from {folder.name}.")])
            return folder
        reasons = [errors[0] for errors in skipped.values()]
        stop_for(reasons, f"No checkpoint in {self.handle.args.output_dir} is sound, so there is none to resume from.")
        return None

    def _errors_in(self, folder: Path) -> list[Finding]:
        def verify() -> list[Finding]:
            if not self.context.verifying or not self.handle.args.should_save:
                return []
            # Matching digests say that it is as it was when the live model vouched for it.
            record = usable_record(folder)
            self.verified = Verification(folder, with_bit_sums=True, adapter=has_adapters(self.handle.model))
            self.verified.run(live=bool(record and record.digests), is_standard=self.handle.saves_every_weight)
            return [finding for finding in self.verified.findings if finding.severity == "error"]

        return [finding for of_rank in ranks.gather(ranks.patiently(verify)) for finding in of_rank]

    def before_engine(self) -> None:
        if self.folder is None:
            return
        frozen = set(self.context.frozen_names())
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
        engine_resumes = self.handle.engine.shards_weights or isinstance(self.handle.engine, DeepSpeed)
        left_out = is_slim(self.folder) or has_adapters(self.handle.model)
        if engine_resumes and not self.context.memory.engine_built and not ranks.on_any(not left_out):
            self._restore(self.folder, lambda group: group.names[0] in frozen)

    def _restore(self, folder: Path, wanted: Callable[[Group], bool]) -> int:
        self.context.follow_model()
        return restore_weights(self.handle.model, self.context.blueprint(), folder, wanted)

    def _restore_renamed(self, folder: Path) -> None:
        """Trainer loads by name and says nothing of keys that are stored under another, such as Mixtral's experts."""
        engine, model = self.handle.engine, self.handle.model
        if engine.shards_weights or isinstance(engine, DeepSpeed) or has_adapters(model):
            return
        names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        restored = self._restore(folder, lambda group: not names.issuperset(group.keys))
        if restored and ranks.is_main():
            say(f"restored {restored} tensors of {folder.name} that Trainer missed: they are saved under other names")

    def _load_checkpoint(self, load: Callable[..., None], folder: str, *args: Any, **kwargs: Any) -> None:
        load(folder, *args, **kwargs)
        self._restore_renamed(Path(folder))

    def _load_best(self, load: Callable[[], None]) -> None:
        load()
        self._restore_renamed(Path(self.handle.state.best_model_checkpoint))

    def _load_optimizer(self, load: Callable[..., None], folder: str | None) -> None:
        if folder is not None:
            self.handle.engine.before_optimizer_load(self.handle.optimizer)
        try:
            load(folder)
        except ValueError as error:
            if self.record is not None or "parameter group" not in str(error):
                raise
            raise FreezeError(
                f"The optimizer state in {folder} is for another frozen set. Resume with the options that it was saved "
                "with, or start a new run from it with from_pretrained()."
            ) from error

    def confirm(self) -> None:
        """Once the engine has loaded: are the weights in memory those on disk?"""
        if self.folder is None or not self.context.verifying:
            return
        start, findings = self.context.memory.start, []
        if self.verified is not None and start is not None and not self.handle.saves_its_own_way:
            tensors = self.verified.tensors
            groups = self.context.blueprint().groups(tensors)
            wrong = [g.names[0] for g in groups if matches(g, tensors, start.fingerprints, loaded=True) is False]
            if wrong:
                message = f"{len(wrong)} weights ({some(wrong)}) were not restored from {self.folder}."
                fix = "Load the model with from_pretrained() from that checkpoint, and then resume."
                findings.append(Finding("not-restored", "error", message, fix))
        report(findings)


def _load_deepspeed(load: Callable[..., None], engine: Any, folder: str, *args: Any, **kwargs: Any) -> None:
    if ranks.on_any(is_slim(Path(folder))) and any(Path(folder).glob("global_step*")):
        load_without_frozen(engine, Path(folder))
    else:
        load(engine, folder, *args, **kwargs)
