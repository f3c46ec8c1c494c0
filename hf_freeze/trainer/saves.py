"""Every save under Trainer: recorded, verified, and only then pushed or allowed to displace an older one."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoints.fingerprints import take_fingerprints
from ..checkpoints.layout import RECORD_NAME, checkpoints_in, loaded_first, set_aside
from ..checkpoints.record import Record
from ..checkpoints.values import Start
from ..checkpoints.verify import Verification
from ..engines import ranks
from ..engines.deepspeed import DeepSpeed, gathering_without
from ..findings import Finding, announce, say
from ..models.patching import replaced
from ..models.tree import has_adapters
from .context import Context, show, stop_for
from .disk_space import DiskSpace
from .narrower import saving_as_fp32
from .slimmer import Slimmer

# LoRA's A matrices get no gradient until B has moved, and a warm-up starts at a rate of zero.
_STEPS_BEFORE_ALL_HAVE_MOVED = 3
_NETWORK_DISK_LAG_SECONDS = 15
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


class CheckpointSaves:
    def __init__(self, context: Context, undo: ExitStack, resumed_from: Path | None) -> None:
        self.context, self.handle = context, context.handle
        context.blueprint(refresh=True)
        self.slimmer = Slimmer(context, resumed_from)
        self.disk_space = DiskSpace(self.handle, self.slimmer.enabled)
        self.shown: set[str] = set()
        undo.enter_context(self.handle.around("save_checkpoint", self._save))

    def begin(self) -> None:
        state, memory = self.handle.state, self.context.memory
        self.first_step = state.global_step
        self.sound_best = {name: getattr(state, name) for name in _BEST}
        self.slimmer.begin()
        if self.context.verifying:
            frozen = set(self.context.frozen_names())
            ours = frozen.intersection(memory.selection.asked if memory.selection else ())
            fingerprints = take_fingerprints(
                self.handle.model, self.context.blueprint(), self.handle.engine.shards_weights
            )
            memory.start = Start(fingerprints, ours, frozen - ours)
            show(self.disk_space.check())

    def _save(self, save: Callable[..., None], model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        context, handle = self.context, self.handle
        folder = handle.checkpoint_folder(trial)
        with handle.holding_back() as held, replaced(context.memory, "in_checkpoint", True):
            try:
                # Ahead of the weights, so that even a run killed in mid-save leaves its frozen set on record.
                if handle.args.should_save:
                    _record(context).write(folder)
                with _whole_adapters(context), self.slimmer.saving(folder):
                    save(model, trial, *args, **kwargs)
            except Exception:
                if handle.is_first_on_machine and (moved := set_aside(folder)):
                    say(f"the save failed; what it wrote is in {moved}, and no older checkpoint was deleted")
                raise
        if context.verifying and not self._is_sound(folder):
            return
        self.sound_best = {name: getattr(handle.state, name) for name in _BEST}
        for action in held:
            action()

    def _is_sound(self, folder: Path) -> bool:
        handle, start = self.handle, self.context.memory.start
        assert start is not None
        frozen = set(self.context.frozen_names())
        start.frozen &= frozen
        start.otherwise_frozen &= frozen
        if handle.state.global_step - self.first_step >= _STEPS_BEFORE_ALL_HAVE_MOVED:
            start.should_have_moved = start.fingerprints.keys() - frozen
        findings = _verify_on_all_ranks(self.context, folder, start)
        errors = [finding for finding in findings if finding.severity == "error"]
        show(finding for finding in findings if finding not in errors and finding.code not in self.shown)
        self.shown.update(finding.code for finding in findings)
        if not errors:
            return True
        moved = ranks.gather(ranks.together(lambda: set_aside(folder) if handle.is_first_on_machine else None))
        if handle.state.best_global_step == handle.state.global_step:
            vars(handle.state).update(self.sound_best)
        earlier = [path.name for path in checkpoints_in(folder.parent)][-1:]
        heading = (
            f"{folder.name} is corrupt. It is now {next(filter(None, moved), folder).name}, where resume will not "
            f"pick it. {f'{earlier[0]} is kept.' if earlier else 'There is no earlier checkpoint.'}"
        )
        _stop_or_warn(self.context, errors, heading)
        return False


def guarded_save_model(context: Context, folder: Path, save: Callable[[], None]) -> None:
    handle = context.handle
    context.follow_model()
    before = _stamp(folder)
    with handle.holding_back() as held, _whole_adapters(context), saving_as_fp32(context):
        save()
    if context.verifying:
        context.blueprint(refresh=True)
        start = context.memory.start
        if start is not None:
            # Since training, the user may have merged or edited the frozen weights on purpose.
            start = replace(start, frozen=set(), otherwise_frozen=start.frozen, should_have_moved=set())
        # Where the save needs no other rank, scripts often call it on the first alone.
        verify = _verify_on_all_ranks if handle.engine.shards_weights else _verify
        findings = verify(context, folder, start, before)
        errors = [finding for finding in findings if finding.severity == "error"]
        if handle.args.should_save:
            announce(finding for finding in findings if finding not in errors)
        if errors:
            return _stop_or_warn(context, errors, f"The model saved in {folder} is corrupt. No checkpoint was touched.")
    for action in held:
        action()
    return None


def _stamp(folder: Path) -> int | None:
    """Tells a save that wrote nothing from one that wrote over an earlier model."""
    first = loaded_first(folder)
    return first.stat().st_mtime_ns if first and first.exists() else None


def _stop_or_warn(context: Context, errors: list[Finding], heading: str) -> None:
    if context.verifying and context.verifying.on_corrupt == "warn":
        show([Finding("corrupt-save", "warning", heading), *errors])
    else:
        stop_for(errors, heading)


def _record(context: Context) -> Record:
    selection = context.memory.selection
    return Record(frozen=context.frozen_names(), frozen_layers=selection.n if selection else None)


def _verify_on_all_ranks(
    context: Context, folder: Path, start: Start | None, before: int | None = None
) -> list[Finding]:
    ranks.gather("every rank has finished writing")
    by_rank = ranks.gather(ranks.patiently(lambda: _verify(context, folder, start, before)))
    return list(dict.fromkeys(finding for findings in by_rank for finding in findings))


def _verify(context: Context, folder: Path, start: Start | None, before: int | None) -> list[Finding]:
    handle = context.handle
    if not handle.args.should_save:
        return []
    wrote_weights = not handle.engine.shards_weights or isinstance(handle.engine, DeepSpeed) or _stamp(folder) != before
    if not folder.is_dir() or (before is not None and not wrote_weights):
        message = f"save_model() wrote nothing to {folder}. Any weights there are from an earlier save."
        return [Finding("no-weights", "error", message, "Under FSDP, set the state dict type to FULL_STATE_DICT.")]
    (folder / RECORD_NAME).unlink(missing_ok=True)
    for is_last_try in (ranks.on_this_machine() >= ranks.world_size(), True):
        check = Verification(folder, with_bit_sums=True, adapter=has_adapters(handle.model))
        check.run(blueprint=context.blueprint(), start=start, live=True, is_standard=handle.saves_every_weight)
        if check.verdict != "corrupt" or is_last_try:
            break
        time.sleep(_NETWORK_DISK_LAG_SECONDS)
    if check.verdict != "corrupt":
        record, frozen = _record(context), set(context.frozen_names(aliases=True))
        record.frozen_keys = [key for group in check.groups if frozen.issuperset(group.names) for key in group.keys]
        record.digests = check.digests
        with suppress(OSError):  # A disk that is full by now must not cost a sound save.
            record.write(folder)
        if start is not None:
            start.peaks.update({g.names[0]: max(check.tensors[key].peak or 0 for key in g.keys) for g in check.groups})
    return check.findings


@contextmanager
def _whole_adapters(context: Context) -> Iterator[None]:
    """Under ZeRO-3, Trainer gathers a PEFT model without its frozen weights, and so without the adapters we froze."""
    handle, ours = context.handle, context.memory.frozen_by_us
    with ExitStack() as undo:
        is_zero3 = (
            isinstance(handle.engine, DeepSpeed) and handle.engine.shards_weights and handle.wrapped is not handle.model
        )
        if is_zero3 and ours and has_adapters(handle.model):
            saved = ("modules_to_save", "original_module", "token_adapter")
            base = [name for name in context.frozen_names(aliases=True) if name not in ours]
            undo.enter_context(
                gathering_without(handle.wrapped, {n for n in base if not any(part in n for part in saved)})
            )
        yield
