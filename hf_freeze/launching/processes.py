"""Running a script in this process, or a command in another, as if we were not in between."""

import os
import runpy
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType

from ..findings import FreezeError
from ..text import cause
from .request import VARIABLE
from .startup import TrainerWatch

_KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT")
_FORWARDED_SIGNALS = (*_KEYBOARD_SIGNALS, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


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

    def forward(number: int, _frame: FrameType | None) -> None:
        is_from_terminal = signal.Signals(number).name in _KEYBOARD_SIGNALS and _is_in_foreground()
        # A terminal has sent it to the command already, and a second would cut its clean-up short.
        if not is_from_terminal:
            child.send_signal(number)

    with ExitStack() as undo:
        for name in _FORWARDED_SIGNALS:
            if hasattr(signal, name):  # Windows lacks most of them
                number = getattr(signal, name)
                old_handler = signal.signal(number, forward)
                undo.callback(signal.signal, number, old_handler)
        return child.wait()


def _is_in_foreground() -> bool:
    """Whether this process is in the foreground group of a terminal, to all of which Ctrl-C is sent."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def end_by_signal(number: int) -> int:
    """Kill this process with the signal that killed the command, so that a shell or a scheduler sees the same end."""
    with suppress(OSError):  # SIGKILL has no handler
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number  # the shell's code for that signal, in case this process has survived it
