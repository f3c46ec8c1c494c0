"""Will it fit, and what is the best run that does?"""

import gc
from typing import TYPE_CHECKING, TextIO

from ..config.commands import read_command
from ..config.flags import FLAGS, take_flags
from ..config.parsing import switch
from ..config.settings import split_flags
from ..findings import FreezeError
from ..text import count, nearest, size, some, spans
from .output import FINE, FOUND, Parser, print_result

if TYPE_CHECKING:
    from ..planning.plan import Plan

_CHART_ROWS, _CHART_WIDTH = 12, 44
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
    about = f"{__doc__}\nMODEL is a Hub id, a folder or a config.json. Paste your own flags after it."
    parser = Parser("plan MODEL --seq_len N [options] [Trainer and --freeze flags]", about, epilog=_RUN_FLAGS)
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
    freezing, rest = take_flags(words)
    command = read_command(dict(split_flags(rest)))
    model = rest[0] if rest and not rest[0].startswith("-") else command.model
    seq_len = max(command.lengths.values(), default=freezing.freeze_seq_len)
    if not model or not seq_len:
        parser.error("Name the model first, and give --seq_len")
    for flag in (flag for flag in command.unread if flag.startswith("--freeze")):
        if near := nearest(flag[2:], FLAGS, limit=1, cutoff=0.85):
            raise FreezeError(f"{flag} is not a flag. Did you mean {near[0]!r}?")

    gc.set_threshold(100_000)  # the imports and the model make many objects, and little garbage

    from ..planning.plan import plan_memory
    from ..planning.tracing import trace_step

    given = {name: vars(options)[name] for name in ("gpu_memory", "host_memory", "disk", "zero_stage")}
    plan = plan_memory(
        model,
        seq_len=seq_len,
        args=words,
        config=options.config_file,
        trust_remote_code=switch(options.trust_remote_code, "--trust_remote_code"),
        _trace=trace_step,  # this process is as clean as a child would be
        **{name: value for name, value in given.items() if value is not None},
    )
    print_result(stdout, *_describe(plan), *plan.findings, as_json=plan.to_dict() if options.json else None)
    return FINE if plan.fits and all(finding.severity != "error" for finding in plan.findings) else FOUND


def _describe(plan: "Plan") -> list[str]:
    rows = {name.replace("_", " "): n_bytes for name, n_bytes in plan.parts.items()}
    rows |= {"peak of the tensors": plan.peak_tensor_bytes, "overhead": plan.overhead_bytes, "in all": plan.total}
    spaced = spans(range(plan.depth - 1, plan.n - 1, -plan.train_every))
    spacing = f" and train_every={plan.train_every} (layers {spaced} train)" if plan.train_every > 1 else ""
    lines = [
        "Assumed:",
        *(f"  {line}" for line in plan.assumptions),
        "",
        f"With {plan.n} of {plan.depth} layers frozen{spacing}, {count(plan.trainable_parameters)} of "
        f"{count(plan.total_parameters)} parameters train. On each GPU (the parts do not all peak together):",
        *(f"  {name:24}{size(n_bytes):>11}" for name, n_bytes in rows.items()),
        f"On the host: {size(plan.host_bytes)}. Disk for each checkpoint: {size(plan.checkpoint_bytes)}.",
        "",
        *_chart(plan),
        "",
        _verdict(plan),
    ]
    return lines + _recipes(plan)


def _verdict(plan: "Plan") -> str:
    codes, need = {finding.code for finding in plan.findings}, f"{size(plan.total)} of {size(plan.gpu_memory_bytes)}"
    if plan.not_modelled:
        verdict = "It should fit" if plan.fits else "Whether it fits is not known"
        return f"{verdict}: {need}, leaving out {some(plan.not_modelled, 9)}, which is not modelled."
    verdict = "does not fit" if not plan.fits else "fits narrowly" if "narrow-fit" in codes else "fits"
    host = f", and {size(plan.host_bytes)} on the host" if "host-memory" in codes else ""
    fewest = f"Fewest frozen layers that fit: {plan.smallest_n}."
    fewest = "No number of frozen layers is enough by itself." if plan.smallest_n is None else fewest
    return f"It {verdict}: {need}{host}. {fewest}"


def _recipes(plan: "Plan") -> list[str]:
    lines = ["", "The best recipes that fit, by the quality that they keep and then by speed:"] if plan.recipes else []
    for rank, recipe in enumerate(plan.recipes, 1):
        lines += [
            f"  {rank}. {recipe.name}",
            f"     {count(recipe.trainable_parameters)} parameters train, in layers {spans(recipe.layers)}",
            f"     {size(recipe.gpu_bytes)} on each GPU, {size(recipe.host_bytes)} on the host, "
            f"{size(recipe.disk_bytes)} of disk",
            *(f"     - {caveat}" for caveat in recipe.caveats),
            f"     {recipe.flags}",
        ]
    if plan.recipes and not plan.recipes[0].whole_layers and len(plan.recipes[0].layers) == plan.depth:
        lines.append("Here LoRA on every layer is the better choice: freezing more would only cost quality.")
    for way in (way for way in plan.alternatives if way.fits and way.host_bytes):
        offload = f"As it is, your run would need a slow offload, and {size(way.host_bytes)} on the host:"
        lines += ["", offload, f"     {way.flags}"]
    return lines


def _chart(plan: "Plan") -> list[str]:
    choices = list(plan.by_n)
    shown = {*choices[:: -(-len(choices) // _CHART_ROWS) or 1], *choices[-1:], plan.smallest_n, plan.n}
    scale = _CHART_WIDTH / max(plan.gpu_memory_bytes, *plan.by_n.values(), 1)
    limit = round(plan.gpu_memory_bytes * scale)
    lines = [f"Memory against frozen layers (| is the card's {size(plan.gpu_memory_bytes)}):"]
    for n in (n for n in choices if n in shown):
        bar = ("#" * max(1, round(plan.by_n[n] * scale))).ljust(_CHART_WIDTH)
        marker = "  <- fewest that fit" if n == plan.smallest_n else ""
        lines.append(f"  {n:>4} {bar[:limit]}|{bar[limit:]}{size(plan.by_n[n]):>11}{marker}")
    return lines
