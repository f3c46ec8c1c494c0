"""Every checkpoint: recorded, verified, and only then pushed or allowed to displace an older one."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

from ..checkpoints.fresh_save import FilesBefore
from ..checkpoints.layout import checkpoints_in, set_aside
from ..checkpoints.replacing import OldCheckpoint
from ..checkpoints.scanner import Scanner
from ..checkpoints.values import Fingerprints, StartingWeights
from ..checkpoints.verify import Known, Verification
from ..engines import ranks
from ..findings import FreezeError, tell
from ..models.patching import replaced
from ..models.tree import frozen_names
from ..planning.disk_space import DiskSpace
from ..storage.held_weights import HeldWeights
from ..text import cause
from .managed import ManagedTrainer
from .save_checks import COMPARISON, live_fingerprints, record_of, tell_corrupt, verify_save, with_frozen_adapters
from .settings import describe_run
from .slim import slim_saves

# LoRA's A matrices get no gradient until B has moved, and a warm-up starts at a rate of zero.
_STEPS_BEFORE_ALL_HAVE_MOVED = 3
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


class CheckpointSaves:
    def __init__(self, trainer: ManagedTrainer) -> None:
        """All ranks call it, before the engine is built, while the shapes are still there to read."""
        self.trainer, self.shown = trainer, set[str]()
        self.folder: Path | None = None  # while a checkpoint is being saved
        self.has_saved = False
        self.slim = ranks.result_on_all_or_none("Slimming the checkpoints", partial(slim_saves, trainer))
        self.disk_space = ranks.result_on_all_or_none("Working out the size of a checkpoint", self._disk_space)
        with ranks.tolerating_together(COMPARISON):
            trainer.expected_weights(refresh=True)

    def _disk_space(self) -> DiskSpace:
        return DiskSpace(self.trainer.model, describe_run(self.trainer)[0], slim=self.slim is not None)

    def take_starting_weights(self, resumed: Verification | None) -> None:
        trainer = self.trainer
        self.first_step = trainer.state.global_step
        self.sound_best = {name: getattr(trainer.state, name) for name in _BEST}
        fingerprints = self._fingerprints()
        if trainer.verifying:
            trainer.history.start = StartingWeights(fingerprints, set(frozen_names(trainer.model, aliases=True)))
        if self.slim:
            with ranks.tolerating_together("Linking to the resumed checkpoint"):
                self.slim.begin(fingerprints, resumed)
        if trainer.verifying and self.disk_space:
            with ranks.tolerating_together("The check of the disk"):
                tell(*self.disk_space.check(trainer.args, trainer.state))

    def _fingerprints(self) -> Fingerprints:
        return live_fingerprints(self.trainer) if self.trainer.verifying or self.slim else {}

    def save(self, folder: Path, save: Callable[[], None]) -> None:
        trainer, self.now, self.scanner = self.trainer, Fingerprints(), Scanner(with_sums=True)
        with ranks.failing_together():
            old = OldCheckpoint(folder) if trainer.is_first_on_machine else None
            ranks.meet()  # an old checkpoint is out of the way
            before = FilesBefore(folder)
        with ExitStack() as on_failure:
            if old:
                on_failure.callback(old.put_back)
            with trainer.holding_back() as held, replaced(self, "folder", folder):
                self._write(folder, save)
            ranks.meet()  # every rank has finished writing
            ranks.run_without_timeout(lambda: _hand_over(old, before) if old else None)
            if trainer.verifying and not self._is_sound(folder, before):
                return
            on_failure.pop_all()
        if old:
            old.delete()
        self.sound_best = {name: getattr(trainer.state, name) for name in _BEST}
        for action in held:
            action()

    def _write(self, folder: Path, save: Callable[[], None]) -> None:
        trainer = self.trainer
        # Ahead of the weights, so that even a run killed in mid-save leaves its frozen set on record.
        with ranks.failing_together():
            if trainer.args.should_save:
                record_of(trainer).write(folder)
        try:
            slim = self.slim.checkpoint(folder) if self.slim else nullcontext()
            with with_frozen_adapters(trainer), slim, trainer.engine.saving_checkpoint(trainer.wrapped):
                save()
        except Exception:
            if trainer.is_first_on_machine and (moved := set_aside(folder)):
                tell(f"the save failed; what it wrote is in {moved}, and no older checkpoint was deleted")
            raise

    def save_weights(self, save: Callable[[], None]) -> None:
        """The checkpoint's own save_model(). Only now has a subclass put in the weights that it means to save."""
        self.now = self._fingerprints()
        assert self.folder is not None
        slim = self.slim.weights(self.folder, self.now, self.scanner) if self.slim else nullcontext()
        with HeldWeights.of(self.trainer.model).saving_masters(), slim:
            save()

    @ranks.failing_together()
    def _is_sound(self, folder: Path, before: FilesBefore) -> bool:
        trainer, start = self.trainer, self.trainer.history.start
        assert start is not None
        frozen = set(frozen_names(trainer.model, aliases=True))
        start.frozen &= frozen
        if trainer.state.global_step - self.first_step >= _STEPS_BEFORE_ALL_HAVE_MOVED:
            start.should_have_moved = start.fingerprints.keys() - frozen
        with ranks.tolerating_together("Sharing the check of a save among the ranks"):
            self.scanner.share_out(partial(before.new_tensor_files, folder), trainer.args.should_save)
        known = Known(now=self.now, start=start, scanner=self.scanner)
        # Building a model from the config takes seconds, and the config hardly changes within a run.
        with_config, self.has_saved = not self.has_saved, True
        findings = ranks.pooled(
            ranks.run_without_timeout(lambda: verify_save(trainer, folder, known, before, with_config))
        )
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
        tell_corrupt(trainer, errors, f"{folder.name} is corrupt. {moved}, and resume will not pick it. {kept}")
        return False


def _hand_over(old: OldCheckpoint, before: FilesBefore) -> None:
    """Copy the user's own files from the checkpoint that has just been replaced."""
    try:
        before.count_in(old.hand_over())
    except OSError as error:
        raise FreezeError(
            f"{old.folder} was saved, but the other files of the checkpoint that it replaces could not be copied into "
            f"it ({cause(error)}). They are in {old.parked}. Copy them by hand, and resume."
        ) from error


def set_aside_together(trainer: ManagedTrainer, folder: Path) -> str:
    """Says what became of it."""
    moved = next(filter(None, ranks.gather(set_aside(folder) if trainer.is_first_on_machine else None)), None)
    return f"It is now {moved.name}" if moved else "It could not be renamed"
