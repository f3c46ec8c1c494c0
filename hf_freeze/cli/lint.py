"""Find the traps in a job's file, or in DeepSpeed, FSDP and accelerate configs."""

from typing import TextIO

from ..config.parsing import positive_int
from ..findings import FreezeError
from .output import FINE, FOUND, Parser, print_result


def main(words: list[str], stdout: TextIO) -> int:
    about = f"{__doc__}\nTrainer's flags go after the files; those that bear on no rule are ignored."
    parser = Parser("lint FILE... [options] [Trainer flags]", about)
    parser.flag("gpus", "num_processes", "nproc_per_node", metavar="N", help="processes in the run")
    parser.flag("ignore", "freeze_lint_ignore", action="append", default=[], metavar="A,B", help="codes to silence")
    parser.flag("config", action="append", default=[], metavar="FILE", help="a job's file, as trl takes it")
    options, rest = parser.parse_known_args(words)
    first_flag = next((index for index, word in enumerate(rest) if word.startswith("--")), len(rest))
    files, flags = options.config + rest[:first_flag], rest[first_flag:]
    if not files and not any(flag.startswith(("--deepspeed", "--fsdp")) for flag in flags):
        raise FreezeError(
            "Name a job's file, a DeepSpeed JSON or an accelerate YAML first, and then any Trainer flags."
        )

    from ..lint.check import lint_config

    world_size = None if options.gpus is None else positive_int(options.gpus, "--gpus")
    findings = lint_config(*files, args=flags, world_size=world_size, ignore=options.ignore)
    result = {"findings": [finding.to_dict() for finding in findings]}
    print_result(stdout, *findings, *["no problems found"] * (not findings), as_json=result if options.json else None)
    return FOUND if any(finding.severity != "note" for finding in findings) else FINE
