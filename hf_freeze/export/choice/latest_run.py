"""Which of a folder's saves are those of its latest run. Our records say; without them, there has to be one reading."""

from pathlib import Path
from typing import Any

from ...checkpoints.files.folder_survey import is_checkpoint_name
from ...checkpoints.files.saved_arguments import saved_arguments
from ...checkpoints.records.run_saves import Save
from ...checkpoints.records.stamps import weight_files_in
from ...checkpoints.verifying.verify import Verification
from ...checkpoints.verifying.verify_context import VerifyContext
from ...findings import Finding, FreezeError

_LOGGED = ("step", "loss", "eval_loss", "learning_rate")
# A resume of the same job may differ in these.
_NOT_OF_THE_JOB = ("resume_from_checkpoint", "output_dir", "logging_dir", "run_name", "local_rank", "hub_token")


def saves_of_latest_run(saves: list[Save], output_dir: Path, findings: list[Finding]) -> list[Save]:
    """Return that run's saves, the newest first. Raise FreezeError if the folder may hold a later one."""
    if len(saves) < 2:
        return saves
    own, doubtful = _by_records(saves) if any(save.run for save in saves) else _by_contents(saves, output_dir)
    rivals = [save for save in doubtful if _would_load(save)]
    # A script's own last save was not there when the latest recorded run began, so whoever made it, it is later.
    if own[0].run and [save.folder for save in rivals] == [output_dir]:
        return rivals
    if rivals:
        listed = "\n".join(f"  {_how_to_name(save, output_dir)}" for save in (own[0], *rivals))
        raise FreezeError(
            f"{output_dir} may hold more than one run, and nothing shows which is the latest. "
            f"Give the one that you mean:\n{listed}"
        )
    for save in doubtful:
        findings.append(Finding("skipped-checkpoint", "warning", f"Passed over {save.folder}, which is damaged."))
    return own


def _by_records(saves: list[Save]) -> tuple[list[Save], list[Save]]:
    """Return the latest recorded run's saves, and the unrecorded ones that it did not find there when it began."""
    runs = {save.folder: save.run for save in saves if save.run}
    # The sort is stable, so a final model comes after the checkpoint of its step.
    recorded = [save for save in saves if save.run]
    newest_first = sorted(recorded, key=lambda save: (runs[save.folder].began, runs[save.folder].step))[::-1]
    latest = runs[newest_first[0].folder]
    own = [save for save in newest_first if runs[save.folder].id == latest.id]
    unrecorded = [save for save in reversed(saves) if save.run is None]
    found = [save for save in unrecorded if save.mark in latest.earlier]
    doubtful = [save for save in unrecorded if save not in found and not any(map(save.has_the_weights_of, own))]
    # It may have resumed from one of those that it found, and have its best checkpoint there.
    logging = next((save for save in own if is_checkpoint_name(save.folder)), None)
    inherited = [save for save in found if save.folder.name == latest.best and logging and _continues(logging, save)]
    return own + inherited, doubtful


def _by_contents(saves: list[Save], output_dir: Path) -> tuple[list[Save], list[Save]]:
    """Return the saves that belong with the checkpoint of the highest step, and the others."""
    checkpoints = [save for save in reversed(saves) if save.folder != output_dir]
    highest = next((save for save in checkpoints if save.state), checkpoints[0])
    own = [save for save in checkpoints if save is highest or not save.state or _continues(highest, save)]
    doubtful = [save for save in checkpoints if save not in own]
    final = saves[-1]
    if final.folder != output_dir:
        return own, doubtful
    ends_in_shards = not highest.stamps and _has_finished(highest) and _is_same_job(final, highest)
    has_its_log = bool(final.state) and _continues(final, highest) and _is_same_job(final, highest)
    if final.has_the_weights_of(highest) or ends_in_shards or has_its_log:
        return [final, *own], doubtful
    is_an_earlier_step = any(map(final.has_the_weights_of, own))
    return own, doubtful if is_an_earlier_step else [*doubtful, final]


def _continues(later: Save, earlier: Save) -> bool:
    """Whether one save's log begins with another's or, if that is empty, the two are of the same job."""
    log = _log_of(earlier.state)
    if log:
        return _log_of(later.state)[: len(log)] == log
    return later.state.get("max_steps") == earlier.state.get("max_steps") and _is_same_job(later, earlier)


def _log_of(state: dict[str, Any]) -> list[str]:
    history = state.get("log_history")
    entries = [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []
    return [str([entry.get(name) for name in _LOGGED]) for entry in entries]  # as text, so that NaN equals NaN


def _is_same_job(first: Save, second: Save) -> bool:
    ours, theirs = saved_arguments(first.folder), saved_arguments(second.folder)
    return all(ours.get(name) == theirs.get(name) for name in (ours.keys() | theirs.keys()) - set(_NOT_OF_THE_JOB))


def _has_finished(save: Save) -> bool:
    return bool(save.state) and save.state.get("global_step") == save.state.get("max_steps")


def _would_load(save: Save) -> bool:
    """Whether a save is sound by itself, whatever a record beside it says. A damaged one is no second reading."""
    known = VerifyContext(reads_state=False, is_foreign=lambda _: False)
    errors = [item for item in Verification(save.folder, known).run().findings if item.severity == "error"]
    files = {str(path) for path in save.folder.glob("*model*")} | {str(save.folder)}
    return not any(finding.file in files for finding in errors)


def _how_to_name(save: Save, output_dir: Path) -> Path:
    """The folder's own path stands for all of it, so the model at its top is named by its file."""
    return next(iter(weight_files_in(save.folder).values())) if save.folder == output_dir else save.folder
