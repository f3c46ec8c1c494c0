"""Where a Trainer that was asked to freeze, verify or lint is picked up. Any other passes straight through.

Callbacks cannot do this job: none is called between model_init and the optimizer, or around a save. So five methods
of Trainer's class are wrapped.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import Trainer, TrainingArguments

from ..config.flags import FreezeFlags, options_from
from ..config.options import FreezeOptions, Options
from ..config.request_in_environment import requested_options
from ..freezing.quantized import hiding_quantization
from ..models.patching import Patch, replaced
from ..storage.held_weights import HeldWeights
from .final_saves import save_model, write_model
from .internals import Step, around_every_trainer, before_placing_reference, callbacks_of, placing_after
from .managed import ManagedTrainer
from .reference import share_with_reference
from .resume import ResumeRequest
from .schedule_steps import ScheduleSteps
from .setup import ModelSetup
from .train import TrainCall

T = TypeVar("T")
_IS_IN_SAVE_MODEL = "_hf_freeze_saving"
_MOST_CALLBACKS = 100  # a longer list is a data set

_running: list[TrainCall] = []
_patches: list[Patch] = []


def activate() -> None:
    """Wrap Trainer's class, unless that has been done."""
    if _patches:
        return
    _wrap("__init__", _init)
    _wrap("train", _train)
    _wrap("evaluation_loop", _evaluation_loop)
    _wrap("save_model", _save_model)
    _wrap("write_model", _write_model)


def _wrap(step: str, wrapper: Callable[..., Any]) -> None:
    if patch := around_every_trainer(step, wrapper):
        _patches.append(patch)


def deactivate() -> None:
    """Take the wrappers off Trainer's class again."""
    while _patches:
        _patches.pop().remove()


def init_on_request(original: Step, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Called by the hook of `hf-freeze run`, with a first Trainer that is in its __init__ before that is wrapped."""
    if _patches:
        return original(*args, **kwargs)
    activate()
    return _init(original, trainer, *args, **kwargs)


def running_call(args: TrainingArguments) -> TrainCall | None:
    """The train() call that is under way with these very arguments, if there is one."""
    return next((call for call in _running if call.trainer.args is args), None)


def _asked_by(sources: Iterable[object]) -> list[Options]:
    """The options of `hf-freeze run`, and of any of our arguments or lists of our callbacks among the sources."""
    asked = requested_options()
    for source in sources:
        if isinstance(source, FreezeFlags):
            asked += options_from(source)
        elif isinstance(source, list):
            for item in source[:_MOST_CALLBACKS]:
                if hasattr(item, "_hf_freeze_options"):
                    asked.append(item._hf_freeze_options)
    return asked


def _managed(trainer: Trainer) -> ManagedTrainer | None:
    """The Trainer with its hf_freeze options, or None if it has asked for nothing."""
    asked = _asked_by([trainer.args, callbacks_of(trainer)])
    return ManagedTrainer(trainer, asked) if asked else None


def _init(original: Step, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Freeze before the model is placed. An evaluate() or a create_optimizer() before train() then finds it frozen."""
    given = [*args, *kwargs.values()]
    asked = _asked_by(given)
    if not asked:
        return original(*args, **kwargs)

    def prepare() -> None:
        if managed := _managed(trainer):
            ModelSetup(managed).before_placement()
            if managed.freezing:
                before_placing_reference(trainer, partial(share_with_reference, managed))

    freezes = any(isinstance(options, FreezeOptions) for options in asked)
    with placing_after(trainer, prepare), hiding_quantization(given if freezes else ()):
        return original(*args, **kwargs)


def _train(
    original: Callable[..., T],
    trainer: Trainer,
    resume_from_checkpoint: ResumeRequest = None,
    *args: Any,
    **kwargs: Any,
) -> T:
    """Wraps Trainer.train(): run it through a TrainCall if the Trainer has asked for anything."""
    managed = _managed(trainer)
    if managed is None or managed.freezing is None:
        # An earlier Trainer may have left weights in 16 bits that have been thawed since.
        HeldWeights.of(trainer.model).recast.widen_thawed()
    if managed is None:
        return original(resume_from_checkpoint, *args, **kwargs)
    call = TrainCall(managed)
    is_trial = (args[0] if args else kwargs.get("trial")) is not None  # of a search for hyperparameters
    _running.append(call)
    try:
        return call.run(lambda resume_from: original(resume_from, *args, **kwargs), resume_from_checkpoint, is_trial)
    finally:
        _running.pop()


def _evaluation_loop(original: Callable[..., T], trainer: Trainer, *args: Any, **kwargs: Any) -> T:
    """Let the batches of an evaluation before or after train() share streamed layers. Inside it they do already."""
    managed = None if running_call(trainer.args) else _managed(trainer)
    if managed is None or managed.freezing is None or not managed.freezing.stream_weights:
        return original(*args, **kwargs)
    if managed.history.selection is None:  # "auto" has not chosen yet
        return original(*args, **kwargs)
    with ExitStack() as undo:
        steps = ScheduleSteps(managed, managed.history.selection, managed.freezing, undo)
        steps.start(with_cache=False)
        undo.enter_context(managed.around(compute_loss=steps.compute_loss))
        return steps.evaluation_loop(original, *args, **kwargs)


def _save_model(original: Step, trainer: Trainer, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
    """Treat the save as a part of the checkpoint that is being written, or else as a final one."""
    save = partial(original, output_dir, *args, **kwargs)
    managed = _managed(trainer)
    if managed is None:
        return save()
    folder, call = _folder(trainer, output_dir), running_call(trainer.args)
    with replaced(trainer, _IS_IN_SAVE_MODEL, True):
        if call and call.saves and call.saves.folder == folder:
            return call.saves.save_weights(save)
        return save_model(managed, folder, save)


def _write_model(
    original: Step, trainer: Trainer, output_dir: str | None = None, state_dict: dict[str, torch.Tensor] | None = None
) -> None:
    """Verify what a script writes by calling Trainer._save itself."""
    write = partial(original, output_dir, state_dict=state_dict)
    managed, call = _managed(trainer), running_call(trainer.args)
    is_in_checkpoint = call is not None and call.saves is not None and call.saves.folder is not None
    is_verified_later = is_in_checkpoint or _IS_IN_SAVE_MODEL in vars(trainer)
    # A subclass that saves its own way may write more after this call.
    if managed is None or not managed.verifying or is_verified_later or managed.behaviour.saves_its_own_way:
        return write()
    return write_model(managed, _folder(trainer, output_dir), write, has_own_state=state_dict is not None)


def _folder(trainer: Trainer, output_dir: str | None) -> Path:
    return Path(trainer.args.output_dir if output_dir is None else output_dir)
