"""Running the rules."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..findings import Finding, FreezeError
from ..options import Patterns, split_names
from ..settings import RunSettings
from ..text import suggestion
from . import memory_rules, result_rules, schedule_rules
from .sources import Config, from_arguments, with_config

RULES: dict[str, Callable[[RunSettings], Iterator[Finding]]] = {
    "fp16-weights": result_rules.fp16_weights,
    "conflict": result_rules.conflict,
    "bad-value": result_rules.bad_value,
    "offload": memory_rules.offload,
    "constant-lr": schedule_rules.constant_lr,
    "scheduler-override": schedule_rules.scheduler_override,
    "decay-length": schedule_rules.decay_length,
    "inert-checkpointing": memory_rules.inert_checkpointing,
    "inert-offload": memory_rules.inert_offload,
    "single-process": memory_rules.single_process,
    "zero-init": memory_rules.zero_init,
    "bf16-rounding": result_rules.bf16_rounding,
    "unloadable-save": result_rules.unloadable_save,
    "clipping-ignored": result_rules.clipping_ignored,
}
# The first three come from reading a file, the last two from the planner.
CODES = (*RULES, "syntax", "duplicate-key", "unknown-key", "does-not-fit", "host-memory")


def lint_config(
    *configs: Config | Any, args: Any = None, model: Any = None, world_size: int | None = None, ignore: Patterns = ()
) -> list[Finding]:
    """Findings on DeepSpeed, FSDP or accelerate configs (paths or dicts), each judged as a run of its own.

    `args` is a TrainingArguments (which may also come first), a dict of its fields, or a list of flags.
    """
    ignored = checked_codes(ignore)
    if args is None and configs and not isinstance(configs[0], (str, os.PathLike, Mapping)):
        args, configs = configs[0], configs[1:]
    base, findings = from_arguments(args, world_size or getattr(args, "world_size", None))
    if model is not None:
        from .observed import model_facts

        base = replace(base, model=model_facts(model))
    described = [with_config(base, config) for config in configs]
    if not configs or base.deepspeed is not None:
        described.insert(0, (base, []))
    for settings, from_reading in described:
        findings += from_reading + run_rules(settings)
    return [finding for finding in dict.fromkeys(findings) if finding.code not in ignored]


def run_rules(settings: RunSettings) -> list[Finding]:
    return [finding for rule in RULES.values() for finding in rule(settings)]


def checked_codes(ignore: Patterns) -> tuple[str, ...]:
    codes = split_names(ignore, "ignore")
    for code in codes:
        if code not in CODES:
            hint = suggestion(code, CODES) or f" The codes are: {', '.join(CODES)}."
            raise FreezeError(f"Cannot ignore {code!r}: no rule has that code.{hint}")
    return codes
