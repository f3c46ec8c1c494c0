"""Which saved folder is exported: the one that was named, or a run's best or newest sound one."""

from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints.layout import (
    TRAINER_STATE,
    checkpoints_in,
    is_checkpoint_name,
    is_training_state,
    loaded_first,
    survey,
)
from ..checkpoints.stored import Damaged, read_json
from ..checkpoints.verify import Verification, VerifyContext
from ..findings import Finding, FreezeError
from ..models.adapters import ADAPTER_CONFIG
from ..text import some


class Chosen(NamedTuple):
    """The folder to export."""

    folder: Path
    reason: str  # why it was taken, if there was a choice
    is_in_shards: bool  # only DeepSpeed's or FSDP's own files hold its weights
    state: dict[str, Any]  # the trainer_state.json that goes with it, or nothing


def choose(path: Path, trust_remote_code: bool, findings: list[Finding]) -> Chosen:
    """Return the first sound folder among those that `path` stands for. One that is passed over gets a warning."""
    if not path.is_dir():
        raise FreezeError(f"{path} is not a folder. Give a checkpoint, an adapter, or a run's output folder.")
    checkpoints = checkpoints_in(path)
    newest_state = next(filter(None, map(trainer_state, reversed(checkpoints))), {})
    problems: list[str] = []
    for folder, reason in _candidates(path, checkpoints, newest_state).items():
        if loaded_first(folder):
            problem = _why_unsound(folder, trust_remote_code, as_shards=False)
        elif _named_adapters(folder):
            problem = f"It has only named adapters. Give the folder of one: {some(_named_adapters(folder))}."
        else:
            problem = "It has no weights."
        is_in_shards = bool(problem) and _has_engine_shards(folder)
        if is_in_shards:
            problem = _why_unsound(folder, trust_remote_code, as_shards=True)
        if not problem:
            findings += [Finding("skipped-checkpoint", "warning", f"Passed over {text}") for text in problems]
            findings += _adapters_left_out(folder)
            findings += _sign_of_two_runs(checkpoints) if folder != path else []
            return Chosen(folder, reason, is_in_shards, trainer_state(folder) or newest_state)
        problems.append(f"{folder}: {problem}")
    raise FreezeError("There is nothing sound to export.\n" + "\n".join(problems))


def _candidates(path: Path, checkpoints: list[Path], newest_state: dict[str, Any]) -> dict[Path, str]:
    """Return the folders to try, in order, each with the reason for taking it."""
    if not checkpoints:
        return {path: ""}
    candidates = {}
    best_name = Path(str(newest_state.get("best_model_checkpoint"))).name  # the run may have been moved since
    if path / best_name in checkpoints:
        candidates[path / best_name] = "the run's best checkpoint"
    final_weights = loaded_first(path)
    # An older one is from before a resume, or from another run.
    if final_weights and _written_at(final_weights) >= _written_at(checkpoints[-1] / TRAINER_STATE):
        candidates[path] = "the run's final model"
    for checkpoint in reversed(checkpoints):
        candidates.setdefault(checkpoint, "the run's newest sound checkpoint")
    return candidates


def _sign_of_two_runs(checkpoints: list[Path]) -> list[Finding]:
    """Warn if an earlier step was saved after the last one. A copy can look so too, so the times do not choose."""
    last_written = max(reversed(checkpoints), key=lambda folder: _written_at(folder / TRAINER_STATE))
    if last_written == checkpoints[-1] or not (checkpoints[-1] / TRAINER_STATE).exists():
        return []
    message = f"{last_written} was written after {checkpoints[-1].name}, so this folder may hold two runs."
    return [Finding("stale-file", "warning", message, "If the wrong one was taken, name the checkpoint itself.")]


def _named_adapters(folder: Path) -> list[str]:
    """Return the subfolders in which peft has saved adapters that are not called "default"."""
    subfolders = sorted(path.parent for path in folder.glob(f"*/{ADAPTER_CONFIG}"))
    return [str(subfolder) for subfolder in subfolders if not is_checkpoint_name(subfolder)]


def _adapters_left_out(folder: Path) -> list[Finding]:
    """Warn of the adapters that a folder holds beside the weights that are exported."""
    adapter = loaded_first(folder, adapter=True)
    if adapter and adapter != loaded_first(folder):
        message = f"{folder} holds a model and an adapter. The model is exported, and the adapter is not merged."
        return [Finding("stale-file", "warning", message, "To merge it, move its files to a folder, and give that.")]
    # TRL's "ref" is its frozen reference.
    others = [subfolder for subfolder in _named_adapters(folder) if Path(subfolder).name != "ref"]
    if adapter and others:
        message = f'The adapter called "default" is exported, and not {some(others)}.'
        return [Finding("stale-file", "warning", message, "If another one trained, give its folder.")]
    return []


def _written_at(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0


def trainer_state(folder: Path) -> dict[str, Any]:
    """Return a folder's trainer_state.json, or nothing if it cannot be read."""
    try:
        return read_json(folder / TRAINER_STATE)
    except (Damaged, OSError):
        return {}


def _has_engine_shards(folder: Path) -> bool:
    return survey(folder, has_weights=False).consolidation is not None


def _why_unsound(folder: Path, trust_remote_code: bool, as_shards: bool) -> str | None:
    """Verify a folder's weights, or its engine's shards. What only a resume needs is neither read nor missed."""
    known = VerifyContext(trust_remote_code=trust_remote_code, has_weights=not as_shards, reads_state=as_shards)
    for finding in Verification(folder, known).run().findings:
        file = Path(finding.file or "")
        is_for_resume = is_training_state(file) or is_training_state(file.parent)
        is_in_subfolder = file.parent != folder
        matters = is_in_subfolder if as_shards else not is_for_resume
        if finding.severity == "error" and matters:
            return finding.message
    return None
