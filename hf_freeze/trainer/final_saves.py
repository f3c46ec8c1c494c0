"""A model that a script saves: verified, and only then pushed."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoints.fresh_save import FilesBefore
from ..checkpoints.layout import loaded_first
from ..checkpoints.values import Fingerprints, StartingWeights
from ..checkpoints.verify import Known
from ..engines import ranks
from ..findings import Finding, tell, tolerating_failure
from .managed import ManagedTrainer
from .save_checks import COMPARISON, live_fingerprints, tell_corrupt, verify_save, with_frozen_adapters


def save_model(trainer: ManagedTrainer, folder: Path, save: Callable[[], None]) -> None:
    before, now, is_joint = FilesBefore(folder), Fingerprints(), trainer.engine.shards_weights
    if trainer.verifying and (trainer.args.should_save or is_joint):
        now = live_fingerprints(trainer, refresh=True)
    with trainer.holding_back() as held, with_frozen_adapters(trainer):
        save()

    def verify() -> list[Finding]:
        first = loaded_first(folder)
        is_unwritten = trainer.engine.may_save_nothing and first is not None and before.is_untouched(first)
        if trainer.args.should_save and (is_unwritten or not folder.is_dir()) and not trainer.saves_its_own_way:
            message = f"save_model() wrote nothing to {folder}. Any weights there are from an earlier save."
            return [Finding("no-weights", "error", message, "Under FSDP, save with FULL_STATE_DICT.")]
        return verify_save(trainer, folder, Known(now=now, start=_start_for_final_save(trainer)), before)

    # Where the save needs no other rank, scripts often call it on the first alone.
    if trainer.verifying and not _passes(trainer, folder, _on_all_ranks(verify) if is_joint else verify()):
        return
    for action in held:
        action()


def write_model(trainer: ManagedTrainer, folder: Path, state: Any, write: Callable[[], None]) -> None:
    """A script's own call of the writer behind save_model(). It is made on one rank, so none is asked anything."""
    before, now = FilesBefore(folder), Fingerprints()
    # A state dict of the script's own may hold other values, or only some of them, on purpose.
    if state is None and not trainer.engine.shards_weights:
        now = live_fingerprints(trainer, refresh=True)
    else:
        with tolerating_failure(COMPARISON):
            trainer.expected_weights(refresh=True)
    write()
    known = Known(now=now, start=_start_for_final_save(trainer), is_standard=state is None)
    _passes(trainer, folder, verify_save(trainer, folder, known, before))


def _start_for_final_save(trainer: ManagedTrainer) -> StartingWeights | None:
    """Since training, the user may have merged or edited the frozen weights on purpose."""
    return trainer.history.start and replace(trainer.history.start, frozen=set(), should_have_moved=set())


def _passes(trainer: ManagedTrainer, folder: Path, findings: list[Finding]) -> bool:
    errors = [finding for finding in findings if finding.severity == "error"]
    tell(*(finding for finding in findings if finding not in errors))
    if errors:
        tell_corrupt(trainer, errors, f"The model saved in {folder} is corrupt. No checkpoint was touched.")
    return not errors


def _on_all_ranks(verify: Callable[[], list[Finding]]) -> list[Finding]:
    ranks.meet()  # every rank has finished writing
    return ranks.pooled(ranks.run_without_timeout(verify))
