"""Will it fit, and what is the best run that does?"""

import gc
import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TextIO

from ..config.commands import LENGTHS, read_command
from ..config.files import MAX_BYTES, read_config
from ..config.flags import misspelt_flag, take_flags
from ..config.jobs import SUFFIXES, Job, is_job, read_job
from ..config.parsing import switch
from ..config.settings import split_flags
from ..findings import FreezeError
from .output import FINE, FOUND, Parser, print_result
from .plan_text import describe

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
    parser = _parser()
    options, words = parser.parse_known_args(words)
    if named := _first_argument(words):
        words.remove(named)
    job = read_job(read_config(Path(options.config))) if options.config else _job_in(named)
    if job:
        # LLaMA-Factory takes key=value after its file.
        overrides = list(takewhile(re.compile(r"\w+=").match, words))
        words = job.before([*(f"--{word}" for word in overrides), *words[len(overrides) :]])
    freezing, rest = take_flags(words)
    command = read_command(dict(split_flags(rest)))
    model = command.model if job and not options.config else named or command.model
    seq_len = max(command.lengths.values(), default=freezing.freeze_seq_len)
    if not model or not seq_len:
        missing = "the longest sequence: give --seq_len" if model else "the model: name it first, and give --seq_len"
        parser.error(f"{job.file.name if job else 'The command'} does not say {missing}")
    for flag in command.unread:
        if near := misspelt_flag(flag[2:]):
            raise FreezeError(f"{flag} is not a flag. Did you mean {near!r}?")

    gc.set_threshold(100_000)  # the imports and the model make many objects, and little garbage

    from ..planning.plan import plan_memory
    from ..planning.tracing import trace_step

    given = {name: vars(options)[name] for name in ("gpu_memory", "host_memory", "disk", "zero_stage")}
    plan = plan_memory(
        model,
        seq_len=seq_len,
        args=words,
        config=options.config_file or (job.accelerate_config if job else None),
        trust_remote_code=switch(options.trust_remote_code, "--trust_remote_code"),
        _trace=trace_step,  # this process is as clean as a child would be
        **{name: value for name, value in given.items() if value is not None},
    )
    plan = replace(plan, findings=job.findings + plan.findings) if job else plan
    print_result(stdout, *describe(plan), *plan.findings, as_json=plan.to_dict() if options.json else None)
    return FINE if plan.fits and all(finding.severity != "error" for finding in plan.findings) else FOUND


def _first_argument(words: list[str]) -> str | None:
    """It may follow flags of ours, but not Trainer's, of which we cannot know how many values each takes."""
    parser = Parser("plan", None, json=False)
    for name in (*LENGTHS, "gpus", "num_processes", "nproc_per_node", "dtype", "torch_dtype", "lora_rank", "lora_r"):
        parser.flag(name)
    rest = parser.parse_known_args(take_flags(words)[1])[1]
    return rest[0] if rest and not rest[0].startswith("-") else None


def _job_in(name: str | None) -> Job | None:
    """None for a model, whose config.json may be larger than any job."""
    path = Path(name or "")
    is_json = path.suffix.lower() == ".json"
    if path.suffix.lower() not in SUFFIXES or (is_json and (not path.is_file() or path.stat().st_size > MAX_BYTES)):
        return None
    file = read_config(path)
    return read_job(file) if is_job(file) or not is_json else None
