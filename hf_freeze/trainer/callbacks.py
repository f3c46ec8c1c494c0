"""The public callbacks. They only carry options: `session` finds them on the Trainer and does the work."""

import os
from typing import Any

from transformers import TrainerCallback

from ..findings import FreezeError
from ..lint.check import checked_codes
from ..options import DEFAULT_CACHE_SIZE, Amount, FreezeOptions, LintOptions, Patterns, Request, VerifyOptions, switch
from . import session
from .flags import Options


class _Callback(TrainerCallback):
    def __init__(self, options: Options) -> None:
        self._hf_freeze_options = options
        session.activate()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        session.activate()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not session.is_running(args):
            raise FreezeError(
                f"{type(self).__name__} could not act, because this Trainer's train() does not call Trainer.train(). "
                "Call super().train() in it, or use hf_freeze.freeze(model, n) before making the Trainer."
            )


class FreezeTopN(_Callback):
    """Freeze the first `n` decoder layers (the input side) and all that feeds them.

    `n` is a count (40), a count to leave trainable (-8), a share (0.5), or "auto" for the fewest that fit.
    It brings VerifyCheckpoints and LintConfig along, unless `verify` or `lint` is false.
    """

    def __init__(
        self,
        n: Amount,
        *,
        also: Patterns = (),
        keep: Patterns = (),
        layers_path: str | None = None,
        verify: bool = True,
        lint: bool = True,
        slim_checkpoints: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: str | int = DEFAULT_CACHE_SIZE,
        seq_len: int | None = None,
        gpu_memory: str | int | None = None,
    ) -> None:
        request = Request.of(n, also, keep, layers_path)
        super().__init__(
            FreezeOptions.of(request, verify, lint, slim_checkpoints, cache_dir, cache_size, seq_len, gpu_memory)
        )


class VerifyCheckpoints(_Callback):
    """Verify each save before an older one is deleted, resume from a sound one, and stop a run that has diverged."""

    def __init__(self, on_corrupt: str = "stop") -> None:
        super().__init__(VerifyOptions(on_corrupt))


class LintConfig(_Callback):
    """Warn of config traps before the engine is built. `ignore` takes codes; `strict` stops on any warning."""

    def __init__(self, ignore: Patterns = (), strict: bool = False) -> None:
        super().__init__(LintOptions(checked_codes(ignore), switch(strict, "strict")))


def callback_for(options: Options) -> TrainerCallback:
    kind = {FreezeOptions: FreezeTopN, VerifyOptions: VerifyCheckpoints, LintOptions: LintConfig}[type(options)]
    callback: _Callback = object.__new__(kind)
    _Callback.__init__(callback, options)
    return callback
