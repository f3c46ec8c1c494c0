"""Run an unmodified training script with the --freeze flags added."""

from pathlib import Path
from typing import TextIO

from ..config.flags import FLAGS, flag_parser, options_from, take_flags
from ..findings import FreezeError
from ..text import nearest
from ..versions import require_extra
from .output import Parser
from .script import run_script

_LAUNCHERS = {"torchrun": "... -m", "accelerate": "launch ... -m", "deepspeed": "--module"}


def main(words: list[str], stdout: TextIO) -> int | str:
    flags, rest = take_flags(words)
    parser = Parser("run SCRIPT --freeze_top_layers N [flags]", __doc__, json=False, parents=[flag_parser()])
    parser.add_argument("script", metavar="SCRIPT", help="a Python file; flags that are not ours go to it")
    script = Path(parser.parse_args(rest[:1]).script)
    if script.name in _LAUNCHERS:
        raise FreezeError(f"The launcher goes first: {script.name} {_LAUNCHERS[script.name]} hf_freeze run SCRIPT ...")
    if not script.is_file():
        raise FreezeError(f"The script {script} does not exist. Give the Python file that you would run with python.")
    # Some scripts pass over a flag that they do not know, so a slip of ours would be lost without a word.
    source = script.read_text(errors="replace")
    for name in (word[2:].partition("=")[0].replace("-", "_") for word in rest if word.startswith("--freeze")):
        if name not in source and (near := nearest(name, FLAGS, limit=1, cutoff=0.9)):
            raise FreezeError(f"--{name} is not a flag. Did you mean --{near[0]}?")
    if any(word.partition("=")[0] == "--deepspeed" for word in rest):
        require_extra("deepspeed", "--deepspeed")
    options = options_from(flags)
    if not options and not {"-h", "--help"} & set(rest):
        raise FreezeError("Say how many layers to freeze, such as --freeze_top_layers 40 (0 only lints and verifies).")
    return run_script(script, rest[1:], options)
