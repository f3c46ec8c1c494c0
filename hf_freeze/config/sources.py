"""Building a run's settings from Trainer's arguments, and from configs given as files, dicts or names."""

import copy
import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..findings import Finding, FreezeError
from ..text import nearest
from . import keys
from .engine_configs import with_accelerate, with_deepspeed, with_fsdp
from .files import ConfigFile, read_config
from .settings import RunSettings, SettingsAndFindings
from .trainer_arguments import DEFAULTS, known_arguments, split_flags

Config = str | os.PathLike[str] | Mapping[str, Any]
_ZERO_PRESET = re.compile(r"zero(?P<stage>[0-3])(?P<offload>_offload)?")  # ms-swift's names, such as "zero3_offload"
# "hybrid_shard" comes after the longer name that contains it.
_FSDP_STRATEGIES = ("no_shard", "shard_grad_op", "hybrid_shard_zero2", "hybrid_shard")


def from_arguments(source: object, world_size: int | None = None) -> SettingsAndFindings:
    """Build settings from a TrainingArguments, a mapping or a list of flags, and from the configs that it names."""
    arguments = known_arguments(source)
    max_steps = arguments.get("max_steps", -1)
    settings = RunSettings(
        arguments,
        typed_by_user=isinstance(source, (list, tuple, Mapping)),
        world_size=world_size,
        total_steps=max_steps if max_steps > 0 else None,
    )
    findings = misspelt_flags(source)

    fsdp_options = str(arguments.get("fsdp") or "false").lower()
    if fsdp_options != "false":
        settings = replace(settings, fsdp=_fsdp_config_from(fsdp_options))
        if arguments.get("fsdp_config"):
            settings, fsdp_findings = with_fsdp(settings, load(arguments["fsdp_config"]))
            findings += fsdp_findings
    if arguments.get("deepspeed"):
        settings, deepspeed_findings = with_config(settings, arguments["deepspeed"])
        findings += deepspeed_findings
    return settings, findings


def _fsdp_config_from(options: str) -> dict[str, bool | str]:
    """Convert the value of --fsdp, such as "hybrid_shard offload", to the keys of an FSDP config."""
    config: dict[str, bool | str] = {}
    if "offload" in options:
        config["cpu_offload"] = True
    for strategy in _FSDP_STRATEGIES:
        if strategy in options:
            config["sharding_strategy"] = strategy
            break
    return config


def misspelt_flags(source: object) -> list[Finding]:
    """Warn of each typo for one of Trainer's flags, if `source` is a list of flags."""
    if not isinstance(source, (list, tuple)):
        return []
    findings = []
    for name, _ in split_flags(source):
        if name.removeprefix("no_") in DEFAULTS:
            continue
        matches = nearest(name, DEFAULTS, limit=1, cutoff=0.93)  # high, since a script has flags of its own
        if matches:
            message = f"--{name} is not a Trainer flag, and was ignored."
            findings.append(Finding("unknown-key", "warning", message, f"Write --{matches[0]}."))
    return findings


def with_config(settings: RunSettings, config: Config | ConfigFile) -> SettingsAndFindings:
    """Add an accelerate, DeepSpeed or FSDP config to the settings, and return them with the config's findings.

    A config does not say which kind it is, so it is taken for the kind that knows most of its top-level keys.
    """
    file = config if isinstance(config, ConfigFile) else load(config)
    names = list(file.data)[: keys.MAX_KEYS_COMPARED]
    n_accelerate = _count_known(names, keys.ACCELERATE[""])
    n_deepspeed = _count_known(names, keys.DEEPSPEED[""])
    n_fsdp = sum(_is_fsdp_key(name, file.data[name]) for name in names)

    n_known = max(n_accelerate, n_deepspeed, n_fsdp)
    if n_known == 0 or n_known < len(names) / 4:
        raise FreezeError(
            f"{file.name or 'The dict'} is not a DeepSpeed, FSDP or accelerate config: it has none of the usual "
            "keys, such as zero_optimization or distributed_type, or a job's model_name_or_path."
        )
    if n_known == n_accelerate:
        return with_accelerate(settings, file)
    if n_known == n_deepspeed:
        return with_deepspeed(settings, file)
    return with_fsdp(settings, file)


def _count_known(names: list[str], known: list[str]) -> int:
    """Count the names that are known keys, or typos for them."""
    return sum(keys.closest_key(name, known) is not None for name in names)


def _is_fsdp_key(name: object, value: object) -> bool:
    """Whether a top-level entry of a config is one of FSDP's settings, with or without the prefix "fsdp_"."""
    if isinstance(value, dict):  # DeepSpeed has an activation_checkpointing too, which is a block
        return False
    return str(name).removeprefix("fsdp_") in keys.FSDP


def load(config: Config) -> ConfigFile:
    """Read a config that is given as a dict, JSON text, a path, or a name such as "zero3"."""
    if isinstance(config, Mapping):
        return ConfigFile("", copy.deepcopy(dict(config)))
    if isinstance(config, str) and config.lstrip().startswith("{"):
        try:
            return ConfigFile("", json.loads(config))
        except (ValueError, RecursionError) as error:
            raise FreezeError(f"The config given on the command line is not JSON: {error}") from error
    if not isinstance(config, (str, os.PathLike)):
        raise FreezeError(f"A config is a path or a dict, not {type(config).__name__}.")
    preset = _ZERO_PRESET.fullmatch(str(config))
    if preset and not os.path.isfile(config):
        return ConfigFile("", _preset_config(int(preset["stage"]), offloads=bool(preset["offload"])))
    return read_config(Path(config))


def zero_config(stage: int) -> dict[str, Any]:
    """Build a DeepSpeed config for a ZeRO stage, which leaves all that it can to Trainer, as the examples do."""
    return {
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": "auto",
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": "auto",
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }


def _preset_config(stage: int, offloads: bool) -> dict[str, Any]:
    """Build the DeepSpeed config that a name such as "zero3_offload" stands for."""
    config = zero_config(stage)
    if offloads:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
        if stage == 3:
            config["zero_optimization"]["offload_param"] = {"device": "cpu"}
    return config
