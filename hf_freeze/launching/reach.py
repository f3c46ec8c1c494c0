"""Commands whose training the request would not reach, told from their words before they start."""

import os
import re
import shutil
from collections.abc import Sequence
from itertools import pairwise, takewhile
from pathlib import Path

from ..config.files import read_config
from ..config.settings import lookup, number, split_flags
from ..findings import Finding, FreezeError, tell

_STARTS_ELSEWHERE = "ssh pdsh sudo sbatch srun qsub bsub mpirun mpiexec docker podman kubectl".split()
_SHORT = {"-H": "--hostfile", "-i": "--include", "-e": "--exclude"}
_DEEPSPEEDS_HOSTFILE = "/job/hostfile"
_HEAD_BYTES = 64 * 1024
_IGNORES_PYTHONPATH = re.compile(r"-[bBdiOPqRsuvx]*[EIS]")
_SETS_PYTHONPATH = re.compile(r"(?m)^[^#\n]*\bPYTHONPATH=(?!.*\$\{?PYTHONPATH)")


def check_reach(words: Sequence[str]) -> None:
    name, text = Path(words[0]).name, _head(shutil.which(words[0]))
    if name in _STARTS_ELSEWHERE:
        raise FreezeError(f"{name} starts its command out of our reach. Put it first: {name} ... hf-freeze run ...")
    if _starts_other_machines(name, words):
        raise FreezeError(
            "The request would not reach the other machines that this starts. Put the launcher first: "
            + ("deepspeed ... --module" if name == "deepspeed" else "accelerate launch ... -m")
            + " hf_freeze run SCRIPT ..."
        )
    interpreter = text[2:].partition("\n")[0].split() if text.startswith("#!") else list(words)
    if interpreter and Path(interpreter[0]).name.startswith("python"):
        given = (word for before, word in pairwise(interpreter) if before not in ("-W", "-X"))
        options = takewhile(lambda word: word.startswith("-") and word[1:2] not in "cm", given)
        if option := next(filter(_IGNORES_PYTHONPATH.match, options), None):
            raise FreezeError(
                f"{words[0]} runs Python with {option}, which shuts our start-up hook out, so nothing would be frozen. "
                "Start it with a plain python."
            )
    if name in ("bash", "sh", "zsh"):
        text = _head(next((word for word in words[1:] if not word.startswith("-")), None))
    if _SETS_PYTHONPATH.search("\n".join([*words, text * ("\0" not in text)])):
        message = "The command replaces PYTHONPATH, which carries the request. What it starts after that is not frozen."
        tell(Finding("not-reached", "warning", message, 'Keep the old value in front: PYTHONPATH="$PYTHONPATH:...".'))


def _starts_other_machines(name: str, words: Sequence[str]) -> bool:
    flags = {key: next(iter(values), "") for key, values in split_flags([_SHORT.get(word, word) for word in words])}
    if name == "accelerate":
        home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
        path = Path(flags.get("config_file") or f"{home}/accelerate/default_config.yaml").expanduser()
        config = read_config(path).data if path.is_file() else {}
        launcher = lookup(config, "deepspeed_config.deepspeed_multinode_launcher")
        return (
            ("use_deepspeed" in flags or config.get("distributed_type") == "DEEPSPEED")
            and (number(flags.get("num_machines", config.get("num_machines"))) or 1) > 1
            and flags.get("deepspeed_multinode_launcher", launcher) not in ("standard", "nossh")
        )
    if name != "deepspeed" or "no_ssh" in flags or flags.get("num_nodes") == "1":
        return False
    hosts = set(re.findall(r"(?m)^\s*([^#\s]+)\s+slots=", _head(flags.get("hostfile") or _DEEPSPEEDS_HOSTFILE)))
    if "include" in flags:
        hosts &= {entry.partition(":")[0] for entry in flags["include"].split("@")}
    return len(hosts - set(flags.get("exclude", "").split("@"))) > 1


def _head(path: str | None) -> str:
    """Empty unless it is a plain file that can be read."""
    try:
        if path and Path(path).is_file():
            with open(path, encoding="utf-8", errors="replace") as file:
                return file.read(_HEAD_BYTES)
    except OSError:
        pass
    return ""
