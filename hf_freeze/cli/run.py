"""Run an unmodified training command with the --freeze flags added."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import TextIO

from ..config.flags import flag_parser, misspelt_flag, options_from, take_flags
from ..config.jobs import SUFFIXES, UNPREFIXED
from ..config.options import Options
from ..config.request_in_environment import requested_options
from ..findings import Finding, FreezeError, tell
from ..launching import processes
from ..launching.job_files import dialect_of, names_device_map, take_job_keys
from ..launching.reach import check_reach
from ..launching.request_files import new_request
from ..launching.signals import end_by_signal
from ..versions import require_extra
from .output import Parser

_ABOUT = f"""{__doc__}

COMMAND is a Python file, -m MODULE, or a program: trl, llamafactory-cli, torchrun, accelerate, deepspeed.
Flags that are not ours go to it. Ours may also be keys of its YAML or JSON file; the command line wins."""

_NAME = re.compile(r"\w[\w-]+")  # an identifier, or a flag without its leading dashes


def main(words: list[str], stdout: TextIO) -> int | str:
    """Run `hf-freeze run`, and return the exit status of the user's command."""
    _, other_words = take_flags(words)
    command = _resolve_command(other_words)
    # A Python script runs in this process, and any other program in a child.
    is_script = command[0].endswith(".py") or not shutil.which(command[0])
    wants_help = "-h" in command or "--help" in command
    script_names = _names_in_scripts(command, is_script)
    _check_spelling(command, script_names)
    if not is_script:
        check_reach(command)
    elif any(word.partition("=")[0] == "--deepspeed" for word in command):
        require_extra("deepspeed", "--deepspeed")

    with new_request() as request:
        dialect = dialect_of(command)
        flags_from_files, command = take_job_keys(command, request, script_names)
        flags, _ = take_flags(words, flags_from_files)
        options = options_from(flags)
        outer_options = requested_options()  # those of an `hf-freeze run` that started this one
        _check_same_options(options, outer_options)
        if not options and not outer_options and not wants_help:
            raise _nothing_to_freeze_error(command)

        is_new_request = bool(options) and not outer_options
        environment = request.environment(flags, names_device_map(command), dialect) if is_new_request else {}
        if is_script:
            status = processes.run_script(command, environment)
        else:
            status = processes.run_command(command, environment)

        should_have_frozen = is_new_request and not status and not wants_help
        if should_have_frozen and not request.mark.exists():
            raise FreezeError(
                f"{command[0]} ended without a Trainer having been frozen, so the --freeze flags did nothing. If it "
                "has its own training loop, call hf_freeze.freeze(model, n) in it; if it trains in another "
                "environment or on other machines, use `hf-freeze run` there."
            )

    # A negative status is the signal that ended the child. We end by it too, now that the request's folder is gone.
    if not is_script and isinstance(status, int) and status < 0:
        return end_by_signal(-status)
    return status


def _resolve_command(words: list[str]) -> list[str]:
    """Return the user's command with an existing script or program as its first word, or raise if there is none.

    A leading "--" is dropped, and `-m MODULE` becomes `python -m MODULE`.
    """
    if words and words[0] == "--":
        words = words[1:]
    if len(words) > 1 and words[0] == "-m":
        return [sys.executable, *words]

    parser = Parser("run COMMAND... --freeze_top_layers N [flags]", _ABOUT, json=False, parents=[flag_parser()])
    parser.add_argument("command", metavar="COMMAND", help="as you would type it")
    if not words:
        parser.error("Give the command that trains, before any --freeze flag that takes a list")
    program = parser.parse_args(words[:1]).command  # this also answers `hf-freeze run --help`
    if shutil.which(program):
        return words
    if os.path.isfile(program):
        if program.endswith((".sh", ".bash")):
            raise FreezeError(f"{program} is a shell script. Write: hf-freeze run bash {program} ...")
        return words
    # The environment that we are installed in need not have been activated.
    beside_python = shutil.which(program, path=os.path.dirname(sys.executable))
    if beside_python:
        return [beside_python, *words[1:]]
    raise FreezeError(f"{program} does not exist, as a file or as a command on the PATH. Give what you would type.")


def _names_in_scripts(command: list[str], is_script: bool) -> set[str]:
    """Every name in the source of the command's Python scripts, with "-" spelt "_".

    A flag with such a name may be the script's own, so it is not taken for a misspelling of ours.
    """
    scripts = {word for word in command if word.endswith(".py")}
    if is_script:
        scripts.add(command[0])
    names = set()
    for script in scripts:
        if os.path.isfile(script):
            source = Path(script).read_text(errors="replace")
            for name in _NAME.findall(source):
                names.add(name.replace("-", "_"))
    return names


def _check_spelling(command: list[str], script_names: set[str]) -> None:
    """Refuse a misspelt --freeze flag, and warn of one that lacks its prefix.

    Some scripts ignore flags that they do not know, so the mistake would otherwise go unnoticed.
    `script_names` are the words in the source of the user's scripts: a flag among them may be a script's own.
    """
    for word in command:
        is_flag_or_key_value = word.startswith("--") or "=" in word
        if not is_flag_or_key_value:
            continue
        name = word.removeprefix("--").partition("=")[0].replace("-", "_")
        if name in script_names:
            continue
        if intended := misspelt_flag(name):
            raise FreezeError(f"--{name} is not a flag. Did you mean --{intended}?")
        if name in UNPREFIXED:
            tell(Finding("unknown-key", "warning", f"hf_freeze does not read --{name}.", f"Write --freeze_{name}."))


def _check_same_options(options: list[Options], outer_options: list[Options]) -> None:
    """Refuse to run inside another `hf-freeze run` that asks for something else."""
    if options and outer_options and options != outer_options:
        raise FreezeError("This `hf-freeze run` is inside another, which has other --freeze flags. Keep one.")


def _nothing_to_freeze_error(command: list[str]) -> FreezeError:
    """Build the error for a command that does not say how many layers to freeze.

    If the command names a YAML or JSON file that does not exist, the error says so: the number may be meant to
    come from that file.
    """
    for word in command:
        if word.endswith(SUFFIXES) and not _names_existing_path(word):
            return FreezeError(f"{word} does not exist, and the command does not say how many layers to freeze.")
    return FreezeError(
        "Say how many layers to freeze, such as --freeze_top_layers 40, or freeze_top_layers: 40 in the job's "
        "file (0 only lints and verifies)."
    )


def _names_existing_path(word: str) -> bool:
    """Whether the word is PATH or key=PATH, for a path that exists."""
    return os.path.exists(word) or os.path.exists(word.partition("=")[2])
