"""Running a script in this process, or a command in another, as if we were not in between."""

import os
import runpy
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ..findings import FreezeError
from ..text import cause
from .request import VARIABLE
from .startup import TrainerWatch

_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")
_FORWARDED = (*_FROM_THE_KEYBOARD, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def run_script(words: Sequence[str], environment: Mapping[str, str]) -> int | str:
    """Returns the script's exit status, as `sys.exit` takes it."""
    if environment and VARIABLE not in os.environ:
        TrainerWatch().start()
    before = {name: os.environ[name] for name in environment if name in os.environ}
    os.environ.update(environment)
    # As `python SCRIPT` would have them.
    sys.argv = list(words)
    sys.path[0] = str(Path(words[0]).resolve().parent)
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    finally:
        for name in environment:
            os.environ.pop(name, None)
        os.environ.update(before)
    return 0


def run_command(words: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns its exit status, or minus the signal that ended it."""
    try:
        child = subprocess.Popen(words, env={**os.environ, **environment}, close_fds=False)
    except OSError as error:
        raise FreezeError(f"Cannot start {words[0]} ({cause(error)}). Put its interpreter before it.") from error

    def forward(number: int, _frame: Any) -> None:
        # A terminal has sent it to the command already, and a second would cut its clean-up short.
        if not (signal.Signals(number).name in _FROM_THE_KEYBOARD and _is_in_foreground()):
            child.send_signal(number)

    with ExitStack() as undo:
        for number in (getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)):
            undo.callback(signal.signal, number, signal.signal(number, forward))
        return child.wait()


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def end_by_signal(number: int) -> int:
    """So that a shell or a scheduler sees what ended the command."""
    with suppress(OSError):  # SIGKILL has no handler
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
