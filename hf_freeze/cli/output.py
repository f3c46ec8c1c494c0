"""What the commands share: argument errors, exit statuses, and a clean standard output for JSON."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn, TextIO

from ..findings import Finding, FreezeError
from ..text import printable

EXIT_OK = 0
EXIT_FOUND_PROBLEM = 1
EXIT_FAILED = 2  # the command could not do its job

_ANSI_COLOURS = {"error": "31", "warning": "33", "note": "36"}  # red, yellow, cyan
_STDOUT_FD, _STDERR_FD = 1, 2


class Parser(argparse.ArgumentParser):
    """The argument parser of one command. A bad argument raises FreezeError instead of exiting."""

    def __init__(self, usage: str, description: str | None, json: bool = True, **settings: Any) -> None:
        """`usage` is what follows "hf-freeze" in the usage line. With `json`, the command gets a --json flag."""
        command = usage.partition(" ")[0]
        is_top_level = command == "[-h]"
        super().__init__(
            prog="hf-freeze" if is_top_level else f"hf-freeze {command}",
            usage=f"hf-freeze {usage}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **settings,
        )
        if json:
            self.flag("json", action="store_true", help="print one JSON object and nothing else")

    def error(self, message: str) -> NoReturn:
        """Raise the message as a FreezeError that points to --help."""
        raise FreezeError(f"{message}. See `{self.prog} --help`.")

    def flag(self, name: str, *aliases: str, **settings: Any) -> None:
        """Add a flag that may be spelt --a_b or --a-b, as in transformers. Only `name` is shown in --help."""
        self.add_argument(f"--{name}", dest=name, **settings)
        spellings = set()
        for word in (name, *aliases):
            spellings.add(word)
            spellings.add(word.replace("_", "-"))
        hidden = {**settings, "help": argparse.SUPPRESS}
        for spelling in spellings - {name}:
            self.add_argument(f"--{spelling}", dest=name, **hidden)


@contextmanager
def reserve_stdout(reserve: bool) -> Iterator[TextIO]:
    """Yield the stream for the command's own output: standard output.

    With `reserve`, all else that is printed in the block goes to standard error, so that --json prints only JSON.
    """
    stdout = sys.stdout
    if not reserve:
        yield stdout
    elif stdout is sys.__stdout__:
        with _redirect_stdout_descriptor() as real_stdout:
            yield real_stdout
    else:  # the caller has put a stream of its own in sys.stdout
        with redirect_stdout(sys.stderr):
            yield stdout


@contextmanager
def _redirect_stdout_descriptor() -> Iterator[TextIO]:
    """Point file descriptor 1 at standard error, and yield a stream to where it pointed before.

    Unlike a change of `sys.stdout`, this also catches what C code and child processes print.
    """
    sys.stdout.flush()
    with os.fdopen(os.dup(_STDOUT_FD), "w") as real_stdout:
        os.dup2(_STDERR_FD, _STDOUT_FD)
        try:
            yield real_stdout
        finally:
            sys.stdout.flush()
            os.dup2(real_stdout.fileno(), _STDOUT_FD)


def print_json(stdout: TextIO, result: dict[str, Any]) -> None:
    """Print a command's result as one JSON object."""
    print_lines(stdout, [json.dumps(result, indent=2)])


def print_lines(stdout: TextIO, lines: Iterable[Finding | str]) -> None:
    """Print text and findings with control characters escaped. On a terminal, a finding's label is coloured."""
    use_colour = stdout.isatty() and not os.environ.get("NO_COLOR")
    encoding = stdout.encoding or "utf-8"
    for line in lines:
        text = printable(str(line), keep="\n")
        if use_colour and isinstance(line, Finding):
            label = f"{line.severity} [{line.code}]"
            text = text.replace(label, f"\033[{_ANSI_COLOURS[line.severity]}m{label}\033[0m", 1)
        text = text.encode(encoding, "backslashreplace").decode(encoding)  # escape what the stream cannot encode
        try:
            print(text, file=stdout, flush=True)
        except BrokenPipeError:  # the reader, such as `head`, has gone: discard the rest
            os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())
