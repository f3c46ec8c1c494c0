"""Where a Trainer that was asked to freeze, verify or lint is picked up. Any other passes straight through."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from ..config.flags import FreezeFlags, options_from
from ..config.options import FreezeOptions, LintOptions, Options, VerifyOptions
from ..config.parsing import AUTO
from ..findings import FreezeError
from .context import Context, Memory
from .freezer import freeze_model
from .internals import Handle, callbacks_of, install_entry_points
from .run import Run
from .saves import guarded_save_model

T = TypeVar("T")

for_every_trainer: list[Options] = []  # filled by `hf-freeze run`
models_frozen = 0
_memories: "WeakKeyDictionary[Any, Memory]" = WeakKeyDictionary()
_running: list[Any] = []


def activate() -> None:
    install_entry_points(__init__=_init, train=_train, save_model=_save_model)


def is_running(args: Any) -> bool:
    return any(args is running for running in _running)


def _context(trainer: Any) -> Context | None:
    asked = [
        callback._hf_freeze_options for callback in callbacks_of(trainer) if hasattr(callback, "_hf_freeze_options")
    ]
    asked += for_every_trainer + (options_from(trainer.args) if isinstance(trainer.args, FreezeFlags) else [])
    if not asked:
        return None
    freezing, verifying, linting = (_only(asked, kind) for kind in (FreezeOptions, VerifyOptions, LintOptions))
    if freezing is not None:
        verifying = verifying or (VerifyOptions() if freezing.verify else None)
        linting = linting or (LintOptions() if freezing.lint else None)
    return Context(Handle(trainer), _memories.setdefault(trainer, Memory()), freezing, verifying, linting)


def _only(asked: list[Options], kind: type[T]) -> Any:
    found = list(dict.fromkeys(options for options in asked if isinstance(options, kind)))
    if len(found) > 1:
        raise FreezeError(
            f"This Trainer has two different requests, by callback or by flag: {found[0]} and {found[1]}. Keep one."
        )
    return found[0] if found else None


def _count_freeze(context: Context) -> None:
    global models_frozen
    models_frozen += context.memory.selection is not None


def _init(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    context = _context(trainer)
    # Already now, so that an evaluate() or a create_optimizer() before train() meets a frozen model.
    if context and context.freezing and context.freezing.n != AUTO and not context.handle.rebuilds_model:
        freeze_model(context, context.freezing)
        _count_freeze(context)


def _train(
    original: Callable[..., T], trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> T:
    context = _context(trainer)
    if context is None:
        return original(resume_from_checkpoint, *args, **kwargs)
    _running.append(trainer.args)
    try:
        return Run(context).train(lambda resume: original(resume, *args, **kwargs), resume_from_checkpoint)
    finally:
        _running.pop()
        _count_freeze(context)


def _save_model(original: Callable[..., None], trainer: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
    context = _context(trainer)
    if context is None or context.memory.in_checkpoint:
        return original(output_dir, *args, **kwargs)
    folder = Path(trainer.args.output_dir if output_dir is None else output_dir)
    return guarded_save_model(context, folder, lambda: original(output_dir, *args, **kwargs))
