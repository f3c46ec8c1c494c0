"""Every save under Trainer: recorded, verified, and only then pushed or allowed to displace an older one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoints.fingerprints import take_fingerprints
from ..checkpoints.fresh_save import verify_and_record
from ..checkpoints.layout import checkpoints_in, loaded_first, set_aside
from ..checkpoints.record import Record
from ..checkpoints.slim import SharedShards, why_not_slim
from ..checkpoints.values import Fingerprint, StartingWeights
from ..config.settings import RunSettings
from ..engines import ranks
from ..findings import Finding, tell
from ..models.adapters import has_adapters, is_read_by_save
from ..models.tree import frozen_names, unwrapped
from ..planning.disk_space import DiskSpace
from .managed import ManagedTrainer

# LoRA's A matrices get no gradient until B has moved, and a warm-up starts at a rate of zero.
_STEPS_BEFORE_ALL_HAVE_MOVED = 3
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


class CheckpointSaves:
    def __init__(self, trainer: ManagedTrainer, settings: RunSettings, resumed_from: Path | None) -> None:
        """Before the engine is built, while the shapes are still there to read."""
        self.trainer, self.shards = trainer, _shared_shards(trainer, settings, resumed_from)
        trainer.expected_weights(refresh=True)
        self.disk_space = DiskSpace(trainer.model, settings, slim=self.shards is not None)
        self.shown: set[str] = set()

    def take_starting_weights(self) -> None:
        trainer, history = self.trainer, self.trainer.history
        self.first_step = trainer.state.global_step
        self.sound_best = {name: getattr(trainer.state, name) for name in _BEST}
        fingerprints = self._fingerprints(frozen_only=not trainer.verifying) if trainer.verifying or self.shards else {}
        self.in_shards = {name: fingerprints.get(name) for name in frozen_names(trainer.model)}
        if trainer.verifying:
            requested = history.selection.requested if history.selection else ()
            history.start = StartingWeights(fingerprints, set(self.in_shards), set(requested))
            tell(*self.disk_space.check(trainer.args, trainer.state))

    def _fingerprints(self, frozen_only: bool) -> dict[str, Fingerprint]:
        trainer = self.trainer
        return take_fingerprints(trainer.model, trainer.expected_weights(), trainer.engine.shards_weights, frozen_only)

    def save(self, folder: Path, save: Callable[[], None]) -> None:
        trainer = self.trainer
        with trainer.holding_back() as held:
            try:
                # Ahead of the weights, so that even a run killed in mid-save leaves its frozen set on record.
                if trainer.args.should_save:
                    _record(trainer).write(folder)
                with _with_frozen_adapters(trainer), self._slim(folder, self.shards) if self.shards else nullcontext():
                    save()
            except Exception:
                if trainer.is_first_on_machine and (moved := set_aside(folder)):
                    tell(f"the save failed; what it wrote is in {moved}, and no older checkpoint was deleted")
                raise
        if not trainer.verifying or self._is_sound(folder):
            self.sound_best = {name: getattr(trainer.state, name) for name in _BEST}
            for action in held:
                action()

    @contextmanager
    def _slim(self, folder: Path, shards: SharedShards) -> Iterator[None]:
        trainer, frozen = self.trainer, set(frozen_names(self.trainer.model, aliases=True))
        can_link = ranks.run_without_timeout(lambda: not trainer.args.should_save or shards.can_link_into(folder))
        # A callback may have thawed or frozen more, or written to a frozen weight.
        before, now = self.in_shards, self._fingerprints(frozen_only=True)
        self.in_shards = {name: now.get(name) for name in frozen_names(trainer.model)}
        afresh = ranks.on_any(not can_link or before != self.in_shards)

        def write_model(write: Callable[..., None], folder: str, state_dict: Any = None) -> None:
            if trainer.args.should_save:
                state = unwrapped(trainer.model).state_dict() if state_dict is None else state_dict
                shards.save(Path(folder), lambda part: write(folder, state_dict=part), state, frozen, afresh)

        with ExitStack() as undo:
            undo.enter_context(trainer.around(write_model=write_model))
            undo.enter_context(trainer.engine.saving_slim(trainer.wrapped, frozen, folder))
            undo.enter_context(nullcontext() if afresh else trainer.engine.gathering_without(trainer.wrapped, frozen))
            yield

    def _is_sound(self, folder: Path) -> bool:
        trainer, start = self.trainer, self.trainer.history.start
        assert start is not None
        frozen = set(frozen_names(trainer.model))
        start.frozen &= frozen
        if trainer.state.global_step - self.first_step >= _STEPS_BEFORE_ALL_HAVE_MOVED:
            start.should_have_moved = start.fingerprints.keys() - frozen
        findings = _on_all_ranks(lambda: _verify(trainer, folder, start, None))
        errors = [finding for finding in findings if finding.severity == "error"]
        tell(*(finding for finding in findings if finding not in errors and finding.code not in self.shown))
        self.shown.update(finding.code for finding in findings)
        if not errors:
            return True
        moved = set_aside_together(trainer, folder)
        if trainer.state.best_global_step == trainer.state.global_step:
            vars(trainer.state).update(self.sound_best)
        earlier = [path.name for path in checkpoints_in(folder.parent)][-1:]
        kept = f"{earlier[0]} is kept." if earlier else "There is no earlier checkpoint."
        heading = f"{folder.name} is corrupt. It is now {moved.name}, where resume will not pick it. {kept}"
        _tell_corrupt(trainer, errors, heading)
        return False


def _shared_shards(trainer: ManagedTrainer, settings: RunSettings, resumed_from: Path | None) -> SharedShards | None:
    if not (trainer.freezing and trainer.freezing.slim_checkpoints):
        return None
    obstacles = {
        "nothing is frozen": not frozen_names(trainer.model),
        "this Trainer saves its own way": trainer.saves_its_own_way,
        "save_safetensors is off": not getattr(trainer.args, "save_safetensors", True),
    }
    if reason := next(filter(obstacles.get, obstacles), why_not_slim(trainer.model, settings)):
        tell(Finding("slim", "warning", f"Checkpoints are saved in full, not slim: {reason}."))
        return None
    shards = SharedShards()
    # Only shards that were just verified are trusted; others are written afresh.
    if resumed_from is not None and trainer.verifying:
        ranks.run_without_timeout(lambda: shards.adopt(resumed_from) if trainer.args.should_save else None)
    return shards


def save_model(trainer: ManagedTrainer, folder: Path, save: Callable[[], None]) -> None:
    before = _stamp(folder)
    with trainer.holding_back() as held, _with_frozen_adapters(trainer):
        save()
    if trainer.verifying:
        trainer.expected_weights(refresh=True)
        # Since training, the user may have merged or edited the frozen weights on purpose.
        if start := trainer.history.start:
            start = replace(start, frozen=start.frozen & start.requested, requested=set(), should_have_moved=set())
        # Where the save needs no other rank, scripts often call it on the first alone.
        verify = partial(_verify, trainer, folder, start, before)
        findings = _on_all_ranks(verify) if trainer.engine.shards_weights else verify()
        errors = [finding for finding in findings if finding.severity == "error"]
        tell(*(finding for finding in findings if finding not in errors))
        if errors:
            return _tell_corrupt(trainer, errors, f"The model saved in {folder} is corrupt. No checkpoint was touched.")
    for action in held:
        action()
    return None


def set_aside_together(trainer: ManagedTrainer, folder: Path) -> Path:
    moved = ranks.gather(set_aside(folder) if trainer.is_first_on_machine else None)
    return next(filter(None, moved), folder)


def _stamp(folder: Path) -> int | None:
    """Tells a save that wrote nothing from one that wrote over an earlier model."""
    first = loaded_first(folder)
    return first.stat().st_mtime_ns if first and first.exists() else None


def _tell_corrupt(trainer: ManagedTrainer, errors: list[Finding], heading: str) -> None:
    stop = trainer.stops_on_damage
    tell(*[Finding("corrupt-save", "warning", heading)] * (not stop), *errors, heading=heading, stop=stop)


def _record(trainer: ManagedTrainer) -> Record:
    selection = trainer.history.selection
    return Record(frozen=frozen_names(trainer.model), frozen_layers=selection.n if selection else None)


def _on_all_ranks(verify: Callable[[], list[Finding]]) -> list[Finding]:
    ranks.gather("every rank has finished writing")
    return ranks.pooled(ranks.run_without_timeout(verify))


def _verify(trainer: ManagedTrainer, folder: Path, start: StartingWeights | None, before: int | None) -> list[Finding]:
    if not trainer.args.should_save:
        return []
    if not folder.is_dir() or (trainer.engine.may_save_nothing and before is not None and _stamp(folder) == before):
        message = f"save_model() wrote nothing to {folder}. Any weights there are from an earlier save."
        return [Finding("no-weights", "error", message, "Under FSDP, set the state dict type to FULL_STATE_DICT.")]
    return verify_and_record(folder, trainer.expected_weights(), start, _record(trainer), trainer.saves_every_weight)


def _with_frozen_adapters(trainer: ManagedTrainer) -> AbstractContextManager[None]:
    """Trainer has an engine gather a PEFT model without its frozen weights, and so without the adapters we froze."""
    ours = trainer.history.were_trainable
    if not (ours and has_adapters(trainer.model) and trainer.wrapped is not trainer.model):
        return nullcontext()
    base = (name for name in frozen_names(trainer.model, aliases=True) if not is_read_by_save(name))
    return trainer.engine.gathering_without(trainer.wrapped, set(base) - ours)
