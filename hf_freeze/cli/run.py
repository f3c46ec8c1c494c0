"""Run an unmodified training command with the --freeze flags added."""

import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from ..config.flags import flag_parser, misspelt_flag, options_from, take_flags
from ..config.jobs import SUFFIXES, UNPREFIXED
from ..config.request import requested_options
from ..findings import Finding, FreezeError, tell
from ..launching import processes
from ..launching.job_files import take_job_keys
from ..launching.reach import check_reach
from ..launching.request import new_request
from ..versions import require_extra
from .output import Parser

_ABOUT = f"""{__doc__}

COMMAND is a Python file, -m MODULE, or a program: trl, llamafactory-cli, torchrun, accelerate, deepspeed.
Flags that are not ours go to it. Ours may also be keys of its YAML or JSON file; the command line wins."""


def main(words: list[str], stdout: TextIO) -> int | str:
    command = _command_in(take_flags(words)[1])
    is_script = command[0].endswith(".py") or not shutil.which(command[0])
    wants_help = bool({"-h", "--help"} & set(command))
    own_names = _names_in(word for word in command if word.endswith(".py") or (is_script and word == command[0]))
    _check_spelling(command, own_names)
    if not is_script:
        check_reach(command)
    elif any(word.partition("=")[0] == "--deepspeed" for word in command):
        require_extra("deepspeed", "--deepspeed")
    with new_request() as request:
        from_files, command = take_job_keys(command, request, own_names)
        flags = take_flags(words, from_files)[0]
        options, inherited = options_from(flags), requested_options()
        if options and inherited and options != inherited:
            raise FreezeError("This `hf-freeze run` is inside another, which has other --freeze flags. Keep one.")
        is_asked = bool(options and not inherited)
        if not (options or inherited or wants_help):
            if lost := next((word for word in command if word.endswith(SUFFIXES) and not _is_there(word)), None):
                raise FreezeError(f"{lost} does not exist, and the command does not say how many layers to freeze.")
            raise FreezeError(
                "Say how many layers to freeze, such as --freeze_top_layers 40, or freeze_top_layers: 40 in the job's "
                "file (0 only lints and verifies)."
            )
        run = processes.run_script if is_script else processes.run_command
        status = run(command, request.environment(flags) if is_asked else {})
        if is_asked and not (status or wants_help or request.mark.exists()):
            raise FreezeError(
                f"{command[0]} ended without a Trainer having been frozen, so the --freeze flags did nothing. If it "
                "has its own training loop, call hf_freeze.freeze(model, n) in it; if it trains in another "
                "environment or on other machines, use `hf-freeze run` there."
            )
    return processes.end_by_signal(-status) if not is_script and isinstance(status, int) and status < 0 else status


def _command_in(words: list[str]) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if words[:1] == ["-m"] and words[1:]:
        return [sys.executable, *words]
    parser = Parser("run COMMAND... --freeze_top_layers N [flags]", _ABOUT, json=False, parents=[flag_parser()])
    parser.add_argument("command", metavar="COMMAND", help="as you would type it")
    if not words:
        parser.error("Give the command that trains, before any --freeze flag that takes a list")
    first = parser.parse_args(words[:1]).command
    if shutil.which(first):
        return words
    if os.path.isfile(first):
        if first.endswith((".sh", ".bash")):
            raise FreezeError(f"{first} is a shell script. Write: hf-freeze run bash {first} ...")
        return words
    # The environment that we are installed in need not have been activated.
    if sibling := shutil.which(first, path=os.path.dirname(sys.executable)):
        return [sibling, *words[1:]]
    raise FreezeError(f"{first} does not exist, as a file or as a command on the PATH. Give what you would type.")


def _check_spelling(command: list[str], own_names: set[str]) -> None:
    """Some scripts pass over a flag that they do not know, so a slip of ours would be lost without a word."""
    for word in (word for word in command if word.startswith("--") or "=" in word):
        name = word.removeprefix("--").partition("=")[0].replace("-", "_")
        if name not in own_names and (near := misspelt_flag(name)):
            raise FreezeError(f"--{name} is not a flag. Did you mean --{near}?")
        if name not in own_names and name in UNPREFIXED:
            tell(Finding("unknown-key", "warning", f"hf_freeze does not read --{name}.", f"Write --freeze_{name}."))


def _is_there(word: str) -> bool:
    return os.path.exists(word) or os.path.exists(word.partition("=")[2])


def _names_in(scripts: Iterable[str]) -> set[str]:
    text = " ".join(Path(name).read_text(errors="replace") for name in scripts if os.path.isfile(name))
    return {name.replace("-", "_") for name in re.findall(r"\w[\w-]+", text)}
