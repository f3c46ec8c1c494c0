"""Refuses a command whose training processes would not get the --freeze flags, before it starts.

The flags and the start-up hook travel in environment variables, which do not reach other machines or containers.
"""

import os
import re
import shutil
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from ..config.files import read_config
from ..config.trainer_arguments import split_flags
from ..config.values import lookup, number
from ..findings import Finding, FreezeError, tell

_REMOTE_LAUNCHERS = "ssh pdsh sudo sbatch srun qsub bsub mpirun mpiexec docker podman kubectl".split()
_SHELLS = ("bash", "sh", "zsh")
_DEEPSPEED_LONG_FLAGS = {"-H": "--hostfile", "-i": "--include", "-e": "--exclude"}
_DEEPSPEED_DEFAULT_HOSTFILE = "/job/hostfile"
_MAX_CHARACTERS_READ = 64 * 1024

# Python's -E, -I or -S, perhaps after other one-letter options, as in -uI.
_DISABLES_STARTUP_HOOK = re.compile(r"-[bBdiOPqRsuvx]*[EIS]")
# "PYTHONPATH=" outside a comment, with no $PYTHONPATH or ${PYTHONPATH} later on its line.
_REPLACES_PYTHONPATH = re.compile(r"(?m)^[^#\n]*\bPYTHONPATH=(?!.*\$\{?PYTHONPATH)")
# The host's name in a line of a hostfile, such as "worker-1 slots=8".
_HOSTFILE_HOST = re.compile(r"(?m)^\s*([^#\s]+)\s+slots=")


def check_reach(words: Sequence[str]) -> None:
    """Raise if the --freeze flags cannot reach the command's training processes, and warn if they may not."""
    program = Path(words[0]).name
    program_text = _read_start(shutil.which(words[0]))
    if program in _REMOTE_LAUNCHERS:
        raise FreezeError(
            f"{program} starts its command out of our reach. Put it first: {program} ... hf-freeze run ..."
        )
    if program == "deepspeed" and _deepspeed_starts_other_machines(words):
        raise _other_machines_error("deepspeed ... --module")
    if program == "accelerate" and _accelerate_starts_other_machines(words):
        raise _other_machines_error("accelerate launch ... -m")
    _check_python_options(words, program_text)
    if program in _SHELLS:
        _warn_if_pythonpath_is_replaced(words, _read_start(_shell_script(words)))
    else:
        _warn_if_pythonpath_is_replaced(words, program_text)


def _other_machines_error(launcher: str) -> FreezeError:
    """Build the error for a multi-machine launch. `launcher` is the start of the command to suggest instead."""
    return FreezeError(
        "The request would not reach the other machines that this starts. Put the launcher first: "
        f"{launcher} hf_freeze run SCRIPT ..."
    )


def _deepspeed_starts_other_machines(words: Sequence[str]) -> bool:
    """Whether the deepspeed launcher would log in to several hosts."""
    flags = _launcher_flags(words)
    if "no_ssh" in flags or flags.get("num_nodes") == "1":
        return False
    hostfile = flags.get("hostfile") or _DEEPSPEED_DEFAULT_HOSTFILE
    hosts = set(_HOSTFILE_HOST.findall(_read_start(hostfile)))
    # --include and --exclude are written as host@host:0,1, where the numbers pick GPUs.
    if "include" in flags:
        hosts &= {entry.partition(":")[0] for entry in flags["include"].split("@")}
    hosts -= set(flags.get("exclude", "").split("@"))  # host:0,1 excludes only some GPUs, so that host stays
    return len(hosts) > 1


def _accelerate_starts_other_machines(words: Sequence[str]) -> bool:
    """Whether `accelerate launch` would have DeepSpeed log in to several hosts. Its flags win over its config."""
    flags = _launcher_flags(words)
    path = Path(flags.get("config_file") or _default_accelerate_config()).expanduser()
    config = read_config(path).data if path.is_file() else {}
    uses_deepspeed = "use_deepspeed" in flags or config.get("distributed_type") == "DEEPSPEED"
    machines = number(flags.get("num_machines", config.get("num_machines"))) or 1
    configured_launcher = lookup(config, "deepspeed_config.deepspeed_multinode_launcher")
    launcher = flags.get("deepspeed_multinode_launcher", configured_launcher)
    is_started_on_each_machine = launcher in ("standard", "nossh")
    return uses_deepspeed and machines > 1 and not is_started_on_each_machine


def _default_accelerate_config() -> str:
    """The path of the config that `accelerate launch` reads if none is named. It may start with "~"."""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hf_home = os.environ.get("HF_HOME") or os.path.join(cache, "huggingface")
    return f"{hf_home}/accelerate/default_config.yaml"


def _launcher_flags(words: Sequence[str]) -> dict[str, str]:
    """Parse a launcher's command line into {flag name: its first value}, with "" for a flag that has no value.

    DeepSpeed's short flags get their long names: `-H hosts` gives {"hostfile": "hosts"}.
    """
    long_words = [_DEEPSPEED_LONG_FLAGS.get(word, word) for word in words]
    flags = {}
    for name, values in split_flags(long_words):
        flags[name] = values[0] if values else ""
    return flags


def _check_python_options(words: Sequence[str], program_text: str) -> None:
    """Raise if the command starts Python with -E, -I or -S, under which our sitecustomize.py is never imported.

    `program_text` is the start of the program's file. If it has a #! line, that line's options are checked instead.
    """
    if program_text.startswith("#!"):
        first_line = program_text.partition("\n")[0]
        interpreter = first_line.removeprefix("#!").split()
    else:
        interpreter = list(words)
    if not interpreter or not Path(interpreter[0]).name.startswith("python"):
        return
    for previous, word in pairwise(interpreter):
        if previous in ("-W", "-X"):
            continue  # this word is that option's value
        if word == "-" or word.startswith(("-c", "-m")) or not word.startswith("-"):
            return  # Python's own options end here
        if _DISABLES_STARTUP_HOOK.match(word):
            raise FreezeError(
                f"{words[0]} runs Python with {word}, which shuts our start-up hook out, so nothing would be frozen. "
                "Start it with a plain python."
            )


def _shell_script(words: Sequence[str]) -> str | None:
    """Return the script in a command such as `bash -x train.sh`: the first argument that is not an option, or None."""
    for word in words[1:]:
        if not word.startswith("-"):
            return word
    return None


def _warn_if_pythonpath_is_replaced(words: Sequence[str], script_text: str) -> None:
    """Warn if the command or its script overwrites PYTHONPATH, by which child processes find the start-up hook."""
    lines = list(words)
    is_binary = "\0" in script_text
    if not is_binary:
        lines.append(script_text)
    if _REPLACES_PYTHONPATH.search("\n".join(lines)):
        message = "The command replaces PYTHONPATH, which carries the request. What it starts after that is not frozen."
        tell(Finding("not-reached", "warning", message, 'Keep the old value in front: PYTHONPATH="$PYTHONPATH:...".'))


def _read_start(path: str | None) -> str:
    """Return the first _MAX_CHARACTERS_READ characters of a file, or "" if `path` is not a readable regular file."""
    try:
        if not path or not Path(path).is_file():
            return ""
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(_MAX_CHARACTERS_READ)
    except OSError:
        return ""
