"""The start-up hook of `hf-freeze run`: it makes the first Trainer in a process pick up the --freeze flags.

This file is copied as sitecustomize.py onto PYTHONPATH, so every Python process of the command runs it first.
That process may be of another environment, and may never train. So this needs only the standard library, and imports
nothing of ours or of torch's: a script may still want to set HF_HOME or CUDA_VISIBLE_DEVICES.
"""

from __future__ import annotations

import os
import sys
from functools import partial, wraps

TYPE_CHECKING = False  # importing typing would slow every process down
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from torch.utils.hooks import RemovableHandle

STREAMS_VARIABLE = "HF_FREEZE_STREAMS"  # it is set if the flags ask for stream_weights
_NOT_INSTALLED = f"{sys.executable} cannot import hf_freeze, so it can freeze nothing. Install hf_freeze there too."
_OWN_LOOP = """hf_freeze: warning [no-trainer] An optimizer is at work with no Trainer, so nothing is frozen.
    fix: In a loop of your own, call hf_freeze.freeze(model, n)."""


class TrainerWatch:
    """An import hook that wraps `Trainer.__init__`, and warns if an optimizer steps before any Trainer is made."""

    def __init__(self) -> None:
        # What to do with each watched module, by its name, once it has been imported.
        self.after_import: dict[str, Callable[[ModuleType], None]] = {
            "torch.optim.optimizer": self._watch_optimizers,
            "transformers.trainer": self._watch_trainer,
            "trl.scripts.utils": _seed_trls_split,
        }
        if os.environ.get(STREAMS_VARIABLE):
            self.after_import["transformers.modeling_utils"] = self._watch_loading
        self.optimizer_hook: RemovableHandle | None = None
        self.should_warn = os.environ.get("RANK", "0") == "0"  # of a loop without a Trainer: once, on rank 0

    def start(self) -> None:
        """Join Python's import finders, and act at once on the watched modules that are already imported."""
        sys.meta_path.insert(0, self)
        for name, action in self.after_import.items():
            if name in sys.modules:
                action(sys.modules[name])

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Let the finders after this one find a watched module, and make its loader run our action after it."""
        if name not in self.after_import:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            if not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                loader: Any = spec.loader
                loader.exec_module = partial(self._execute_then_act, loader.exec_module)
                return spec
        return None

    def _execute_then_act(self, exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
        """Execute a module with its loader's own `exec_module`, then run its action in `after_import`, if any."""
        exec_module(module)
        if module.__name__ in self.after_import:  # one loader may serve many modules
            self.after_import[module.__name__](module)

    def _watch_optimizers(self, module: ModuleType) -> None:
        """Have every optimizer's step warn of a training loop without a Trainer."""
        if hasattr(module, "register_optimizer_step_post_hook"):
            self.optimizer_hook = module.register_optimizer_step_post_hook(self._warn_of_own_loop)

    def _warn_of_own_loop(self, *_: object) -> None:
        """Warn, once, that an optimizer has stepped before any Trainer was made."""
        if self.should_warn:
            self.should_warn = False
            print(_OWN_LOOP, file=sys.stderr, flush=True)

    def _watch_loading(self, module: ModuleType) -> None:
        """Send every from_pretrained through `load_for_streaming`, which keeps the model off the GPU."""
        original = module.PreTrainedModel.from_pretrained.__func__

        @wraps(original)
        def from_pretrained(kind: type, *args: Any, **kwargs: Any) -> Any:
            load_for_streaming = _import_ours("trainer.streamed_loading", "load_for_streaming")
            return load_for_streaming(partial(original, kind), *args, **kwargs)

        module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)

    def _watch_trainer(self, module: ModuleType) -> None:
        """Wrap `Trainer.__init__` until the first Trainer is made, and pass that Trainer to `init_on_request`.

        `init_on_request` applies the --freeze flags, and installs the permanent wrappers that serve later Trainers.
        It is not called at import, because frameworks patch Trainer as they start, and ours must wrap their patches.
        """
        from importlib.util import find_spec

        if find_spec("hf_freeze") is None:
            print(f"hf_freeze: warning [not-installed] {_NOT_INSTALLED}", file=sys.stderr, flush=True)

        trainer_class = module.Trainer  # kept, as a framework may give the name to a subclass
        original_init = trainer_class.__init__
        is_waiting = True

        # Patched by plain assignment, since this file cannot import hf_freeze.models.patching.
        @wraps(original_init)
        def init_first_trainer(trainer: Any, *args: Any, **kwargs: Any) -> None:
            nonlocal is_waiting
            if not is_waiting:  # reached through other code that has wrapped this function, or kept it
                original_init(trainer, *args, **kwargs)
                return
            init_on_request = _import_ours("trainer.entry_points", "init_on_request")
            is_waiting = False
            if self.optimizer_hook is not None:
                self.optimizer_hook.remove()
            # If other code has wrapped this function in turn, putting the original back would remove theirs too.
            if vars(trainer_class).get("__init__") is init_first_trainer:
                trainer_class.__init__ = original_init
            init_on_request(partial(original_init, trainer), trainer, *args, **kwargs)

        trainer_class.__init__ = init_first_trainer


def _seed_trls_split(module: ModuleType) -> None:
    """Make `test_split_size` hold out the same rows on every rank and after a resume, in TRL's own scripts.

    They split before anything is seeded, by numpy's global state. Trainer seeds that again later.
    """
    if os.path.dirname(os.path.abspath(sys.argv[0])) == os.path.dirname(str(module.__file__)):
        import numpy

        numpy.random.seed(0)


def _import_ours(module: str, function: str) -> Callable[..., Any]:
    """Import a function of hf_freeze's, or end the process, which would otherwise train with nothing frozen."""
    from importlib import import_module

    try:
        found: Callable[..., Any] = getattr(import_module(f"hf_freeze.{module}"), function)
    except ImportError as error:
        raise SystemExit(f"hf-freeze: error: {_NOT_INSTALLED} ({error})") from error
    return found


def _import_hidden_sitecustomize() -> None:
    """Run the environment's own sitecustomize, if it has one, which this file shadows on sys.path.

    This file's folder is taken off sys.path for that, and stays off.
    """
    this_folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != this_folder]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = this_module  # the import that is running this file expects to find it


if __name__ == "sitecustomize":
    TrainerWatch().start()
    _import_hidden_sitecustomize()
