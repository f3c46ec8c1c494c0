"""From plan_memory's keywords and a pasted command to the run that they describe."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from ..config import commands
from ..config.cards import named_card
from ..config.flags import FLAGS, take_flags, values_for
from ..config.options import FreezeOptions
from ..config.parsing import positive_int
from ..config.settings import DEFAULTS, RunSettings, known_arguments, split_flags
from ..config.sources import Config, from_arguments, misspelt_flags, with_config, zero_config
from ..findings import Finding, FreezeError
from ..text import some, suggestion
from . import hardware
from .drafts import Run
from .states import refuse_misspelt_optimizer

MAX_TOKENS = 2**24


@dataclass(frozen=True)
class Request:
    run: Run
    seq_len: int
    findings: list[Finding]
    without_bearing: list[str]
    implied: list[str]  # the framework's defaults, as flags


def read_request(args: Any, keywords: Mapping[str, Any], config: Config | None, stage: int | None) -> Request:
    """A keyword wins over a flag."""
    ours = {item.name: keywords[item.name] for item in fields(FreezeOptions) if item.name in keywords}
    theirs = {name: value for name, value in keywords.items() if name not in ours and value not in (None, ())}
    length = positive_int(ours.pop("seq_len"), "seq_len")
    for name in theirs.keys() - DEFAULTS.keys() - commands.NAMES:
        raise FreezeError(f"plan_memory has no setting {name!r}.{suggestion(name, [*DEFAULTS, *commands.NAMES])}")
    args = shlex.split(args) if isinstance(args, str) else args or {}
    is_typed = isinstance(args, (list, tuple))
    freezing, words = take_flags(args if is_typed else commands.as_words(commands.as_flags(_fields_of(args))))
    flags = dict(split_flags(words))
    as_given = known_arguments(theirs) if is_typed else known_arguments(args) | known_arguments(theirs)
    flags = {name: values for name, values in flags.items() if name not in as_given and name not in theirs}
    named = commands.as_flags({name: value for name, value in theirs.items() if name not in as_given})
    implied = commands.framework_defaults(flags | named, as_given)
    command = commands.read_command({**implied, **flags, **named})
    options = FreezeOptions(**{"n": 0, **command.freezing, **values_for(FreezeOptions, freezing), **ours})
    seq_len = max(length, options.seq_len or 0, *command.lengths.values())
    settings, findings = _settings(command, command.arguments | as_given, config, stage)
    if positive_int(settings.argument("per_device_train_batch_size"), "The batch size") * seq_len > MAX_TOKENS:
        raise FreezeError(f"Batch size times seq_len is past the planner's limit of {MAX_TOKENS:,} tokens.")
    is_t4 = options.gpu_memory == named_card("T4") and settings.precision != "bf16"
    is_here = options.gpu_memory is None and torch.cuda.is_available()
    settings = replace(settings, old_gpu=is_t4 or (is_here and hardware.is_old_gpu(torch.device("cuda"))))
    if shorter := [f"--{name} {value}" for name, value in command.lengths.items() if value < seq_len]:
        findings.append(
            Finding("two-lengths", "note", f"The plan is for {seq_len} tokens, though {some(shorter)} is less.")
        )
    unknown = [flag for flag in command.unread if not _has_no_bearing(flag[2:])]
    if unknown:
        findings.append(
            Finding("not-understood", "warning", f"Not understood, and so left out of the plan: {some(unknown, 30)}.")
        )
    others = [flag for flag in command.unread if flag not in unknown]
    return Request(
        Run(command.loading, options, settings),
        seq_len,
        findings + misspelt_flags(args),
        others,
        commands.as_words(implied),
    )


def _fields_of(args: Any) -> Mapping[str, Any]:
    return args if isinstance(args, Mapping) else {name: getattr(args, name, None) for name in FLAGS}


def _has_no_bearing(name: str) -> bool:
    from transformers import TrainingArguments

    return name.removeprefix("no_") in TrainingArguments.__dataclass_fields__ or commands.has_no_bearing(name)


def _settings(
    command: commands.Command, arguments: Mapping[str, Any], config: Config | None, stage: int | None
) -> tuple[RunSettings, list[Finding]]:
    settings, findings = from_arguments(arguments, command.gpus)
    settings = replace(
        settings,
        ranks_per_machine=command.ranks_per_machine,
        padded=command.padded,
        chunked_loss=command.chunked_loss,
        not_modelled=tuple(command.not_modelled),
    )
    if config is not None:
        settings, more = with_config(settings, config)
        findings += more
    settings = replace(settings, world_size=settings.world_size or torch.cuda.device_count() or 1)
    if stage is not None:
        if stage not in (0, 1, 2, 3):
            raise FreezeError(f"zero_stage is 0, 1, 2 or 3, not {stage!r}.")
        if settings.deepspeed is not None and settings.zero_stage != stage:
            raise FreezeError(f"zero_stage is {stage} and the DeepSpeed config says {settings.zero_stage}. Drop one.")
        if settings.deepspeed is None and stage:
            settings = replace(settings, deepspeed=zero_config(stage))
    refuse_misspelt_optimizer(settings.argument("optim"))
    positive_int(settings.argument("gradient_accumulation_steps"), "gradient_accumulation_steps")
    return settings, findings
