"""Passing a signal on to all the processes of a command, and waiting until they have ended.

The command stays in our process group, so that it keeps the terminal and shares a SIGKILL to the group. A signal that
is sent to us alone is therefore passed on to each of its processes in that group.
"""

import os
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep
from types import FrameType

import psutil

_KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT")
_USER_SIGNALS = ("SIGUSR1", "SIGUSR2")  # a scheduler's request for a checkpoint, say
_FORWARDED_SIGNALS = (*_KEYBOARD_SIGNALS, *_USER_SIGNALS, "SIGTERM", "SIGHUP")
# For processes that outlive a command that was told to end.
_SECONDS_UNTIL_SIGTERM = 5
_SECONDS_UNTIL_SIGKILL = 300  # time to save a checkpoint
_CAUGHT_SIGNALS = re.compile(r"SigCgt:\s*(\w+)")


class SignalForwarder:
    """Forwards this process's signals to a child and its descendants."""

    def __init__(self, pid: int) -> None:
        self._child = psutil.Process(pid)
        # Remembered at each signal, since a process cannot be found through a parent that has ended.
        self._seen: set[psutil.Process] = set()
        self._terminated: set[psutil.Process] = set()

    @contextmanager
    def forwarding(self) -> Iterator[None]:
        """Forward signals during the block, and at its end wait for the processes that were running at any of them."""
        with ExitStack() as undo:
            for name in _FORWARDED_SIGNALS:
                if hasattr(signal, name):  # Windows lacks most of them
                    number = getattr(signal, name)
                    undo.callback(signal.signal, number, signal.signal(number, self._forward))
            yield
            self._end_leftovers()

    def _forward(self, number: int, _frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        processes = self._running()
        # A launcher that gives its workers groups of their own, as torchrun does, passes signals on by itself.
        receivers = [process for process in processes if process == self._child or _is_in_our_group(process)]
        if name in _USER_SIGNALS:
            # By default these kill, which is not meant for a shell or a helper beside a process that handles them.
            handlers = _topmost([process for process in receivers if _handles(process, number)])
            if handlers:
                _send(handlers, number)
                return
        self._seen.update(processes)
        if name in _KEYBOARD_SIGNALS and _is_in_foreground():
            return  # a terminal has sent it to them already, and a second would cut their clean-up short
        if number == signal.SIGTERM:
            self._terminated.update(receivers)
        _send(receivers, number)

    def _running(self) -> list[psutil.Process]:
        """The command's processes that have not ended."""
        found: set[psutil.Process] = set()
        for process in (self._child, *self._seen):
            with suppress(psutil.Error):
                if process not in found:
                    found.update([process, *process.children(recursive=True)])
        return [process for process in found if _is_alive(process)]

    def _end_leftovers(self) -> None:
        """After a signal, give what has outlived the child time to end, and then end it."""
        if not self._seen:
            return
        self._wait(_SECONDS_UNTIL_SIGTERM)
        _send(set(self._running()) - self._terminated, signal.SIGTERM)
        self._wait(_SECONDS_UNTIL_SIGKILL)
        for process in self._running():
            with suppress(psutil.Error):
                process.kill()

    def _wait(self, seconds: float) -> None:
        """Wait until no process of the command runs, for at most this long."""
        deadline = monotonic() + seconds
        while (running := self._running()) and monotonic() < deadline:
            self._seen.update(running)
            sleep(0.05)


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):  # it has just ended
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _is_in_our_group(process: psutil.Process) -> bool:
    try:
        return not hasattr(os, "getpgid") or os.getpgid(process.pid) == os.getpgrp()
    except OSError:
        return False


def _handles(process: psutil.Process, number: int) -> bool:
    """Whether a process has a handler for a signal. Only Linux tells."""
    try:
        caught = _CAUGHT_SIGNALS.search(Path(f"/proc/{process.pid}/status").read_text(errors="replace"))
    except OSError:
        return False
    return caught is not None and bool(int(caught[1], 16) & 1 << (number - 1))


def _topmost(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Those that descend from no other in the list. A data loader's workers inherit their parent's handlers."""
    descendants = set()
    for process in processes:
        with suppress(psutil.Error):
            descendants.update(process.children(recursive=True))
    return [process for process in processes if process not in descendants]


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
