"""Where a Trainer that was asked to freeze, verify or lint is picked up. Any other passes straight through."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..config.flags import FreezeFlags, options_from
from ..config.options import FreezeOptions, Options
from ..config.request import requested_options
from ..freezing.quantized import passing_as_unquantized
from ..models.patching import replaced
from ..storage.held_weights import HeldWeights
from .final_saves import save_model, write_model
from .internals import callbacks_of, install_entry_points, placing_after
from .managed import ManagedTrainer
from .prefix_steps import PrefixSteps
from .setup import ModelSetup
from .train import TrainCall

T = TypeVar("T")
_SAVING = "_hf_freeze_saving"
_MOST_CALLBACKS = 100  # a longer list is a data set

_running: list[TrainCall] = []
_is_active = False


def activate() -> None:
    global _is_active
    _is_active = True
    install_entry_points(__init__=_init, train=_train, save_model=_save_model, write_model=_write_model)
    install_entry_points(evaluation_loop=_evaluation_loop)


def init_on_request(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    """From the hook of `hf-freeze run`. The first Trainer is in its __init__ before there is an entry point."""
    if _is_active:
        return original(*args, **kwargs)
    activate()
    return _init(original, trainer, *args, **kwargs)


def running_call(args: Any) -> TrainCall | None:
    return next((call for call in _running if call.trainer.args is args), None)


def _asked_by(sources: Iterable[Any]) -> list[Options]:
    asked = requested_options()
    for source in sources:
        if isinstance(source, FreezeFlags):
            asked += options_from(source)
        elif isinstance(source, list):
            callbacks = (item for item in source[:_MOST_CALLBACKS] if hasattr(item, "_hf_freeze_options"))
            asked += [callback._hf_freeze_options for callback in callbacks]
    return asked


def _managed(trainer: Any) -> ManagedTrainer | None:
    asked = _asked_by([trainer.args, callbacks_of(trainer)])
    return ManagedTrainer(trainer, asked) if asked else None


def _init(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    def prepare() -> None:
        # Already now, so that an evaluate() or a create_optimizer() before train() meets a frozen model.
        if managed := _managed(trainer):
            ModelSetup(managed).before_placement()

    given = [*args, *kwargs.values()]
    if not (asked := _asked_by(given)):
        return original(*args, **kwargs)
    freezes = any(isinstance(options, FreezeOptions) for options in asked)
    with placing_after(trainer, prepare), passing_as_unquantized(given if freezes else ()):
        return original(*args, **kwargs)


def _train(
    original: Callable[..., T], trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> T:
    # An earlier Trainer may have left weights in 16 bits that have been thawed since.
    managed = _managed(trainer)
    if managed is None or managed.freezing is None:
        HeldWeights.of(trainer.model).widen_trainable()
    if managed is None:
        return original(resume_from_checkpoint, *args, **kwargs)
    _running.append(TrainCall(managed))
    try:
        return _running[-1].run(lambda resume: original(resume, *args, **kwargs), resume_from_checkpoint)
    finally:
        _running.pop()


def _evaluation_loop(original: Callable[..., T], trainer: Any, *args: Any, **kwargs: Any) -> T:
    """Before and after train(), a streamed prefix runs ahead too."""
    managed = None if running_call(trainer.args) else _managed(trainer)
    options, selection = (managed.freezing, managed.history.selection) if managed else (None, None)
    if not (managed and options and options.stream_weights and selection):
        return original(*args, **kwargs)
    with ExitStack() as undo:
        steps = PrefixSteps(managed, selection, options, undo)
        steps.start(with_cache=False)
        return steps.evaluation_loop(original, *args, **kwargs)


def _save_model(original: Callable[..., None], trainer: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
    managed, call = _managed(trainer), running_call(trainer.args)
    save = partial(original, output_dir, *args, **kwargs)
    if managed is None:
        return save()
    folder = Path(trainer.args.output_dir if output_dir is None else output_dir)
    with replaced(trainer, _SAVING, True):
        if call and call.saves and call.saves.folder == folder:
            return call.saves.save_weights(save)
        return save_model(managed, folder, save)


def _write_model(original: Callable[..., None], trainer: Any, output_dir: Any = None, state_dict: Any = None) -> None:
    managed, call = _managed(trainer), running_call(trainer.args)
    write = partial(original, output_dir, state_dict=state_dict)
    is_checked_later = _SAVING in vars(trainer) or (call and call.saves and call.saves.folder)
    # A subclass may write more after this call.
    if managed is None or not managed.verifying or is_checked_later or managed.saves_its_own_way:
        return write()
    return write_model(managed, Path(trainer.args.output_dir if output_dir is None else output_dir), state_dict, write)
