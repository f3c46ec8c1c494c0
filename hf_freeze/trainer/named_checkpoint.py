"""A checkpoint that the arguments name and train() was not given. Trainer would begin again, and might delete it."""

import os
from pathlib import Path

from ..checkpoints.files.folder_survey import checkpoints_in
from ..engines import ranks
from ..findings import tell
from ..lint.resume_rules import RESUME_IGNORED, resume_ignored
from .managed import ManagedTrainer
from .resume import ResumeRequest, asks_for_newest

_used: set[Path] = set()  # by the runs that this process has finished


@ranks.failing_together()
def with_named_checkpoint(trainer: ManagedTrainer, given: ResumeRequest, is_trial: bool) -> ResumeRequest:
    """Return what to resume from: the named checkpoint where that is plainly meant, or else what train() was given.

    Raises if the run would begin again beside that checkpoint. All ranks call it.
    """
    if given or trainer.ignores(RESUME_IGNORED):
        return given
    named, is_own = ranks.gather(_named_checkpoint(trainer))[0]
    if named is None:
        return given
    has_trained = _has_trained(trainer)
    if given is None and not (has_trained or is_trial or trainer.only_checks):
        tell("train() was given no checkpoint, so the run takes the one that its arguments name")
        return trainer.args.resume_from_checkpoint
    may_be_deleted = is_own and trainer.args.save_strategy != "no"
    # An earlier run may have used it already, and False asks for a new start.
    if may_be_deleted or (given is None and not has_trained and trainer.linting):
        trainer.tell_lint([resume_ignored(named, may_be_deleted)])
    return given


def note_as_used(trainer: ManagedTrainer) -> None:
    """Note that a run with these arguments has finished. A later stage with them must not go back to its start."""
    if trainer.args.resume_from_checkpoint:
        _used.add(_what_is_named(trainer))


def _has_trained(trainer: ManagedTrainer) -> bool:
    return trainer.history.engine_built or _what_is_named(trainer) in _used


def _what_is_named(trainer: ManagedTrainer) -> Path:
    named = trainer.args.resume_from_checkpoint
    return Path(trainer.args.output_dir if asks_for_newest(named) else named).resolve()


def _named_checkpoint(trainer: ManagedTrainer) -> tuple[str | None, bool]:
    """The checkpoint that the arguments name, if it exists, and whether it is among those of the run's own folder."""
    named, own = trainer.args.resume_from_checkpoint, checkpoints_in(Path(trainer.args.output_dir))
    if asks_for_newest(named):
        named = own[-1] if own and not _has_trained(trainer) else None
    if not named or not os.path.isdir(named):
        return None, False
    return str(named), any(path.samefile(named) for path in own)
