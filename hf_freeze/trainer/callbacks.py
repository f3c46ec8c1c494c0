"""The public callbacks. They only carry options: `entry_points` finds them on the Trainer and does the work."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from transformers import TrainerCallback, TrainingArguments

from ..config.options import FreezeOptions, LintOptions, Options, VerifyOptions
from ..findings import FreezeError
from . import entry_points


class _Callback(TrainerCallback):
    """What the three have in common."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take the options, and wrap Trainer. A callback that is unpickled in another process needs that too."""
        self.__dict__.update(state)
        entry_points.activate()

    def on_train_begin(self, args: TrainingArguments, *_: object, **__: object) -> None:
        """Stop a run that our wrappers have missed, in which nothing would be frozen or checked."""
        if not entry_points.running_call(args):
            raise FreezeError(
                f"{type(self).__name__} could not act, because this Trainer's train() does not call Trainer.train(). "
                "Call super().train() in it, or use hf_freeze.freeze(model, n) before making the Trainer."
            )


def _init_taking(kind: type[Options]) -> Callable[..., None]:
    """Make an __init__ that has the signature of these options, and keeps them."""

    @wraps(kind.__init__)
    def initialize(self: _Callback, *args: Any, **kwargs: Any) -> None:
        try:
            options = kind(*args, **kwargs)
        except TypeError as error:
            # The user called the callback, and has never heard of the options' class.
            raise TypeError(str(error).replace(f"{kind.__name__}.__init__", type(self).__name__)) from None
        self.__setstate__({"_hf_freeze_options": options})

    return initialize


class FreezeTopN(_Callback):
    """Freeze the first `n` decoder layers (the input side) and all that feeds them.

    `n` is a count (40), a count to leave trainable (-8), a share (0.5), or "auto" for the fewest that fit.
    With `train_every=k`, only the last of the other layers and every k-th before it train.
    It brings VerifyCheckpoints and LintConfig along, unless `verify` or `lint` is false.
    """

    __init__ = _init_taking(FreezeOptions)


class VerifyCheckpoints(_Callback):
    """Verify each save before an older one is deleted, resume from a sound one, and stop a run that has diverged."""

    __init__ = _init_taking(VerifyOptions)


class LintConfig(_Callback):
    """Warn of config traps before the engine is built. `ignore` takes codes; `strict` stops on any warning."""

    __init__ = _init_taking(LintOptions)


def callback_for(options: Options) -> TrainerCallback:
    """The callback that carries these options."""
    kind = {FreezeOptions: FreezeTopN, VerifyOptions: VerifyCheckpoints, LintOptions: LintConfig}[type(options)]
    return kind(**vars(options))
