"""A model that a script saves: verified, and only then pushed."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from ..checkpoints.files.folder_survey import loaded_first, readable_tensors
from ..checkpoints.records.stamps import weight_files_in
from ..checkpoints.verifying.fresh_save import FilesBefore
from ..checkpoints.verifying.serving_checks import Saved, check_serving
from ..checkpoints.verifying.value_checks import Fingerprints, StartingWeights
from ..checkpoints.verifying.verify_context import VerifyContext
from ..engines import ranks
from ..findings import Finding, tell, tolerating_failure
from ..models.adapters import ADAPTER_FILES, has_adapters
from ..models.hub import local_folder
from ..models.tree import pretrained_models
from .internals import Action
from .managed import ManagedTrainer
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

_SHARDS = "trained-shards"


def save_model(trainer: ManagedTrainer, folder: Path, save: Action) -> None:
    """Run Trainer's own save_model(), and verify the result before it is pushed."""
    # Where the save needs no other rank, scripts often call it on the first alone.
    needs_all_ranks = trainer.engine.shards_weights
    before, live = FilesBefore(folder), Fingerprints()
    if trainer.verifying and (trainer.args.should_save or needs_all_ranks):
        live = live_fingerprints(trainer, refresh=True)
    with trainer.holding_back() as pushes, with_frozen_adapters(trainer):
        save()
    # With no checkpoint, the run would have nothing to show.
    if trainer.args.save_strategy == "no" and trainer.history.engine_built and not trainer.behaviour.saves_its_own_way:
        trainer.engine.save_shards_if_nothing_else(trainer.model, folder / _SHARDS)

    if trainer.verifying:
        verify = partial(_verify, trainer, folder, live, before)
        if needs_all_ranks:
            ranks.barrier()  # every rank has finished writing
            findings = ranks.gather_unique(ranks.run_without_timeout(verify))
        else:
            findings = verify()
        if not _report(trainer, folder, findings):
            return
    elif trainer.guards_saves and not _has_only_old_weights(folder, before):
        record_unverified(trainer, folder, before)
    for push in pushes:
        push()


def write_model(trainer: ManagedTrainer, folder: Path, write: Action, has_own_state: bool) -> None:
    """Run and verify a script's own call of Trainer._save. That is made on one rank, so no other is asked anything."""
    before, live = FilesBefore(folder), Fingerprints()
    # A state dict of the script's own may hold other values, or only some of them, on purpose.
    if has_own_state or trainer.engine.shards_weights:
        with tolerating_failure(COMPARISON):
            trainer.expected_weights(refresh=True)
    else:
        live = live_fingerprints(trainer, refresh=True)
    write()
    known = VerifyContext(now=live, start=_starting_weights(trainer), is_standard=not has_own_state)
    _report(trainer, folder, verify_save(trainer, folder, known, before))


def _has_only_old_weights(folder: Path, before: FilesBefore) -> bool:
    return all(map(before.is_untouched, weight_files_in(folder).values()))


def _verify(trainer: ManagedTrainer, folder: Path, live: Fingerprints, before: FilesBefore) -> list[Finding]:
    """This rank's findings about a final save."""
    weights_file = loaded_first(folder)
    is_old = trainer.engine.may_save_nothing and weights_file is not None and before.is_untouched(weights_file)
    has_only_shards = weights_file is None and (folder / _SHARDS).is_dir()
    wrote_nothing = is_old or has_only_shards or not folder.is_dir()
    if wrote_nothing and trainer.args.should_save and not trainer.behaviour.saves_its_own_way:
        message = f"save_model() wrote nothing to {folder}. Any weights there are from an earlier save."
        fix = "Under FSDP, save with FULL_STATE_DICT."
        if (folder / _SHARDS).is_dir():
            fix += f" The trained weights are kept as shards in {folder / _SHARDS}, for `accelerate merge-weights`."
        return [Finding("no-weights", "error", message, fix)]
    findings = verify_save(trainer, folder, VerifyContext(now=live, start=_starting_weights(trainer)), before)
    if trainer.args.should_save and not errors_among(findings):
        with tolerating_failure("The check that the save can be served"):
            findings += trainer.not_ignored([*_serving_findings(trainer, folder), *_never_changed(trainer, live)])
    return findings


def _serving_findings(trainer: ManagedTrainer, folder: Path) -> list[Finding]:
    """Hold the save against the model that it was loaded from, if that is on this disk. Only headers are read."""
    loaded_from = next((part.name_or_path for part in pretrained_models(trainer.model).values()), None)
    base_folder = local_folder(loaded_from)
    base = Saved(base_folder, readable_tensors(base_folder)) if base_folder else None
    is_adapter = has_adapters(trainer.model)
    has_adapter_file = is_adapter and (folder / ADAPTER_FILES[0]).exists()
    tensors = readable_tensors(folder, adapter=True) if has_adapter_file else {}
    return check_serving(Saved(folder, tensors, is_adapter), base)


def _never_changed(trainer: ManagedTrainer, live: Fingerprints) -> list[Finding]:
    """A warning if a run has taken steps from the start, and every weight is as it was before them."""
    history = trainer.history
    if history.start is None or history.first_step or not trainer.state.global_step or not live:
        return []
    if live != history.start.fingerprints:
        return []
    message = f"After {trainer.state.global_step} step(s), every weight is as it was before training."
    return [Finding("equals-base", "warning", message, "Check the learning rate, the warm-up and the labels.")]


def _starting_weights(trainer: ManagedTrainer) -> StartingWeights | None:
    """The weights that training began with, with no demand that any has stayed or moved.

    Since training, the user may have merged or edited the frozen weights on purpose.
    """
    start = trainer.history.start
    return None if start is None else replace(start, frozen=set(), should_have_moved=set())


def _report(trainer: ManagedTrainer, folder: Path, findings: list[Finding]) -> bool:
    """Tell the user what was found. Returns whether the save is sound, if the run goes on."""
    errors = errors_among(findings)
    tell(*(finding for finding in findings if finding not in errors))
    if errors:
        tell_corrupt(trainer, errors, f"The model saved in {folder} is corrupt. No checkpoint was touched.")
    elif not findings and is_verified(folder):
        tell(f"verified the model in {folder}")
    return not errors
