"""The hf-freeze command. Nothing heavy is imported until a command needs it."""

import argparse
import sys
from collections.abc import Sequence
from typing import TextIO

from .. import __version__
from ..findings import Finding, FreezeError
from ..text import printable
from . import demo, lint, plan, run, verify
from .output import COULD_NOT, Parser, print_result, reserve_stdout

_COMMANDS = {"run": run, "verify": verify, "lint": lint, "plan": plan, "demo": demo}


def _parser() -> Parser:
    listing = "\n".join(f"  {name:8}{command.__doc__}" for name, command in _COMMANDS.items())
    about = f"Freeze layers so that they cost nothing, and catch a bad run early.\n\ncommands:\n{listing}"
    more = "`hf-freeze COMMAND --help` says more. Exit status: 0 fine, 1 something found, 2 could not do the job."
    parser = Parser("[-h] [--version] COMMAND ...", about, json=False, epilog=more)
    parser.add_argument("--version", action="store_true", help="print the versions that a bug report needs")
    parser.add_argument("command", nargs="?", choices=list(_COMMANDS), metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None) -> int | str:
    words = list(sys.argv[1:] if argv is None else argv)
    # The deepspeed launcher puts its flag ahead of everything else; it is meant for the script.
    if words and words[0].startswith(("--local_rank=", "--local-rank=")):
        words = [*words[1:], words[0]]
    as_json = "--json" in words and words[0] != "run"
    with reserve_stdout(as_json) as stdout:
        try:
            return _dispatch(words, stdout)
        except FreezeError as error:
            print(f"hf-freeze: error: {printable(str(error), keep=chr(10))}", file=sys.stderr)
            if as_json:
                print_result(stdout, as_json={"findings": [Finding("failed", "error", str(error)).to_dict()]})
            return COULD_NOT


def _dispatch(words: list[str], stdout: TextIO) -> int | str:
    parser = _parser()
    options = parser.parse_args(words[:1])
    if options.version:
        from ..versions import for_bug_report

        print_result(stdout, f"hf_freeze {__version__}", for_bug_report())
        return 0
    if options.command is None:
        parser.print_help(sys.stderr)
        return COULD_NOT
    status: int | str = _COMMANDS[options.command].main(words[1:], stdout)
    return status
