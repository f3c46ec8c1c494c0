"""Find the traps in a job's file, or in DeepSpeed, FSDP and accelerate configs."""

from typing import TextIO

from ..config.parsing import positive_int
from ..findings import FreezeError
from .output import EXIT_FOUND_PROBLEM, EXIT_OK, Parser, print_json, print_lines


def _parser() -> Parser:
    """Build the parser of `hf-freeze lint`'s own flags. It leaves the files and Trainer's flags unparsed."""
    about = f"{__doc__}\nTrainer's flags go after the files; those that bear on no rule are ignored."
    parser = Parser("lint FILE... [options] [Trainer flags]", about)
    parser.flag("gpus", "num_processes", "nproc_per_node", metavar="N", help="processes in the run")
    parser.flag("ignore", "freeze_lint_ignore", action="append", default=[], metavar="A,B", help="codes to silence")
    parser.flag("config", action="append", default=[], metavar="FILE", help="a job's file, as trl takes it")
    return parser


def main(words: list[str], stdout: TextIO) -> int:
    """Run `hf-freeze lint`, and return its exit status."""
    options, rest = _parser().parse_known_args(words)
    named_files, flags = _split_at_first_flag(rest)
    files = options.config + named_files
    has_engine_flag = any(flag.startswith(("--deepspeed", "--fsdp")) for flag in flags)
    if not files and not has_engine_flag:
        raise FreezeError(
            "Name a job's file, a DeepSpeed JSON or an accelerate YAML first, and then any Trainer flags."
        )

    from ..lint.check import lint_config

    world_size = None if options.gpus is None else positive_int(options.gpus, "--gpus")
    findings = lint_config(*files, args=flags, world_size=world_size, ignore=options.ignore)
    if options.json:
        print_json(stdout, {"findings": [finding.to_dict() for finding in findings]})
    elif findings:
        print_lines(stdout, findings)
    else:
        print_lines(stdout, ["no problems found"])
    if any(finding.severity != "note" for finding in findings):
        return EXIT_FOUND_PROBLEM
    return EXIT_OK


def _split_at_first_flag(words: list[str]) -> tuple[list[str], list[str]]:
    """The words before the first --flag, and the words from there on."""
    for index, word in enumerate(words):
        if word.startswith("--"):
            return words[:index], words[index:]
    return words, []
