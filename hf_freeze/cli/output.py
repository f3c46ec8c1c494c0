"""What the commands share: argument errors, exit statuses, and a clean standard output for JSON."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn, TextIO

from ..findings import Finding, FreezeError
from ..text import printable

FINE, FOUND, COULD_NOT = 0, 1, 2
_COLOURS = {"error": "31", "warning": "33", "note": "36"}


class Parser(argparse.ArgumentParser):
    def __init__(self, usage: str, description: Any, json: bool = True, **settings: Any) -> None:
        """`usage` follows the program's name, and starts with the command's."""
        settings |= {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
        prog = f"hf-freeze {usage.partition(' ')[0]}".removesuffix(" [-h]")
        super().__init__(prog, f"hf-freeze {usage}", description, **settings)
        if json:
            self.flag("json", action="store_true", help="print one JSON object and nothing else")

    def error(self, message: str) -> NoReturn:
        raise FreezeError(f"{message}. See `{self.prog} --help`.")

    def flag(self, name: str, *aliases: str, **settings: Any) -> None:
        """Both --a_b and --a-b, as in transformers."""
        spellings = [f"--{spelling}" for word in (name, *aliases) for spelling in (word, word.replace("_", "-"))]
        self.add_argument(spellings[0], dest=name, **settings)
        for spelling in set(spellings) - {spellings[0]}:
            self.add_argument(spelling, dest=name, **{**settings, "help": argparse.SUPPRESS})


@contextmanager
def reserve_stdout(reserve: bool) -> Iterator[TextIO]:
    """The stream for our own output. While it is reserved, what libraries print goes to standard error."""
    if not reserve:
        yield sys.stdout
    elif id(sys.stdout) != id(sys.__stdout__):
        ours = sys.stdout
        with redirect_stdout(sys.stderr):
            yield ours
    else:
        sys.stdout.flush()
        with os.fdopen(os.dup(1), "w") as ours:
            os.dup2(2, 1)
            try:
                yield ours
            finally:
                sys.stdout.flush()
                os.dup2(ours.fileno(), 1)


def print_result(stdout: TextIO, *parts: Finding | str, as_json: dict[str, Any] | None = None) -> None:
    """The parts for a person to read, or else the one JSON object."""
    coloured, encoding = stdout.isatty() and not os.environ.get("NO_COLOR"), stdout.encoding or "utf-8"
    for part in parts if as_json is None else [json.dumps(as_json, indent=2)]:
        text = printable(str(part), keep="\n")
        if isinstance(part, Finding) and coloured:
            label = f"{part.severity} [{part.code}]"
            text = text.replace(label, f"\033[{_COLOURS[part.severity]}m{label}\033[0m", 1)
        try:
            print(text.encode(encoding, "backslashreplace").decode(encoding), file=stdout, flush=True)
        except BrokenPipeError:  # `head` has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())
