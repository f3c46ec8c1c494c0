"""The run that a job's file describes, as far as that can be told without torch."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..config.commands import Command, read_command
from ..config.files import ConfigFile
from ..config.flags import options_from, take_flags
from ..config.jobs import Job
from ..config.parsing import dtype_name
from ..config.settings import ModelFacts, split_flags
from ..config.sources import SettingsAndFindings, from_arguments, misspelt_flags, with_config


def settings_of(job: Job, typed: Sequence[str], world_size: int | None) -> SettingsAndFindings:
    freezing, words = take_flags(job.before(typed))
    options_from(freezing)
    command = read_command(dict(split_flags(words)), needs_rank=False)
    settings, findings = from_arguments(command.arguments, world_size or command.gpus)
    if job.accelerate_config:
        settings, more = with_config(settings, job.accelerate_config)
        findings += more
    # PEFT keeps adapters in fp32.
    has_masters = command.loading.lora_rank or freezing.freeze_trainable_dtype or "trainable_dtype" in command.freezing
    if not has_masters and (dtype := _loaded_dtype(command)) in ("bfloat16", "float16"):
        settings = replace(settings, model=ModelFacts(frozenset({dtype})))
    settings = replace(settings, places={**_places(job.file, typed), **settings.places})
    return settings, [*job.findings, *findings, *misspelt_flags(words)]


def _places(file: ConfigFile, typed: Sequence[str]) -> dict[str, tuple[str, int | None]]:
    """Of its arguments, and of a DeepSpeed config that is written into it."""
    overridden, inline = dict(split_flags(typed)), "deepspeed."
    lines = {f"--{key}": line for key, line in file.lines.items() if key not in overridden}
    lines |= {key.removeprefix(inline): line for key, line in file.lines.items() if key.startswith(inline)}
    return {"": (file.name, None), **{key: (file.name, line) for key, line in lines.items()}}


def _loaded_dtype(command: Command) -> str:
    """Only if the job says. For "auto", that takes a model on this disk."""
    dtype = dtype_name(command.loading.dtype)
    if dtype == "auto" and command.model:
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            config = json.loads(Path(command.model, "config.json").read_bytes())
            return dtype_name(config.get("dtype") or config.get("torch_dtype"))
    return dtype
