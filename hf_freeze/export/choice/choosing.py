"""Which save is exported: the one that was named, or the latest run's best or newest sound one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...checkpoints.files.folder_survey import is_checkpoint_name, is_training_state, readable_tensors, survey
from ...checkpoints.files.loader_files import settings_files
from ...checkpoints.records.record import Record, usable_record
from ...checkpoints.records.run_saves import Save, save_at, saves_in
from ...checkpoints.records.stamps import ADAPTER, MODEL, weight_files_in
from ...checkpoints.verifying.verify import Verification
from ...checkpoints.verifying.verify_context import VerifyContext
from ...findings import Finding, FreezeError
from ...models.adapters import ADAPTER_CONFIG
from .latest_run import saves_of_latest_run

_REFERENCE = "ref/"  # TRL's frozen copy of an adapter


class NothingSound(FreezeError):
    """Every save that could be meant is damaged."""

    def __init__(self, problems: list[str]) -> None:
        self.problems = "\n".join(problems)
        super().__init__(f"There is nothing sound to export.\n{self.problems}")


class Chosen(NamedTuple):
    """The weights to export."""

    save: Save
    place: str | None  # of its weights, as `stamps` names them; None if only an engine's own files hold them
    reason: str  # why it was taken, if there was a choice
    state: dict[str, Any]  # the trainer_state.json that goes with it, or nothing
    final: Save | None  # the run's final save, if a checkpoint was chosen in its place

    @property
    def record(self) -> Record | None:
        return self.save.record

    @property
    def folder(self) -> Path:
        """The folder of the weights: the save's, or a named adapter's inside it."""
        return self.save.folder / self.place if self.place and self.place.endswith("/") else self.save.folder

    def homes(self) -> list[Path]:
        """Return the folders in which the run's tokenizer and the like may be, the last word first."""
        homes = [*([self.final.folder] if self.final else []), self.folder, self.save.folder]
        if is_checkpoint_name(self.save.folder) and not self.final:
            top = save_at(self.save.folder.resolve().parent)  # a script may save its tokenizer only there
            own = self.save.run
            is_another_runs = own and top.stamps and (top.run.id != own.id if top.run else top.mark in own.earlier)
            homes += [] if is_another_runs else [top.folder]
        return list(dict.fromkeys(homes))

    def left_by_other_runs(self) -> set[Path]:
        """Return the settings files of those folders that were there before the run, and that it did not write."""
        runs = {save.folder: save.run for save in (self.save, self.final) if save and save.run}
        found = self.save.run.found_files if self.save.run else []
        left: set[Path] = set()
        for home in self.homes():
            written = runs[home].written_files if home in runs else []
            files = settings_files(home).items()
            left.update(path for path, digest in files if digest in found and path.name not in written)
        return left


def choose(path: Path, trust_remote_code: bool, findings: list[Finding]) -> Chosen:
    """Return the first sound save among those that `path` stands for. One that is passed over gets a warning."""
    if not path.exists():
        raise FreezeError(f"{path} is not a folder. Give a checkpoint, an adapter, or a run's output folder.")
    named = _named_weights(path)
    saves = [named[0]] if named else saves_of_latest_run(saves_in(path) or [save_at(path)], path, findings)
    state = _latest_state(saves, path)
    has_choice = not named and any(save.folder != path for save in saves)
    candidates = _candidates(saves, state, path) if has_choice else [(saves[0], "")]
    problems: list[str] = []
    for save, reason in candidates:
        place = named[1] if named else _place_that_trained(save)
        problem = _why_unsound(save.folder, place, trust_remote_code) if place else "It has no weights."
        if problem and survey(save.folder, has_weights=False).consolidation:
            place, problem = None, _why_unsound(save.folder, None, trust_remote_code)
        if not problem:
            findings += [Finding("skipped-checkpoint", "warning", f"Passed over {text}") for text in problems]
            final = saves[0] if saves[0].folder == path != save.folder and not named else None
            return Chosen(save, place, reason, _latest_state([save], path) or state, final)
        problems.append(f"{save.folder}: {problem}")
    raise NothingSound(problems)


def _latest_state(newest_first: list[Save], top: Path) -> dict[str, Any]:
    """Return the last train() call's trainer_state.json. One at the top is rewritten only on request, so comes last."""
    latest = newest_first[0].run
    for save in sorted(newest_first, key=lambda save: save.folder == top):
        is_of_that_call = latest is None or save.run is None or save.run.began == latest.began
        if save.state and is_of_that_call and (save.run is None or save.state.get("global_step") == save.run.step):
            return save.state
    return {}


def _named_weights(path: Path) -> tuple[Save, str] | None:
    """Return the save and the place that a file of weights, or a named adapter's folder, stands for."""
    folder = path.parent if path.is_file() else path
    parent, place = folder.resolve().parent, f"{folder.resolve().name}/"
    if usable_record(folder) is None and _holds_named_adapter(parent, place):
        return save_at(folder.parent if folder.parent.resolve() == parent else parent), place
    if path.is_dir():
        return None
    for place, file in weight_files_in(folder).items():
        if file.name == path.name and not place.endswith("/"):
            return save_at(folder), place
    raise FreezeError(f"{path} is not a folder, nor the file of weights or the index that a loader would open in one.")


def _holds_named_adapter(folder: Path, place: str) -> bool:
    """Whether a subfolder's adapter is a part of the folder's save, and not a save of its own."""
    if not (folder / place / ADAPTER_CONFIG).exists() or place not in weight_files_in(folder):
        return False
    record = usable_record(folder)
    if record and record.stamps:
        return place in record.stamps
    return is_checkpoint_name(folder) or (folder / ADAPTER_CONFIG).exists()


def _candidates(newest_first: list[Save], state: dict[str, Any], top: Path) -> list[tuple[Save, str]]:
    """Return the saves to try, in order, each with the reason for taking it."""
    candidates: dict[Path, tuple[Save, str]] = {}
    for save, reason in _in_order_of_choice(newest_first, state, top):
        candidates.setdefault(save.folder, (save, reason))
    return list(candidates.values())


def _in_order_of_choice(newest_first: list[Save], state: dict[str, Any], top: Path) -> Iterator[tuple[Save, str]]:
    run = newest_first[0].run
    best_name = run.best if run else Path(str(state.get("best_model_checkpoint"))).name  # it may have been moved since
    checkpoints = [save for save in newest_first if save.folder != top]
    yield from ((save, "the run's best checkpoint") for save in checkpoints if save.folder.name == best_name)
    for save in newest_first:
        if save in checkpoints:
            yield save, "the run's newest sound checkpoint"
            continue
        # A final save rounds master weights to nearest.
        if checkpoints and save.has_the_weights_of(checkpoints[0]) and _size(checkpoints[0]) > _size(save):
            yield checkpoints[0], "which has the master weights of the run's final model"
        yield save, "the run's final model"


def _size(save: Save) -> int:
    return sum(tensor.n_bytes for tensor in readable_tensors(save.folder).values())


def _place_that_trained(save: Save) -> str | None:
    """Return which of a save's sets of weights is the model that trained. Raise if there are two readings."""
    files, record = weight_files_in(save.folder), save.record
    if record and record.run and record.digests:  # what it has not verified was left there by an earlier save
        files = {place: file for place, file in files.items() if _is_verified(place, record)}
    if save.run:
        # peft gives each adapter a subfolder, but the default one. transformers saves its active one at the top.
        trained = [f"{name}/" if f"{name}/" in files else ADAPTER for name in save.run.adapters] or [MODEL]
        files = {place: file for place, file in files.items() if place in trained} or files
        if len(save.run.adapters) > 1:
            raise _two_readings(f"{len(trained)} adapters were in use together, and an export merges one", files)
    if len(files) > 1:
        files.pop(_REFERENCE, None)
    if len(files) > 1:
        raise _two_readings(f"Nothing shows which of the weights in {save.folder} trained", files)
    return next(iter(files), None)


def _is_verified(place: str, record: Record) -> bool:
    starts = {MODEL: ("model", "pytorch_model-", "pytorch_model."), ADAPTER: ("adapter_model",)}.get(place, (place,))
    return any(name.startswith(starts) for name in record.digests)


def _two_readings(problem: str, files: dict[str, Path]) -> FreezeError:
    return FreezeError(f"{problem}. Give the one that you mean:\n" + "\n".join(f"  {file}" for file in files.values()))


def _why_unsound(folder: Path, place: str | None, trust_remote_code: bool) -> str | None:
    """Verify a folder's weights, or its engine's shards. What only a resume needs is neither read nor missed."""
    as_shards = place is None
    known = VerifyContext(
        trust_remote_code=trust_remote_code, adapter=place != MODEL, has_weights=not as_shards, reads_state=as_shards
    )
    for finding in Verification(folder, known).run().findings:
        file = Path(finding.file or "")
        is_for_resume = is_training_state(file) or is_training_state(file.parent)
        is_in_subfolder = file.parent != folder
        matters = is_in_subfolder if as_shards else not is_for_resume
        if finding.severity == "error" and matters:
            return finding.message
    return None
