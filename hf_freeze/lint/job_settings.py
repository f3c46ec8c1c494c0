"""The run that a job's file describes, as far as that can be told without torch."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config.commands import Command, read_command
from ..config.files import ConfigFile
from ..config.flag_names import our_name
from ..config.flags import options_from, take_flags
from ..config.jobs import Job
from ..config.options import FreezeOptions, Options, any_keeps_small_updates
from ..config.parsing import dtype_name
from ..config.settings import ModelFacts, SettingsAndFindings
from ..config.sources import from_arguments, misspelt_flags, with_config
from ..config.trainer_arguments import split_flags
from ..config.values import lookup
from ..findings import Finding


def settings_of(job: Job, typed: Sequence[str], world_size: int | None) -> SettingsAndFindings:
    """Build the RunSettings that a job's file describes, and return them with the findings from reading it.

    `typed` are the words of the user's command line, which override the file's keys.
    """
    freeze_flags, other_words = take_flags(job.before(typed))
    options = options_from(freeze_flags)  # raises for a bad value
    command = read_command(dict(split_flags(other_words)), needs_rank=False)
    settings, findings = from_arguments(command.arguments, world_size or command.gpus)
    if job.accelerate_config:
        settings, accelerate_findings = with_config(settings, job.accelerate_config)
        findings += accelerate_findings
    elif settings.world_size != 1 and settings.fsdp is None:
        settings = replace(settings, is_launcher_known=False)

    # With no model to inspect, infer from the job whether 16-bit weights train with no fp32 copy.
    has_adapter = command.loading.lora_rank is not None  # PEFT keeps adapters in fp32
    has_fp32_masters = freeze_flags.freeze_trainable_dtype or (command.freeze_mode and command.freeze_mode.has_masters)
    if not has_adapter and not has_fp32_masters:
        dtype = _loaded_dtype(command)
        if dtype in ("bfloat16", "float16"):
            keeps_small_updates = any_keeps_small_updates(options)
            settings = replace(settings, model=ModelFacts(frozenset({dtype}), keeps_small_updates))

    # Let findings point to the job's lines. A place in an engine's own file wins.
    settings = replace(settings, places={**_places_in_job(job.file, typed), **settings.places})
    findings += _check_depth(options, command.model, job.file)
    return settings, [*job.findings, *findings, *misspelt_flags(other_words)]


def _places_in_job(file: ConfigFile, typed: Sequence[str]) -> dict[str, tuple[str, int | None]]:
    """Return the file and line of each of a job's arguments, and of each key of a DeepSpeed config inside it."""
    overridden = dict(split_flags(typed))
    places: dict[str, tuple[str, int | None]] = {"": (file.name, None)}
    for key, line in file.lines.items():
        if key not in overridden:
            places[f"--{our_name(key)}"] = (file.name, line)
        if key.startswith("deepspeed."):
            places[key.removeprefix("deepspeed.")] = (file.name, line)
    return places


def _check_depth(options: list[Options], model: str | None, file: ConfigFile) -> list[Finding]:
    """Report a job that freezes more layers than its model has, if the model's config is on this disk."""
    freezing = next((item for item in options if isinstance(item, FreezeOptions)), None)
    if freezing is None or freezing.layers_path or not isinstance(freezing.n, int):
        return []
    config = _saved_config(model)
    if config.get("is_encoder_decoder"):
        return []
    depth = lookup(config, "text_config.num_hidden_layers") or config.get("num_hidden_layers") or config.get("n_layer")
    if not isinstance(depth, int) or abs(freezing.n) <= depth:
        return []
    message = f"freeze_top_layers is {freezing.n}, and the model has {depth} layers. The run will refuse that."
    fix = f"Give a number from -{depth} to {depth}."
    return [Finding("bad-value", "error", message, fix, *file.place_of("freeze_top_layers"))]


def _loaded_dtype(command: Command) -> str:
    """Return the dtype that the job loads its model in, or "none". "auto" is resolved only for a model on disk."""
    dtype = dtype_name(command.loading.dtype)
    if dtype != "auto":
        return dtype
    config = _saved_config(command.model)
    keys = ("dtype", "torch_dtype", "text_config.dtype", "text_config.torch_dtype")
    return dtype_name(next(filter(None, (lookup(config, key) for key in keys)), None))


def _saved_config(model: str | None) -> dict[str, Any]:
    """Return the config.json of a model's folder, or nothing if it cannot be read."""
    if model:
        with suppress(OSError, ValueError, TypeError, RecursionError):
            return dict(json.loads(Path(model, "config.json").read_bytes()))
    return {}
