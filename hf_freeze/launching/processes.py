"""Running a script in this process, or a command in another, as if we were not in between."""

import os
import runpy
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..findings import FreezeError
from ..text import cause
from .request_files import VARIABLE
from .signals import SignalForwarder
from .startup import TrainerWatch


def run_script(words: Sequence[str], environment: Mapping[str, str]) -> int | str:
    """Run a Python script in this process with these variables set. Return its status, as `sys.exit` takes it."""
    # Python has already started, so our sitecustomize.py will not run. Install its import hook, which patches
    # Trainer, directly. If VARIABLE is set, an outer `hf-freeze run` has installed it already.
    if environment and VARIABLE not in os.environ:
        TrainerWatch().start()
    old_values = {name: os.environ[name] for name in environment if name in os.environ}
    os.environ.update(environment)
    # Set sys.argv and sys.path as `python SCRIPT` would.
    sys.argv = list(words)
    sys.path[0] = str(Path(words[0]).resolve().parent)
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    finally:
        for name in environment:
            os.environ.pop(name, None)
        os.environ.update(old_values)
    return 0


def run_command(words: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run a command in a child process, forwarding signals. Return its status, or minus the signal that ended it."""
    try:
        child = subprocess.Popen(words, env={**os.environ, **environment}, close_fds=False)
    except OSError as error:
        raise FreezeError(f"Cannot start {words[0]} ({cause(error)}). Put its interpreter before it.") from error

    with SignalForwarder(child.pid).forwarding():
        return child.wait()
