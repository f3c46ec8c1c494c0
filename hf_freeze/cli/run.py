"""Run an unmodified training script with the --freeze flags added."""

from dataclasses import fields
from pathlib import Path
from typing import TextIO

from ..findings import FreezeError
from ..text import nearest
from .output import Parser


def main(words: list[str], stdout: TextIO) -> int | str:
    from ..trainer.flags import FreezeFlags, options_from, take_flags
    from ..trainer.runner import run_script

    known = {item.name: item.metadata["help"] for item in fields(FreezeFlags)}
    flags, rest = take_flags(words)
    parser = Parser(
        prog="hf-freeze run", usage="hf-freeze run SCRIPT --freeze_top_layers N [flags]", description=__doc__
    )
    parser.add_argument("script", metavar="SCRIPT", help="a Python file; flags that are not ours go to it")
    for name, text in known.items():
        parser.flag(name, metavar="VALUE", help=text)
    script = Path(parser.parse_args(rest[:1]).script)
    if not script.is_file():
        raise FreezeError(f"The script {script} does not exist. Give the Python file that you would run with python.")
    # Some scripts pass over a flag that they do not know, so a slip of ours would be lost without a word.
    source = script.read_text(errors="replace")
    for name in (word[2:].partition("=")[0].replace("-", "_") for word in rest if word.startswith("--freeze")):
        if name not in source and (near := nearest(name, known, limit=1, cutoff=0.9)):
            raise FreezeError(f"--{name} is not a flag. Did you mean --{near[0]}?")
    options = options_from(flags)
    if not options and not {"-h", "--help"} & set(rest):
        raise FreezeError("Say how many layers to freeze, such as --freeze_top_layers 40 (0 only lints and verifies).")
    return run_script(script, rest[1:], options)
