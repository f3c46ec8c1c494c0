"""What the commands share: argument errors, exit statuses, and a clean standard output for JSON."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn, TextIO

from ..findings import Finding, FreezeError

FINE, FOUND, COULD_NOT = 0, 1, 2
_COLOURS = {"error": "31", "warning": "33", "note": "36"}


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise FreezeError(f"{message}. See `{self.prog} --help`.")

    def flag(self, name: str, *aliases: str, **settings: Any) -> None:
        """Both --a_b and --a-b, as in transformers."""
        spellings = [f"--{spelling}" for word in (name, *aliases) for spelling in (word, word.replace("_", "-"))]
        self.add_argument(spellings[0], dest=name, **settings)
        for spelling in dict.fromkeys(spellings[1:]).keys() - {spellings[0]}:
            self.add_argument(spelling, dest=name, **{**settings, "help": argparse.SUPPRESS})

    def json_flag(self) -> None:
        self.flag("json", action="store_true", help="print one JSON object and nothing else")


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


def print_json(result: dict[str, Any], stdout: TextIO) -> None:
    print(json.dumps(result, indent=2), file=stdout)


def print_findings(findings: Iterable[Finding], stdout: TextIO) -> None:
    coloured = stdout.isatty() and not os.environ.get("NO_COLOR")
    for finding in findings:
        label = f"{finding.severity} [{finding.code}]"
        text = str(finding).replace(label, f"\033[{_COLOURS[finding.severity]}m{label}\033[0m", coloured)
        print(
            text.encode(stdout.encoding or "utf-8", "backslashreplace").decode(stdout.encoding or "utf-8"), file=stdout
        )
