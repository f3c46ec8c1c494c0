"""Every save under Trainer: recorded, verified, and only then pushed or allowed to displace an older one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from ..checkpoints.fingerprints import take_fingerprints
from ..checkpoints.fresh_save import FilesBefore, verify_and_record
from ..checkpoints.layout import checkpoints_in, is_checkpoint_name, loaded_first, set_aside
from ..checkpoints.record import Record
from ..checkpoints.values import Fingerprints, StartingWeights
from ..checkpoints.verify import Known, Verification
from ..engines import ranks
from ..findings import Finding, tell, tolerating_failure
from ..models.adapters import has_adapters, is_read_by_save
from ..models.patching import replaced
from ..models.tree import frozen_names
from ..planning.disk_space import DiskSpace
from ..prefix.held_weights import HeldWeights
from .managed import ManagedTrainer
from .settings import describe_run
from .slim import SlimSaves, slim_saves

# LoRA's A matrices get no gradient until B has moved, and a warm-up starts at a rate of zero.
_STEPS_BEFORE_ALL_HAVE_MOVED = 3
_COMPARISON = "Comparing saves with the model in memory"
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


class CheckpointSaves:
    def __init__(self, trainer: ManagedTrainer) -> None:
        """Before the engine is built, while the shapes are still there to read."""
        self.trainer, self.shown = trainer, set[str]()
        self.folder: Path | None = None  # while a checkpoint is being saved
        self.slim: SlimSaves | None = None
        self.disk_space: DiskSpace | None = None
        with tolerating_failure("Slimming the checkpoints"):
            self.slim = slim_saves(trainer)
        with tolerating_failure("The check of the disk"):
            self.disk_space = DiskSpace(trainer.model, describe_run(trainer)[0], slim=self.slim is not None)
        with tolerating_failure(_COMPARISON):
            trainer.expected_weights(refresh=True)

    def take_starting_weights(self, resumed: Verification | None) -> None:
        trainer = self.trainer
        self.first_step = trainer.state.global_step
        self.sound_best = {name: getattr(trainer.state, name) for name in _BEST}
        fingerprints = self._fingerprints()
        if trainer.verifying:
            trainer.history.start = StartingWeights(fingerprints, set(frozen_names(trainer.model, aliases=True)))
        if self.slim:
            with tolerating_failure("Linking to the resumed checkpoint"):
                self.slim.begin(fingerprints, resumed)
        if trainer.verifying and self.disk_space:
            with tolerating_failure("The check of the disk"):
                tell(*self.disk_space.check(trainer.args, trainer.state))

    def _fingerprints(self) -> Fingerprints:
        return _fingerprints(self.trainer) if self.trainer.verifying or self.slim else {}

    def save(self, folder: Path, save: Callable[[], None]) -> None:
        trainer, self.now = self.trainer, Fingerprints()
        before = FilesBefore(folder)
        ranks.gather("no rank has begun to write")
        with trainer.holding_back() as held, replaced(self, "folder", folder):
            # Ahead of the weights, so that even a run killed in mid-save leaves its frozen set on record.
            if trainer.args.should_save:
                _record(trainer).write(folder)
            try:
                with _with_frozen_adapters(trainer), self.slim.checkpoint(folder) if self.slim else nullcontext():
                    save()
            except Exception:
                if trainer.is_first_on_machine and (moved := set_aside(folder)):
                    tell(f"the save failed; what it wrote is in {moved}, and no older checkpoint was deleted")
                raise
        if not trainer.verifying or self._is_sound(folder, before):
            self.sound_best = {name: getattr(trainer.state, name) for name in _BEST}
            for action in held:
                action()

    def save_weights(self, save: Callable[[], None]) -> None:
        """The checkpoint's own save_model(). Only now has a subclass put in the weights that it means to save."""
        self.now = self._fingerprints()
        assert self.folder is not None
        slim = self.slim.weights(self.folder, self.now) if self.slim else nullcontext()
        with HeldWeights.of(self.trainer.model).saving_masters(), slim:
            save()

    def _is_sound(self, folder: Path, before: FilesBefore) -> bool:
        trainer, start = self.trainer, self.trainer.history.start
        assert start is not None
        frozen = set(frozen_names(trainer.model, aliases=True))
        start.frozen &= frozen
        if trainer.state.global_step - self.first_step >= _STEPS_BEFORE_ALL_HAVE_MOVED:
            start.should_have_moved = start.fingerprints.keys() - frozen
        findings = _on_all_ranks(lambda: _verify(trainer, folder, start, self.now, before))
        errors = [finding for finding in findings if finding.severity == "error"]
        tell(*(finding for finding in findings if finding not in errors and finding.code not in self.shown))
        self.shown.update(finding.code for finding in findings)
        if not errors:
            return True
        moved = set_aside_together(trainer, folder)
        if trainer.state.best_global_step == trainer.state.global_step:
            vars(trainer.state).update(self.sound_best)
        earlier = [path.name for path in checkpoints_in(folder.parent) if path != folder][-1:]
        kept = f"{earlier[0]} is kept." if earlier else "There is no earlier checkpoint."
        _tell_corrupt(trainer, errors, f"{folder.name} is corrupt. {moved}, and resume will not pick it. {kept}")
        return False


def save_model(trainer: ManagedTrainer, folder: Path, save: Callable[[], None]) -> None:
    before, now = FilesBefore(folder), Fingerprints()
    if trainer.verifying:
        with tolerating_failure(_COMPARISON):
            trainer.expected_weights(refresh=True)
        now = _fingerprints(trainer) if trainer.args.should_save or trainer.engine.shards_weights else {}
    with trainer.holding_back() as held, _with_frozen_adapters(trainer):
        save()
    if trainer.verifying:
        # Since training, the user may have merged or edited the frozen weights on purpose.
        start = trainer.history.start and replace(trainer.history.start, frozen=set(), should_have_moved=set())

        def verify() -> list[Finding]:
            first = loaded_first(folder)
            is_unwritten = trainer.engine.may_save_nothing and first is not None and before.is_untouched(first)
            if trainer.args.should_save and (is_unwritten or not folder.is_dir()) and not trainer.saves_its_own_way:
                message = f"save_model() wrote nothing to {folder}. Any weights there are from an earlier save."
                return [Finding("no-weights", "error", message, "Under FSDP, save with FULL_STATE_DICT.")]
            return _verify(trainer, folder, start, now, before)

        # Where the save needs no other rank, scripts often call it on the first alone.
        findings = _on_all_ranks(verify) if trainer.engine.shards_weights else verify()
        errors = [finding for finding in findings if finding.severity == "error"]
        tell(*(finding for finding in findings if finding not in errors))
        if errors:
            return _tell_corrupt(trainer, errors, f"The model saved in {folder} is corrupt. No checkpoint was touched.")
    for action in held:
        action()
    return None


def set_aside_together(trainer: ManagedTrainer, folder: Path) -> str:
    """Says what became of it."""
    moved = next(filter(None, ranks.gather(set_aside(folder) if trainer.is_first_on_machine else None)), None)
    return f"It is now {moved.name}" if moved else "It could not be renamed"


def _fingerprints(trainer: ManagedTrainer) -> Fingerprints:
    if (expected := trainer.history.expected) is not None:
        with tolerating_failure(_COMPARISON):
            return take_fingerprints(trainer.model, expected, trainer.engine.shards_weights)
    return {}


def _tell_corrupt(trainer: ManagedTrainer, errors: list[Finding], heading: str) -> None:
    stop = trainer.stops_on_damage
    tell(*[Finding("corrupt-save", "warning", heading)] * (not stop), *errors, heading=heading, stop=stop)


def _record(trainer: ManagedTrainer) -> Record:
    selection = trainer.history.selection
    return Record(frozen=frozen_names(trainer.model), frozen_layers=selection.n if selection else None)


def _on_all_ranks(verify: Callable[[], list[Finding]]) -> list[Finding]:
    ranks.gather("every rank has finished writing")
    return ranks.pooled(ranks.run_without_timeout(verify))


def _verify(
    trainer: ManagedTrainer, folder: Path, start: StartingWeights | None, now: Fingerprints, before: FilesBefore
) -> list[Finding]:
    engine = trainer.engine
    # On other nodes, an engine that shards the weights has none to write.
    has_weights = ranks.rank() == 0 or not engine.shards_weights
    if not trainer.args.should_save or not (has_weights or is_checkpoint_name(folder)):
        return []
    known = Known(
        in_run=True,
        adapter=has_adapters(trainer.model),
        is_standard=trainer.saves_every_weight,
        is_foreign=lambda path: before.is_untouched(path) or engine.writes_later(path),
        expected=trainer.history.expected,
        now=now,
        start=start,
    )
    with tolerating_failure(f"The check of {folder}"):
        may_skip_weights = engine.resumes_by_itself or not known.is_standard
        return verify_and_record(folder, known, before, _record(trainer), may_skip_weights)
    return []


def _with_frozen_adapters(trainer: ManagedTrainer) -> AbstractContextManager[None]:
    """Trainer has an engine gather a PEFT model without its frozen weights, and so without the adapters we froze."""
    ours = trainer.history.were_trainable
    if not (ours and has_adapters(trainer.model) and trainer.wrapped is not trainer.model):
        return nullcontext()
    base = (name for name in frozen_names(trainer.model, aliases=True) if not is_read_by_save(name))
    return trainer.engine.gathering_without(trainer.wrapped, set(base) - ours)
