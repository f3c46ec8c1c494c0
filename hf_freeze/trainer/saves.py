"""Every checkpoint: recorded, verified, and only then pushed or allowed to displace an older one."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..checkpoints.files.folder_survey import checkpoints_in, set_aside
from ..checkpoints.saving.replacing import OldCheckpoint
from ..checkpoints.verifying.fresh_save import FilesBefore
from ..checkpoints.verifying.parallel_scanner import Scanner
from ..checkpoints.verifying.value_checks import Fingerprints, StartingWeights
from ..checkpoints.verifying.verify import Verification
from ..checkpoints.verifying.verify_context import VerifyContext
from ..engines import ranks
from ..findings import Finding, FreezeError, tell
from ..models.patching import replaced
from ..models.tree import frozen_names
from ..planning.memory.disk_space import DiskSpace
from ..text import cause
from .internals import Action
from .managed import ManagedTrainer
from .recording import record_of
from .save_checks import (
    COMPARISON,
    errors_among,
    is_verified,
    live_fingerprints,
    record_unverified,
    tell_corrupt,
    verify_save,
    with_frozen_adapters,
)
from .settings import describe_run
from .slim import slim_saves

# LoRA's A matrices get no gradient until B has moved, and a warm-up starts at a rate of zero.
_STEPS_BEFORE_ALL_HAVE_MOVED = 3
# The fields of Trainer's state that name the best checkpoint.
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


class CheckpointSaves:
    """Guards the checkpoints of one training loop."""

    def __init__(self, trainer: ManagedTrainer, on_verified: Callable[[str], None]) -> None:
        """All ranks call it, before the engine is built, while the shapes are still there to read."""
        self.trainer, self._on_verified = trainer, on_verified
        self.folder: Path | None = None  # while a checkpoint is being saved
        self._live = Fingerprints()  # of the weights that this checkpoint should hold
        self._scanner = Scanner(with_sums=True)  # of this checkpoint
        self._first_step = 0
        self._last_sound_best: dict[str, object] = {}
        self._told_codes: set[str] = set()
        self._has_checked_config = False
        self.slim = ranks.result_on_all_or_none("Slimming the checkpoints", partial(slim_saves, trainer))
        self.disk_space = ranks.result_on_all_or_none("Working out the size of a checkpoint", self._disk_space)
        with ranks.tolerating_together(COMPARISON):
            trainer.expected_weights(refresh=True)

    def _disk_space(self) -> DiskSpace:
        settings, _findings = describe_run(self.trainer)
        return DiskSpace(self.trainer.model, settings, slim=self.slim is not None)

    def take_starting_weights(self, resumed: Verification | None) -> None:
        """Just before the first step: fingerprint the weights, and check the disk. All ranks call it."""
        trainer = self.trainer
        self._first_step = trainer.state.global_step
        self._remember_best()
        fingerprints = self._fingerprints()
        if trainer.verifying:
            trainer.history.start = StartingWeights(fingerprints, set(frozen_names(trainer.model, aliases=True)))
        if self.slim:
            with ranks.tolerating_together("Linking to the resumed checkpoint"):
                self.slim.begin(fingerprints, resumed)
        if trainer.verifying and self.disk_space:
            with ranks.tolerating_together("The check of the disk"):
                tell(*self.disk_space.check(trainer.args, trainer.state))

    def save(self, folder: Path, save: Action) -> None:
        """Write a checkpoint with Trainer's own `save`, and verify it. All ranks call it."""
        trainer = self.trainer
        self._live, self._scanner = Fingerprints(), Scanner(with_sums=True)
        with ranks.failing_together():
            old = OldCheckpoint(folder) if trainer.is_first_on_machine else None
            ranks.barrier()  # an old checkpoint is out of the way
            before = FilesBefore(folder)

        with ExitStack() as unless_sound:
            if old:
                unless_sound.callback(old.put_back)
            with trainer.holding_back() as pushes_and_deletions, replaced(self, "folder", folder):
                self._write(folder, save, before)
            ranks.barrier()  # every rank has finished writing
            ranks.run_without_timeout(partial(_copy_users_files, old, before))
            if not trainer.verifying:
                record_unverified(trainer, folder, before)
            elif not self._is_sound(folder, before):
                return
            unless_sound.pop_all()

        if old:
            old.delete()
        self._remember_best()
        for action in pushes_and_deletions:
            action()

    def save_weights(self, save: Action) -> None:
        """Fingerprint the weights, and run the save_model() inside a checkpoint, slim if that was asked for.

        They are not fingerprinted earlier, since only now has a subclass put in the weights that it means to save.
        """
        assert self.folder is not None
        self._live = self._fingerprints()
        with self.trainer.held_weights.recast.saving_masters(), ExitStack() as undo:
            if self.slim:
                undo.enter_context(self.slim.weights(self.folder, self._live, self._scanner))
            save()

    def _fingerprints(self) -> Fingerprints:
        """The fingerprints of the weights in memory, or none if the run neither verifies nor saves slim."""
        return live_fingerprints(self.trainer) if self.trainer.verifying or self.slim else {}

    def _remember_best(self) -> None:
        """Note which checkpoint Trainer now takes for the best, to go back to if a later one is corrupt."""
        self._last_sound_best = {name: getattr(self.trainer.state, name) for name in _BEST}

    def _write(self, folder: Path, save: Action, before: FilesBefore) -> None:
        """Write our record of the frozen weights, then the checkpoint. If `save` fails, move the folder aside."""
        trainer = self.trainer
        # Ahead of the weights, so that even a run killed in mid-save leaves its frozen set on record.
        with ranks.failing_together():
            if trainer.args.should_save:
                record_of(trainer, folder, before).write(folder)
        try:
            with with_frozen_adapters(trainer), ExitStack() as undo:
                if self.slim:
                    undo.enter_context(self.slim.checkpoint(folder))
                undo.enter_context(trainer.engine.saving_checkpoint(trainer.wrapped))
                save()
        except Exception:
            if trainer.is_first_on_machine and (moved := set_aside(folder)):
                tell(f"the save failed; what it wrote is in {moved}, and no older checkpoint was deleted")
            raise

    @ranks.failing_together()
    def _is_sound(self, folder: Path, before: FilesBefore) -> bool:
        """Verify the checkpoint. A corrupt one is set aside, and stops the run unless the user has said otherwise."""
        findings = self._verify(folder, before)
        errors = errors_among(findings)
        # A warning about one checkpoint is true of the next, so it is given once.
        tell(*(finding for finding in findings if finding not in errors and finding.code not in self._told_codes))
        self._told_codes.update(finding.code for finding in findings)
        if errors:
            self._reject(folder, errors)
        elif is_verified(folder):
            self._on_verified(folder.name)
        return not errors

    def _verify(self, folder: Path, before: FilesBefore) -> list[Finding]:
        """The findings of all ranks about the checkpoint."""
        trainer, start = self.trainer, self.trainer.history.start
        assert start is not None
        frozen = set(frozen_names(trainer.model, aliases=True))
        start.frozen &= frozen  # what has been thawed may have changed
        if trainer.state.global_step - self._first_step >= _STEPS_BEFORE_ALL_HAVE_MOVED:
            start.should_have_moved = start.fingerprints.keys() - frozen

        with ranks.tolerating_together("Sharing the check of a save among the ranks"):
            self._scanner.scan_across_ranks(partial(before.new_tensor_files, folder), trainer.args.should_save)
        known = VerifyContext(now=self._live, start=start, scanner=self._scanner)
        # Building a model from the config takes seconds, and the config hardly changes within a run.
        with_config, self._has_checked_config = not self._has_checked_config, True
        verify = partial(verify_save, trainer, folder, known, before, with_config)
        return ranks.gather_unique(ranks.run_without_timeout(verify))

    def _reject(self, folder: Path, errors: list[Finding]) -> None:
        """Set a corrupt checkpoint aside, see that it is not taken for the best, and report it."""
        trainer = self.trainer
        fate = set_aside_together(trainer, folder)
        if trainer.state.best_global_step == trainer.state.global_step:
            vars(trainer.state).update(self._last_sound_best)
        earlier = [path for path in checkpoints_in(folder.parent) if path != folder]
        kept = f"{earlier[-1].name} is kept." if earlier else "There is no earlier checkpoint."
        tell_corrupt(trainer, errors, f"{folder.name} is corrupt. {fate}, and resume will not pick it. {kept}")


def _copy_users_files(old: OldCheckpoint | None, before: FilesBefore) -> None:
    """Copy the user's own files from the checkpoint that has just been replaced."""
    if old is None:
        return
    try:
        before.treat_as_old(old.copy_unreplaced_files())
    except OSError as error:
        raise FreezeError(
            f"{old.folder} was saved, but the other files of the checkpoint that it replaces could not be copied into "
            f"it ({cause(error)}). They are in {old.parked}. Copy them by hand, and resume."
        ) from error


def set_aside_together(trainer: ManagedTrainer, folder: Path) -> str:
    """Rename a checkpoint out of the way, once on each machine. Returns words for what became of it."""
    moved_here = set_aside(folder) if trainer.is_first_on_machine else None
    moved = [path for path in ranks.gather(moved_here) if path]
    return f"It is now {moved[0].name}" if moved else "It could not be renamed"
