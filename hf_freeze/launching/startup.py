"""Copied as sitecustomize.py, so every Python process of the command runs it first.

That process may be of another environment, and may never train. So this needs only the standard library, and imports
nothing of ours or of torch's: a script may still want to set HF_HOME or CUDA_VISIBLE_DEVICES.
"""

from __future__ import annotations

import os
import sys
from functools import partial, wraps

TYPE_CHECKING = False  # importing typing would slow every process down
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_NOT_INSTALLED = f"{sys.executable} cannot import hf_freeze, so it can freeze nothing. Install hf_freeze there too."
_OWN_LOOP = """hf_freeze: warning [no-trainer] An optimizer is at work with no Trainer, so nothing is frozen.
    fix: In a loop of your own, call hf_freeze.freeze(model, n)."""


class TrainerWatch:
    """An import finder that finds nothing itself. It acts on two modules once they have run."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[Any], None]] = {
            "torch.optim.optimizer": self._watch_optimizers,
            "transformers.trainer": self._watch_trainer,
        }
        self.optimizer_hook: Any = None
        self.has_warned = os.environ.get("RANK", "0") != "0"

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self.actions.keys() & sys.modules.keys():
            self.actions[name](sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.actions:
            return None
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        if module.__name__ in self.actions:
            self.actions[module.__name__](module)

    def _watch_optimizers(self, module: Any) -> None:
        if hasattr(module, "register_optimizer_step_post_hook"):
            self.optimizer_hook = module.register_optimizer_step_post_hook(self._warn_of_own_loop)

    def _warn_of_own_loop(self, *_: Any) -> None:
        if not self.has_warned:
            self.has_warned = True
            print(_OWN_LOOP, file=sys.stderr, flush=True)

    def _watch_trainer(self, module: Any) -> None:
        from importlib.util import find_spec

        original = module.Trainer.__init__
        if find_spec("hf_freeze") is None:
            print(f"hf_freeze: warning [not-installed] {_NOT_INSTALLED}", file=sys.stderr, flush=True)

        # Not before a Trainer is made: frameworks patch the class as they start, and our wrappers go on top.
        @wraps(original)
        def initialize(trainer: Any, *args: Any, **kwargs: Any) -> None:
            try:
                from hf_freeze.trainer.entry_points import init_on_request
            except ImportError as error:
                raise SystemExit(f"hf-freeze: error: {_NOT_INSTALLED} ({error})") from error
            if self.optimizer_hook is not None:
                self.optimizer_hook.remove()
            init_on_request(partial(original, trainer), trainer, *args, **kwargs)

        module.Trainer.__init__ = initialize


def _hand_over() -> None:
    """To the sitecustomize that this one hides, if there is one."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = ours


if __name__ == "sitecustomize":
    TrainerWatch().start()
    _hand_over()
