"""Will it fit, and how many layers must be frozen?"""

import re
from typing import TYPE_CHECKING, TextIO

from ..config.flags import FLAGS, take_flags, values_for
from ..config.options import FreezeOptions
from ..config.parsing import switch
from ..config.settings import DEFAULTS, split_flags
from ..findings import Finding, FreezeError
from ..text import count, size, some, spans, suggestion
from .output import FINE, FOUND, Parser, print_result

if TYPE_CHECKING:
    from ..planning.plan import Plan

_CHART_ROWS, _CHART_WIDTH = 12, 44
_NOT_MODELLED = re.compile(r"load_in_|bnb_|quantiz|^bits$|liger|unsloth|attn_impl|flash_attn|galore|parallel")
_OTHER_LENGTHS = ("max_length", "max_seq_length", "model_max_length", "block_size", "cutoff_len")
_ASK_FOR_LORA = ("use_peft", "use_lora", "lora_alpha")


def _parser() -> Parser:
    about = f"{__doc__}\nMODEL is a Hub id, a folder or a config.json. Paste your own flags after it."
    parser = Parser("plan MODEL --seq_len N [options] [Trainer and --freeze flags]", about)
    parser.flag("seq_len", *_OTHER_LENGTHS, metavar="N", help="the longest sequence, in tokens")
    parser.flag("gpus", "num_processes", "nproc_per_node", metavar="N", help="GPUs in all (default: those found here)")
    parser.flag("gpu_memory", metavar="SIZE", help="of each, such as 80GB (default: as found here)")
    parser.flag("host_memory", metavar="SIZE", help="of all the machines together, to check an offload against")
    parser.flag("dtype", "torch_dtype", help="that the weights are loaded in: float32, bfloat16 or float16")
    parser.flag("zero_stage", type=int, metavar="S", help="in place of a DeepSpeed config")
    parser.flag("config_file", metavar="FILE", help="an accelerate YAML")
    parser.flag("lora_rank", "lora_r", metavar="R", help="plan a LoRA run")
    parser.flag("lora_target_modules", "lora_targets", nargs="+", default=(), metavar="NAME")
    parser.flag("trust_remote_code", nargs="?", const=True, default=False, metavar="true", help="run its own code")
    return parser


def main(words: list[str], stdout: TextIO) -> int:
    parser = _parser()
    freezing, words = take_flags(words)
    options, rest = parser.parse_known_args(words)
    given = {"seq_len": options.seq_len, "gpu_memory": options.gpu_memory}
    ours = values_for(FreezeOptions, freezing) | {name: value for name, value in given.items() if value}
    if not rest or rest[0].startswith("-") or "seq_len" not in ours:
        parser.error("Name the model first, and give --seq_len")
    ignored = [name for name, _ in split_flags(rest) if name not in DEFAULTS]
    for name in (name for name in ignored if name.startswith("freeze")):
        if hint := suggestion(name, FLAGS):
            raise FreezeError(f"--{name} is not a flag.{hint}")
    if (options.lora_target_modules or set(ignored).intersection(_ASK_FOR_LORA)) and options.lora_rank is None:
        parser.error("To plan a LoRA run, give --lora_rank")

    from ..planning.plan import plan_memory
    from ..planning.tracing import trace_step

    ours |= {name: vars(options)[name] for name in ("gpus", "host_memory", "dtype", "zero_stage", "lora_rank")}
    ours |= {"config": options.config_file, "lora_targets": options.lora_target_modules}
    ours["trust_remote_code"] = switch(options.trust_remote_code, "--trust_remote_code")
    # This process is as clean as a child would be.
    plan = plan_memory(rest[0], args=rest[1:], _trace=trace_step, **ours)
    if unmodelled := [f"--{name}" for name in ignored if _NOT_MODELLED.search(name)]:
        message = f"The plan is for a run without {some(unmodelled, 9)}, whose effect on memory is not modelled."
        plan.findings.append(Finding("not-modelled", "warning", message))
    if ignored := [name for name in ignored if f"--{name}" not in unmodelled and name not in _ASK_FOR_LORA]:
        plan.assumptions.append(f"taken to have no bearing on memory: {some((f'--{name}' for name in ignored), 30)}")
    print_result(stdout, *_describe(plan), *plan.findings, as_json=plan.to_dict() if options.json else None)
    return FINE if plan.fits and all(finding.severity != "error" for finding in plan.findings) else FOUND


def _describe(plan: "Plan") -> list[str]:
    rows = {name.replace("_", " "): n_bytes for name, n_bytes in plan.parts.items()}
    rows |= {"peak of the tensors": plan.peak_tensor_bytes, "overhead": plan.overhead_bytes, "in all": plan.total}
    fewest = f"Fewest frozen layers that fit: {plan.smallest_n}."
    fewest = "No number of frozen layers is enough by itself." if plan.smallest_n is None else fewest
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
        f"It {'fits' if plan.fits else 'does not fit'}: {size(plan.total)} of {size(plan.gpu_memory_bytes)}. {fewest}",
    ]
    if plan.alternatives:
        lines += ["", "Other ways to fit, least harmful first, each on top of those before it:"]
    for way in plan.alternatives:
        outcome = "not enough" if way.smallest_n is None else f"fits with {way.smallest_n} layers frozen"
        lines += [f"  {way.change}: {'fits' if way.fits else outcome}", f"      {way.flags}"]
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
