"""Find the traps in DeepSpeed, FSDP and accelerate configs."""

from typing import TextIO

from ..config.parsing import positive_int
from ..findings import FreezeError, has_problems
from .output import FINE, FOUND, Parser, print_findings, print_json


def main(words: list[str], stdout: TextIO) -> int:
    parser = Parser(
        prog="hf-freeze lint",
        usage="hf-freeze lint FILE... [options] [Trainer flags]",
        description=f"{__doc__}\nTrainer's flags go after the files; those that bear on no rule are ignored.",
    )
    parser.flag("gpus", "num_processes", "nproc_per_node", metavar="N", help="processes in the run")
    parser.flag("ignore", "freeze_lint_ignore", action="append", default=[], metavar="A,B", help="codes to silence")
    parser.json_flag()
    options, rest = parser.parse_known_args(words)
    first_flag = next((index for index, word in enumerate(rest) if word.startswith("--")), len(rest))
    files, flags = rest[:first_flag], rest[first_flag:]
    if not files and not any(flag.startswith(("--deepspeed", "--fsdp")) for flag in flags):
        raise FreezeError("Name a DeepSpeed JSON or an accelerate YAML file first, and then any Trainer flags.")

    from ..lint.check import lint_config

    world_size = None if options.gpus is None else positive_int(options.gpus, "--gpus")
    findings = lint_config(*files, args=flags, world_size=world_size, ignore=options.ignore)
    if options.json:
        print_json({"findings": [finding.to_dict() for finding in findings]}, stdout)
    else:
        print_findings(findings, stdout)
        if not findings:
            print("no problems found", file=stdout)
    return FOUND if has_problems(findings) else FINE
