"""Will it fit, and what is the best run that does?"""

import argparse
import gc
import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ..config.commands import LENGTHS, read_command
from ..config.files import MAX_BYTES, read_config
from ..config.flags import misspelt_flag, take_flags
from ..config.jobs import SUFFIXES, Job, is_job, read_job
from ..config.parsing import switch
from ..config.settings import split_flags
from ..findings import FreezeError
from .output import EXIT_FOUND_PROBLEM, EXIT_OK, Parser, print_json, print_lines
from .plan_text import describe

if TYPE_CHECKING:
    from ..planning.plan import Plan

_KEY_VALUE = re.compile(r"\w+=")  # the start of a word such as cutoff_len=4096

_RUN_FLAGS = """flags that describe the run (also as LLaMA-Factory, ms-swift and axolotl spell them):
  --seq_len N                  the longest sequence, in tokens
  --gpus N                     GPUs in all (default: those found here); --nnodes for hybrid sharding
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
    parser.flag("zero_stage", type=int, metavar="S", help="in place of a DeepSpeed config")
    parser.flag("config_file", metavar="FILE", help="an accelerate YAML")
    parser.flag("trust_remote_code", nargs="?", const=True, default=False, metavar="true", help="run its own code")
    return parser


def main(words: list[str], stdout: TextIO) -> int:
    """Run `hf-freeze plan`, and return its exit status."""
    parser = _parser()
    options, words = parser.parse_known_args(words)
    model_or_job = _positional_argument(words)
    if model_or_job:
        words.remove(model_or_job)

    if options.config:
        job: Job | None = read_job(read_config(Path(options.config)))
        named_model = model_or_job
    else:
        job = _read_if_job(model_or_job)
        named_model = None if job else model_or_job
    if job:
        words = job.before(_overrides_as_flags(words))

    freeze_flags, other_words = take_flags(words)
    command = read_command(dict(split_flags(other_words)))
    model = named_model or command.model
    seq_len = max(command.lengths.values(), default=freeze_flags.freeze_seq_len)
    source = job.file.name if job else "The command"
    if not model:
        parser.error(f"{source} does not say the model: name it first, and give --seq_len")
    if not seq_len:
        parser.error(f"{source} does not say the longest sequence: give --seq_len")
    for flag in command.unread:
        if intended := misspelt_flag(flag.removeprefix("--")):
            raise FreezeError(f"{flag} is not a flag. Did you mean {intended!r}?")

    plan = _make_plan(model, seq_len, words, options, job)
    if options.json:
        print_json(stdout, plan.to_dict())
    else:
        print_lines(stdout, [*describe(plan), *plan.findings])
    has_error = any(finding.severity == "error" for finding in plan.findings)
    if has_error or not plan.fits:
        return EXIT_FOUND_PROBLEM
    return EXIT_OK


def _make_plan(model: str, seq_len: int, words: list[str], options: argparse.Namespace, job: Job | None) -> "Plan":
    """Import the planner and run it. What was found in the job's file comes first among the plan's findings."""
    gc.set_threshold(100_000)  # the imports and the model make many objects, and little garbage

    from ..planning.plan import plan_memory
    from ..planning.tracing import trace_step

    given = {}
    for name in ("gpu_memory", "host_memory", "disk", "zero_stage"):
        value = getattr(options, name)
        if value is not None:
            given[name] = value
    jobs_accelerate_config = job.accelerate_config if job else None
    plan = plan_memory(
        model,
        seq_len=seq_len,
        args=words,
        config=options.config_file or jobs_accelerate_config,
        trust_remote_code=switch(options.trust_remote_code, "--trust_remote_code"),
        _trace=trace_step,  # trace here: this process is as clean as a child process would be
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
