"""Will it fit, and what is the best run that does?"""

import argparse
import gc
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ..config.frameworks import FRAMEWORKS
from ..findings import Finding, FreezeError
from .output import EXIT_FOUND_PROBLEM, EXIT_OK, Parser, print_json, print_lines
from .plan_details import details
from .plan_source import Source, read_source
from .plan_text import answer, other_findings
from .plan_writing import check_target, errors_in_job, write_job

if TYPE_CHECKING:
    from ..planning.plan import Plan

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
    parser = Parser("plan MODEL|JOB [--data FILE] [options] [Trainer and --freeze flags]", about, epilog=_RUN_FLAGS)
    parser.flag("config", metavar="JOB", help="as trl takes it")
    parser.flag("data", metavar="FILE", help="or a Hub id; it gives the length, the hours and the task")
    parser.flag("gpu_memory", metavar="SIZE", help="of each, such as 80GB or 3090 (default: as found here)")
    parser.flag("host_memory", metavar="SIZE", help="of all the machines together")
    parser.flag("disk", metavar="SIZE", help="free for the model and its checkpoints")
    parser.flag("disk_speed", metavar="RATE", help="at which it reads, such as 500MB/s (default: 5GB/s)")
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
    gc.set_threshold(100_000)  # the imports and the model make many objects, and little garbage
    source = read_source(parser, options, words)
    options.recipe = 1 if options.recipe is None else options.recipe
    if options.write:
        check_target(options.write, source.framework, options.overwrite)

    plan = _make_plan(source, options)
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
    lines: list[Finding | str] = [*answer(plan, source, options.recipe)]
    if plan.recipes and not options.write:
        needs_framework = source.framework.needs_own_script and not (source.job or vars(options)["for"])
        if needs_framework:
            lines.append("--for FRAMEWORK gives that framework's recipes, and --write FILE makes a job of one.")
        else:
            lines.append(f"--write FILE makes a job of it, and --for {source.framework.key} --recipe K of another.")
    if options.verbose:
        lines += details(plan)
    findings = plan.findings if options.verbose else other_findings(plan, source)
    if findings and written and not source.is_model_alone:
        lines.append("Of the run as you gave it:")
    lines += findings
    if options.write:
        lines += ["", *written] if written else ["No recipe fits, so nothing was written."]
    return lines


def _make_plan(source: Source, options: argparse.Namespace) -> "Plan":
    """Import the planner and run it. What was found in the job's file comes first among the plan's findings."""
    from ..planning.plan import CommandLine, plan_memory
    from ..planning.plan_request import DataFacts
    from ..planning.tracing.trace_step import trace_step

    given = {}
    for name in ("gpu_memory", "host_memory", "disk", "disk_speed", "zero_stage", "total_tokens"):
        value = getattr(options, name)
        if value is not None:
            given[name] = value
    job, data = source.job, source.data
    has_new_tokens = bool(data and data.chat and data.chat.has_new_tokens and source.uses_our_chat_format)
    facts = DataFacts(data.lengths if data else None, has_new_tokens)
    wants_recipes = bool(options.write) or source.is_model_alone
    plan = plan_memory(
        source.model,
        seq_len=source.seq_len,
        args=source.words,
        config=options.config_file or (job.accelerate_config if job else None),
        trust_remote_code=source.trusts_code,
        # Trace here: this process is as clean as a child process would be.
        _command=CommandLine(trace_step, source.framework, job is not None, wants_recipes, facts),
        **given,
    )
    return replace(plan, findings=[*(job.findings if job else ()), *plan.findings, *source.findings])
