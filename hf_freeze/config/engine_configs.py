"""Adding a DeepSpeed, FSDP or accelerate config to a run's settings, with findings for its misspelt keys."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..findings import Finding, FreezeError
from . import keys
from .files import ConfigFile, read_config
from .settings import RunSettings, SettingsAndFindings
from .values import lookup, number, truth


def with_deepspeed(settings: RunSettings, file: ConfigFile) -> SettingsAndFindings:
    """Add a DeepSpeed config to the settings."""
    settings = replace(settings, deepspeed=file.data)
    settings = _with_places(settings, file, {key: key for key in file.lines})
    return settings, file.findings + _misspelt_keys(file, keys.DEEPSPEED)


def with_fsdp(settings: RunSettings, file: ConfigFile) -> SettingsAndFindings:
    """Add the file of Trainer's --fsdp_config to the settings."""
    known_keys = keys.FSDP + keys.ACCELERATE["fsdp_config"]  # with and without their prefix
    return _with_fsdp_block(settings, file, ""), file.findings + _misspelt_keys(file, {"": known_keys})


def with_accelerate(settings: RunSettings, file: ConfigFile) -> SettingsAndFindings:
    """Add an accelerate config to the settings, with the FSDP or DeepSpeed config that it has or names."""
    findings = file.findings + _misspelt_keys(file, keys.ACCELERATE)
    settings = _with_implied_arguments(settings, file)
    settings = _with_process_counts(settings, file)
    settings = _with_parallelism(settings, file)

    engine = str(file.data.get("distributed_type", "")).upper()
    if engine == "FSDP" or (not engine and "fsdp_config" in file.data):
        settings = replace(settings, fsdp={"version": 1, **(settings.fsdp or {})})  # accelerate's default
        settings = _with_fsdp_block(settings, file, "fsdp_config")
    elif engine == "DEEPSPEED" or (not engine and "deepspeed_config" in file.data):
        settings, deepspeed_findings = _with_deepspeed_block(settings, file)
        findings += deepspeed_findings
    return settings, findings


def _with_implied_arguments(settings: RunSettings, file: ConfigFile) -> RunSettings:
    """Add the precision and the compilation that accelerate turns on. Trainer's own arguments win."""
    implied = {}
    precision = str(file.data.get("mixed_precision")).lower()
    trainer_has_precision = settings.argument("bf16") or settings.argument("fp16")
    if precision in ("bf16", "fp16") and not trainer_has_precision:
        implied[precision] = True
    dynamo_backend = str(lookup(file.data, "dynamo_config.dynamo_backend")).lower()
    if dynamo_backend not in ("none", "no", "false"):
        implied["torch_compile"] = True
    return replace(settings, arguments={**implied, **settings.arguments})


def _with_process_counts(settings: RunSettings, file: ConfigFile) -> RunSettings:
    """Add accelerate's counts of processes, in all and on each machine, unless the settings have them already."""
    processes = number(file.data.get("num_processes"))
    machines = number(file.data.get("num_machines"))
    world_size = settings.world_size or None
    if not world_size and processes and processes > 0:
        world_size = int(processes)
    ranks_per_machine = settings.ranks_per_machine or None
    if not ranks_per_machine and processes and machines:
        ranks_per_machine = int(processes // machines)
    settings = replace(settings, world_size=world_size, ranks_per_machine=ranks_per_machine)
    return _with_places(settings, file, {"num_processes": "num_processes"})


def _with_parallelism(settings: RunSettings, file: ConfigFile) -> RunSettings:
    """Add accelerate's parallelism_config. The planner models hybrid sharding, and none of the other kinds."""
    sizes = {}
    for key, value in _block(file, "parallelism_config").items():
        sizes[str(key).removeprefix("parallelism_config_")] = int(number(value) or 1)

    shard_size = sizes.get("dp_shard_size", 1)
    if shard_size > 1 and sizes.get("dp_replicate_size", 1) > 1:
        settings = replace(settings, fsdp={**(settings.fsdp or {}), "dp_shard_size": shard_size})
    not_modelled = tuple(name for name in ("tp_size", "cp_size", "sp_size") if sizes.get(name, 1) > 1)
    return replace(settings, not_modelled=settings.not_modelled + not_modelled)


def _with_fsdp_block(settings: RunSettings, file: ConfigFile, block_name: str) -> RunSettings:
    """Return the settings with the FSDP keys of one block of the file added, without their prefix "fsdp_".

    Each key's original spelling and place in the file are recorded too, for findings to quote.
    """
    fsdp = dict(settings.fsdp or {})
    spellings = {}
    keys_in_file = {}
    for key, value in _block(file, block_name).items():
        name = str(key).removeprefix("fsdp_")
        fsdp[name] = value
        spellings[name] = str(key)
        keys_in_file[name] = _dotted(block_name, str(key))
    settings = replace(settings, fsdp=fsdp, spellings=spellings)
    return _with_places(settings, file, keys_in_file)


def _with_deepspeed_block(settings: RunSettings, file: ConfigFile) -> SettingsAndFindings:
    """Add accelerate's deepspeed_config block, which either names a DeepSpeed file or has the settings itself."""
    block = _block(file, "deepspeed_config")
    named_file = block.get("deepspeed_config_file")
    if named_file and named_file != "none":
        path = _find_deepspeed_file(str(named_file), file)
        settings, findings = with_deepspeed(settings, read_config(path))
        return settings, findings + _keys_refused_beside_a_file(file, block)

    spellings = {}
    keys_in_file = {"zero_optimization": "deepspeed_config"}
    for accelerate_key, deepspeed_key in keys.ACCELERATE_TO_DEEPSPEED.items():
        spellings[deepspeed_key] = accelerate_key
        keys_in_file[deepspeed_key] = f"deepspeed_config.{accelerate_key}"
    settings = replace(settings, deepspeed=_as_deepspeed_config(block), spellings=spellings)
    return _with_places(settings, file, keys_in_file), []


def _find_deepspeed_file(name: str, accelerate_file: ConfigFile) -> Path:
    """Return the path of the DeepSpeed config that an accelerate config names, or raise if there is no such file."""
    # accelerate resolves the name from the working directory; people also keep the two files side by side.
    folder = Path(accelerate_file.name).parent
    for path in (Path(os.path.expanduser(name)), folder / name, folder / Path(name).name):
        if os.path.isfile(path):
            return path
    line = accelerate_file.lines.get("deepspeed_config.deepspeed_config_file")
    raise FreezeError(f"{accelerate_file.name}:{line}: deepspeed_config_file names {name}, which does not exist.")


def _as_deepspeed_config(block: Mapping[str, Any]) -> dict[str, Any]:
    """Build the DeepSpeed config that accelerate makes of its deepspeed_config block."""
    config: dict[str, Any] = {"gradient_clipping": "auto", "zero_optimization": {"stage": 2}}
    for accelerate_key, deepspeed_key in keys.ACCELERATE_TO_DEEPSPEED.items():
        if accelerate_key not in block:
            continue
        value = block[accelerate_key]
        if accelerate_key == "zero3_save_16bit_model":
            value = truth(value)
        elif accelerate_key == "zero_stage" and value in ("0", "1", "2", "3"):
            value = int(value)
        _set_nested(config, deepspeed_key, value)
    return config


def _set_nested(config: dict[str, Any], dotted_key: str, value: object) -> None:
    """Set a dotted key in nested dicts, creating the dicts that are missing."""
    *parents, name = dotted_key.split(".")
    for parent in parents:
        config = config.setdefault(parent, {})
    config[name] = value


def _keys_refused_beside_a_file(file: ConfigFile, block: Mapping[str, Any]) -> list[Finding]:
    """Return an error for each key that accelerate refuses in a config that also names a deepspeed_config_file."""
    refused = [f"deepspeed_config.{key}" for key in block if key in keys.REFUSED_BESIDE_A_FILE]
    if file.data.get("mixed_precision") is not None:
        refused.append("mixed_precision")
    findings = []
    for key in refused:
        message = f"accelerate refuses {key} beside deepspeed_config_file."
        fix = "Delete it here, and set it in the DeepSpeed file."
        findings.append(Finding("conflict", "error", message, fix, *file.place_of(key)))
    return findings


def _misspelt_keys(file: ConfigFile, known_by_block: Mapping[str, list[str]]) -> list[Finding]:
    """Warn of each key in the file that is a typo for a known key of its block."""
    findings = []
    for block_name, known in known_by_block.items():
        block = lookup(file.data, block_name) if block_name else file.data
        for written, intended in keys.misspelt(block, known):
            key = _dotted(block_name, written)
            is_known_elsewhere = any(written in others for others in known_by_block.values())
            if key in keys.REMOVED or (block_name in keys.STRICT and is_known_elsewhere):
                continue  # a real key, which the rule removed-key or misplaced-key reports
            message = f"{key!r} is not a known key, so what it sets is ignored or the config is refused."
            fix = f"Rename it to {intended!r}."
            findings.append(Finding("unknown-key", "warning", message, fix, *file.place_of(key)))
    return findings


def _with_places(settings: RunSettings, file: ConfigFile, keys_in_file: Mapping[str, str]) -> RunSettings:
    """Return the settings with the file and line of some keys added, so that findings can point there.

    `keys_in_file` maps each key as the rules name it to its dotted path in the file. The key "" is the whole file.
    """
    if not file.name:
        return settings
    places = {**settings.places, "": (file.name, None)}
    for our_key, key_in_file in keys_in_file.items():
        if key_in_file in file.lines:
            places[our_key] = (file.name, file.lines[key_in_file])
    return replace(settings, places=places)


def _block(file: ConfigFile, name: str) -> dict[str, Any]:
    """Return a block of the file, or its top level for the name "". What is missing or not a dict reads as empty."""
    block = lookup(file.data, name) if name else file.data
    return block if isinstance(block, dict) else {}


def _dotted(block_name: str, key: str) -> str:
    """Return a key's dotted path. The top level has the name ""."""
    return f"{block_name}.{key}".lstrip(".")
