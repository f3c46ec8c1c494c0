"""The hf-freeze command. Nothing heavy is imported until a command needs it."""

import argparse
import sys
from collections.abc import Sequence
from typing import TextIO

from .. import __version__
from ..findings import Finding, FreezeError
from ..text import printable
from . import compare, demo, export, lint, plan, run, verify
from .output import EXIT_FAILED, EXIT_OK, Parser, print_json, print_lines, reserve_stdout

# Each module has a `main(words, stdout)`, and its docstring is its line in --help.
_COMMANDS = {
    "run": run,
    "verify": verify,
    "lint": lint,
    "plan": plan,
    "compare": compare,
    "export": export,
    "demo": demo,
}


def main(argv: Sequence[str] | None = None) -> int | str:
    """Run the command that the arguments name, and return its exit status as `sys.exit` takes it."""
    words = list(sys.argv[1:] if argv is None else argv)
    # The deepspeed launcher puts its flag ahead of everything else; it is meant for the script.
    if words and words[0].startswith(("--local_rank=", "--local-rank=")):
        words = [*words[1:], words[0]]
    as_json = "--json" in words and words[0] != "run"  # after `run`, the flag belongs to the user's command
    with reserve_stdout(as_json) as stdout:
        try:
            return _dispatch(words, stdout)
        except FreezeError as error:
            message = printable(str(error), keep="\n")
            print(f"hf-freeze: error: {message}", file=sys.stderr)
            if as_json:
                failure = Finding("failed", "error", str(error))
                print_json(stdout, {"findings": [failure.to_dict()]})
            return EXIT_FAILED


def _dispatch(words: list[str], stdout: TextIO) -> int | str:
    """Pass all words but the first to the command that the first one names."""
    parser = _parser()
    options = parser.parse_args(words[:1])
    if options.version:
        from ..versions import for_bug_report

        print_lines(stdout, [f"hf_freeze {__version__}", for_bug_report()])
        return EXIT_OK
    if options.command is None:
        parser.print_help(sys.stderr)
        return EXIT_FAILED
    status: int | str = _COMMANDS[options.command].main(words[1:], stdout)
    return status


def _parser() -> Parser:
    """Build the top-level parser, which reads only the first word: a command's name, --version or --help."""
    listing = "\n".join(f"  {name:8}{command.__doc__}" for name, command in _COMMANDS.items())
    about = f"Freeze layers so that they cost nothing, and catch a bad run early.\n\ncommands:\n{listing}"
    epilog = "`hf-freeze COMMAND --help` says more. Exit status: 0 fine, 1 something found, 2 could not do the job."
    parser = Parser("[-h] [--version] COMMAND ...", about, json=False, epilog=epilog)
    parser.add_argument("--version", action="store_true", help="print the versions that a bug report needs")
    parser.add_argument("command", nargs="?", choices=list(_COMMANDS), metavar="COMMAND", help=argparse.SUPPRESS)
    return parser
