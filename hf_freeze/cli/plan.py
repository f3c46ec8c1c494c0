"""Will it fit, and what is the best run that does?"""

import argparse
import gc
import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ..config.commands import detect_framework, read_command
from ..config.files import MAX_BYTES, read_config
from ..config.flag_names import LENGTHS
from ..config.flags import misspelt_flag, take_flags
from ..config.frameworks import FRAMEWORKS, TRAINER, TRL, Framework
from ..config.jobs import SUFFIXES, Job, is_job, read_job
from ..config.model_loading import method_of
from ..config.parsing import switch
from ..config.trainer_arguments import split_flags
from ..config.words import FlagReader, Flags, as_words
from ..findings import Finding, FreezeError
from .output import EXIT_FOUND_PROBLEM, EXIT_OK, Parser, print_json, print_lines
from .plan_details import details
from .plan_text import answer, other_findings
from .plan_writing import Source, check_target, errors_in_job, write_job

if TYPE_CHECKING:
    from ..planning.plan import Plan

_KEY_VALUE = re.compile(r"\w+=")  # the start of a word such as cutoff_len=4096

_RUN_FLAGS = """flags that describe the run (also as LLaMA-Factory, ms-swift and axolotl spell them):
  --seq_len N                  the longest sequence, in tokens
  --gpus N                     GPUs in all (default: those found here); --nnodes for hybrid sharding
  --max_steps N                for the hours that it takes
  --dtype NAME                 that the weights are loaded in: float32, bfloat16 or float16
  --lora_rank R                a LoRA run, with --lora_target_modules NAME ...
  --load_in_4bit, --load_in_8bit, --bnb_4bit_use_double_quant
  --attn_implementation NAME   eager, sdpa or flash_attention_2
  --use_liger_kernel           Liger's kernels and fused loss
  --chunked_loss               the loss of TRL's SFTTrainer
  --padded false               the samples of a batch are all of one length"""


def _parser() -> Parser:
    """Build the parser of `hf-freeze plan`'s own flags. It leaves the model and the flags of the run unparsed."""
    about = f"""{__doc__}
MODEL is a Hub id, a folder or a config.json; JOB is a YAML or JSON that names one. Paste your own flags after it."""
    parser = Parser("plan MODEL|JOB --seq_len N [options] [Trainer and --freeze flags]", about, epilog=_RUN_FLAGS)
    parser.flag("config", metavar="JOB", help="as trl takes it")
    parser.flag("gpu_memory", metavar="SIZE", help="of each, such as 80GB or L4 (default: as found here)")
    parser.flag("host_memory", metavar="SIZE", help="of all the machines together")
    parser.flag("disk", metavar="SIZE", help="free for the model and its checkpoints")
    parser.flag("total_tokens", metavar="N", help="in the whole run, such as 5e7, for the hours that it takes")
    parser.flag("zero_stage", type=int, metavar="S", help="in place of a DeepSpeed config")
    parser.flag("config_file", metavar="FILE", help="an accelerate YAML")
    parser.flag("trust_remote_code", nargs="?", const=True, default=False, metavar="true", help="run its own code")
    parser.flag("verbose", action="store_true", help="add the assumptions, the parts and a chart")
    parser.flag("write", type=Path, metavar="FILE", help="write a recipe as a complete job")
    parser.flag("recipe", type=int, metavar="K", help="which one (default: the best)")
    parser.flag("for", choices=list(FRAMEWORKS), metavar="FRAMEWORK", help=f"one of {', '.join(FRAMEWORKS)}")
    parser.flag("overwrite", action="store_true", help="let --write replace a file")
    return parser


def main(words: list[str], stdout: TextIO) -> int:
    """Run `hf-freeze plan`, and return its exit status."""
    parser = _parser()
    options, words = parser.parse_known_args(words)
    source, words = _read_source(parser, options, words)
    options.recipe = 1 if options.recipe is None else options.recipe
    if options.write:
        check_target(options.write, source.framework, options.overwrite)

    plan = _make_plan(source, words, options)
    if not 1 <= options.recipe <= max(1, len(plan.recipes)):
        raise FreezeError(f"There is no recipe {options.recipe}: this plan has {len(plan.recipes)}.")
    written: list[str] = []
    errors: list[Finding] = []
    if options.write and plan.recipes:
        written = write_job(options.write, source, plan, plan.recipes[options.recipe - 1], options.overwrite)
        errors = errors_in_job(options.write, plan)

    if options.json:
        plan = replace(plan, findings=plan.findings + errors)
        print_json(stdout, plan.to_dict() | ({"command": written[-1]} if written else {}))
    else:
        print_lines(stdout, _report(plan, source, options, written))
        if errors:
            print_lines(stdout, ["", "It will not start until you mend this:", *errors])
    if options.write:
        return EXIT_OK if written and not errors else EXIT_FOUND_PROBLEM
    has_error = any(finding.severity == "error" for finding in plan.findings)
    return EXIT_FOUND_PROBLEM if has_error or not plan.fits else EXIT_OK


def _report(plan: "Plan", source: Source, options: argparse.Namespace, written: list[str]) -> list[Finding | str]:
    """Return all that is printed, with the answer first."""
    lines: list[Finding | str] = [*answer(plan, options.recipe)]
    if plan.recipes and not options.write:
        needs_framework = source.framework is TRAINER and not (source.job or vars(options)["for"])
        if needs_framework:
            lines.append("--for FRAMEWORK gives that framework's recipes, and --write FILE makes a job of one.")
        else:
            lines.append("--write FILE makes a job of it, and --recipe K of another.")
    if options.verbose:
        lines += details(plan)
    findings = plan.findings if options.verbose else other_findings(plan)
    if findings and written:
        lines.append("Of the run as you gave it:")
    lines += findings
    if options.write:
        lines += ["", *written] if written else ["No recipe fits, so nothing was written."]
    return lines


def _read_source(parser: Parser, options: argparse.Namespace, words: list[str]) -> tuple[Source, list[str]]:
    """Return what is to be planned, and the words of its whole command line."""
    model_or_job = _positional_argument(words)
    if model_or_job:
        words.remove(model_or_job)
    if options.config:
        job: Job | None = read_job(read_config(Path(options.config)))
        named_model = model_or_job
    else:
        job = _read_if_job(model_or_job)
        named_model = None if job else model_or_job
    typed = _overrides_as_flags(words)
    words = job.before(typed) if job else typed

    freeze_flags, other_words = take_flags(words)
    flags = dict(split_flags(other_words))
    framework = _framework(flags, job, options)
    if job is None and detect_framework(flags) is TRAINER and "method" in framework.defaults:
        # The framework's own default would narrow the recipes down to LoRA, or overrule the LoRA that was typed.
        method = {str(framework.spelling("method")): [method_of(FlagReader(flags))]}
        flags, words = flags | method, words + as_words(method)
    command = read_command(flags, framework=framework)
    model = named_model or command.model
    lengths = [length for name, length in command.lengths.items() if name not in command.implied]
    # In TRL, "max_length: null" turns the default off, and nothing is cut.
    has_no_limit = job is not None and any(job.file.data.get(name, 0) is None for name in LENGTHS)
    default_length = None if has_no_limit and framework is TRL else command.lengths.get("seq_len")
    seq_len = max(lengths, default=freeze_flags.freeze_seq_len or default_length)
    origin = job.file.name if job else "The command"
    if not model:
        parser.error(f"{origin} does not say the model: name it first, and give --seq_len")
    if not seq_len:
        parser.error(f"{origin} does not say the longest sequence: give --seq_len")
    for flag in command.unread:
        if intended := misspelt_flag(flag.removeprefix("--")):
            raise FreezeError(f"{flag} is not a flag. Did you mean {intended!r}?")

    typed_flags = dict(split_flags(typed))
    if switch(options.trust_remote_code, "--trust_remote_code"):
        typed_flags["trust_remote_code"] = []
    return Source(job, typed_flags, model, int(seq_len), framework), words


def _framework(flags: Flags, job: Job | None, options: argparse.Namespace) -> Framework:
    """Return the framework that --for names, or else the one that the job or the flags are written for."""
    detected = detect_framework(flags)
    named = FRAMEWORKS.get(vars(options)["for"])
    if named and job and detected not in (named, TRAINER) and named is not TRAINER:
        raise FreezeError(
            f"{job.file.name} is written for {detected.name}, and --for does not convert a job. "
            f"To get one for {named.name}, name the model in its place."
        )
    if named is None and detected is TRAINER and options.write and not job:
        if options.recipe is not None:
            raise FreezeError("Each framework has its own recipes, so --recipe needs --for. Plan with that first.")
        return TRL  # which needs no script
    return named or detected


def _make_plan(source: Source, words: list[str], options: argparse.Namespace) -> "Plan":
    """Import the planner and run it. What was found in the job's file comes first among the plan's findings."""
    gc.set_threshold(100_000)  # the imports and the model make many objects, and little garbage

    from ..planning.plan import CommandLine, plan_memory
    from ..planning.tracing.trace_step import trace_step

    given = {}
    for name in ("gpu_memory", "host_memory", "disk", "zero_stage", "total_tokens"):
        value = getattr(options, name)
        if value is not None:
            given[name] = value
    job = source.job
    plan = plan_memory(
        source.model,
        seq_len=source.seq_len,
        args=words,
        config=options.config_file or (job.accelerate_config if job else None),
        trust_remote_code="trust_remote_code" in source.typed,
        # Trace here: this process is as clean as a child process would be.
        _command=CommandLine(trace_step, source.framework, job is not None, wants_recipes=bool(options.write)),
        **given,
    )
    if job:
        plan = replace(plan, findings=job.findings + plan.findings)
    return plan


def _positional_argument(words: list[str]) -> str | None:
    """The MODEL or JOB among the words, if there is one.

    It may follow flags of ours, but not Trainer's, because we cannot know how many values each of those takes.
    """
    # This parser only strips the flags that are known to take one value. MODEL or JOB is then the first word left.
    parser = Parser("plan", None, json=False)
    for name in (*LENGTHS, "gpus", "num_processes", "nproc_per_node", "dtype", "torch_dtype", "lora_rank", "lora_r"):
        parser.flag(name)
    _, without_freeze_flags = take_flags(words)
    _, rest = parser.parse_known_args(without_freeze_flags)
    if rest and not rest[0].startswith("-"):
        return rest[0]
    return None


def _overrides_as_flags(words: list[str]) -> list[str]:
    """Respell the leading key=value words, which LLaMA-Factory takes after its file, as --key=value."""
    overrides = list(takewhile(_KEY_VALUE.match, words))
    flags = [f"--{word}" for word in overrides]
    return flags + words[len(overrides) :]


def _read_if_job(name: str | None) -> Job | None:
    """Read the job file that `name` names. Return None if it names a model."""
    path = Path(name or "")
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        return None
    if suffix != ".json":
        return read_job(read_config(path))
    # A JSON file may also be a model's config.json, which can be larger than any job.
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        return None
    file = read_config(path)
    return read_job(file) if is_job(file) else None
