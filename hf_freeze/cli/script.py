"""Running a script that has never heard of this package, with every Trainer in it frozen."""

import importlib.abc
import importlib.machinery
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..config.options import Options
from ..findings import FreezeError

_TRAINER_MODULE = "transformers.trainer"


class _AfterImport(importlib.abc.MetaPathFinder):
    """Waits for the script to import Trainer itself: it may first set HF_HOME or CUDA_VISIBLE_DEVICES."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _TRAINER_MODULE else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: Any) -> None:
                execute(module)
                self.action()

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def run_script(script: Path, arguments: Sequence[str], options: list[Options]) -> int | str:
    """Returns the script's exit status, as `sys.exit` takes it."""

    def attach() -> None:
        from ..trainer import entry_points

        entry_points.activate()
        entry_points.for_every_trainer[:] = options

    if _TRAINER_MODULE in sys.modules:
        attach()
    else:
        sys.meta_path.insert(0, _AfterImport(attach))
    # As `python SCRIPT` would have them.
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            return stop.code
    setup = sys.modules.get("hf_freeze.trainer.setup")
    if not (setup and setup.ModelSetup.has_frozen_a_model) and not {"-h", "--help"} & set(arguments):
        raise FreezeError(
            f"{script} ended without a Trainer having been frozen, so the --freeze flags did nothing. If it has its "
            "own training loop, call hf_freeze.freeze(model, n) in it; if it starts other processes, launch those."
        )
    return 0
