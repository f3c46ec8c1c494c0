"""From files, dicts and arguments to the settings of a run."""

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
from .files import ConfigFile, read_config
from .settings import DEFAULTS, RunSettings, known_arguments, lookup, number, split_flags, truth

Config = str | os.PathLike[str] | Mapping[str, Any]
SettingsAndFindings = tuple[RunSettings, list[Finding]]
_STAGE_BY_NAME = re.compile(r"zero([0-3])(_offload)?")  # as ms-swift has them


def from_arguments(source: Any, world_size: int | None = None) -> SettingsAndFindings:
    """The run that a TrainingArguments, a mapping or a list of flags describes, with the configs that it names."""
    arguments = known_arguments(source if source is not None else {})
    steps = arguments.get("max_steps", -1)
    settings = RunSettings(
        arguments,
        typed_by_user=isinstance(source, (list, tuple, Mapping)),
        world_size=world_size,
        total_steps=steps if steps > 0 else None,
    )
    findings = misspelt_flags(source)
    options = str(arguments.get("fsdp") or "false").lower()
    if options != "false":
        strategy = next(
            (name for name in ("no_shard", "shard_grad_op", "hybrid_shard_zero2", "hybrid_shard") if name in options),
            None,
        )
        flags = {"cpu_offload": "offload" in options or None, "sharding_strategy": strategy}
        settings = replace(settings, fsdp={key: value for key, value in flags.items() if value})
        if arguments.get("fsdp_config"):
            settings, more = _with_fsdp(settings, load(arguments["fsdp_config"]))
            findings += more
    if arguments.get("deepspeed"):
        settings, more = with_config(settings, arguments["deepspeed"])
        findings += more
    return settings, findings


def misspelt_flags(source: Any) -> list[Finding]:
    """Only the nearest of misses, since a script has flags of its own."""
    words = source if isinstance(source, (list, tuple)) else []
    names = (name for name, _ in split_flags(words) if name.removeprefix("no_") not in DEFAULTS)
    return [
        Finding("unknown-key", "warning", f"--{name} is not a Trainer flag, and was ignored.", f"Write --{near[0]}.")
        for name in names
        if (near := nearest(name, DEFAULTS, limit=1, cutoff=0.93))
    ]


def with_config(settings: RunSettings, config: Config | ConfigFile) -> SettingsAndFindings:
    file = config if isinstance(config, ConfigFile) else load(config)
    names = list(file.data)[:200]
    scores = [
        (sum(keys.meant(name, keys.ACCELERATE[""]) is not None for name in names), _with_accelerate),
        (sum(keys.meant(name, keys.DEEPSPEED[""]) is not None for name in names), _with_deepspeed),
        (sum(_is_fsdp_key(name, file.data[name]) for name in names), _with_fsdp),
    ]
    score, read = max(scores, key=lambda entry: entry[0])
    if not score or score < len(names) / 4:
        raise FreezeError(
            f"{file.name or 'The dict'} is not a DeepSpeed, FSDP or accelerate config: it has none of the usual "
            "keys, such as zero_optimization or distributed_type, or a job's model_name_or_path."
        )
    return read(settings, file)


def zero_config(stage: int) -> dict[str, Any]:
    """A config that leaves all it can to Trainer, as the examples do."""
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    zero = {"stage": stage, **dict.fromkeys(sizes, "auto"), "stage3_gather_16bit_weights_on_model_save": True}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    precision = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
    return {"zero_optimization": zero, **precision, **dict.fromkeys(automatic, "auto")}


def _is_fsdp_key(name: Any, value: Any) -> bool:
    return not isinstance(value, dict) and str(name).removeprefix("fsdp_") in keys.FSDP


def load(config: Config) -> ConfigFile:
    if isinstance(config, Mapping):
        return ConfigFile("", copy.deepcopy(dict(config)))
    if isinstance(config, str) and config.lstrip().startswith("{"):
        try:
            return ConfigFile("", json.loads(config))
        except (ValueError, RecursionError) as error:
            raise FreezeError(f"The config given on the command line is not JSON: {error}") from error
    if not isinstance(config, (str, os.PathLike)):
        raise FreezeError(f"A config is a path or a dict, not {type(config).__name__}.")
    if (named := _STAGE_BY_NAME.fullmatch(str(config))) and not os.path.isfile(config):
        return ConfigFile("", _config_named(int(named[1]), bool(named[2])))
    return read_config(Path(config))


def _config_named(stage: int, offloads: bool) -> dict[str, Any]:
    config, offloaded = zero_config(stage), ("optimizer", "param")[: offloads * (1 + (stage == 3))]
    config["zero_optimization"] |= {f"offload_{what}": {"device": "cpu"} for what in offloaded}
    return config


def _places(file: ConfigFile, renamed: Mapping[str, str]) -> dict[str, tuple[str, int | None]]:
    """`renamed` maps our dotted keys to the file's."""
    found = {ours: (file.name, file.lines[theirs]) for ours, theirs in renamed.items() if theirs in file.lines}
    return {"": (file.name, None), **found} if file.name else {}


def _misspellings(file: ConfigFile, blocks: Mapping[str, list[str]]) -> list[Finding]:
    findings = []
    for block, known in blocks.items():
        for wrong, right in keys.misspelt(lookup(file.data, block) if block else file.data, known):
            key = f"{block}.{wrong}".lstrip(".")
            if key in keys.REMOVED or (block in keys.STRICT and any(wrong in known for known in blocks.values())):
                continue  # a real key, of which a rule has more to say
            message = f"{key!r} is not a known key, so what it sets is ignored or the config is refused."
            findings.append(Finding("unknown-key", "warning", message, f"Rename it to {right!r}.", *file.place_of(key)))
    return findings


def _with_deepspeed(settings: RunSettings, file: ConfigFile) -> SettingsAndFindings:
    places = {**settings.places, **_places(file, {key: key for key in file.lines})}
    return replace(settings, deepspeed=file.data, places=places), file.findings + _misspellings(file, keys.DEEPSPEED)


def _with_fsdp(settings: RunSettings, file: ConfigFile, block: str = "") -> SettingsAndFindings:
    given = lookup(file.data, block) if block else file.data
    given = given if isinstance(given, dict) else {}
    written = {str(key).removeprefix("fsdp_"): str(key) for key in given}
    fsdp = {**(settings.fsdp or {}), **{str(key).removeprefix("fsdp_"): value for key, value in given.items()}}
    places = {**settings.places, **_places(file, {ours: f"{block}.{key}".lstrip(".") for ours, key in written.items()})}
    findings = [] if block else file.findings + _misspellings(file, {"": keys.FSDP + keys.ACCELERATE["fsdp_config"]})
    return replace(settings, fsdp=fsdp, places=places, spellings=written), findings


def _with_accelerate(settings: RunSettings, file: ConfigFile) -> SettingsAndFindings:
    findings = file.findings + _misspellings(file, keys.ACCELERATE)
    processes = number(file.data.get("num_processes"))
    machines = number(file.data.get("num_machines"))
    precision = str(file.data.get("mixed_precision")).lower()
    applies = precision in ("bf16", "fp16") and not (settings.argument("bf16") or settings.argument("fp16"))
    implied = {precision: True} if applies else {}
    if str(lookup(file.data, "dynamo_config.dynamo_backend")).lower() not in ("none", "no", "false"):
        implied["torch_compile"] = True
    settings = replace(
        settings,
        arguments={**implied, **settings.arguments},
        world_size=settings.world_size or (int(processes) if processes and processes > 0 else None),
        ranks_per_machine=settings.ranks_per_machine
        or (int(processes // machines) if processes and machines else None),
        places={**settings.places, **_places(file, {"num_processes": "num_processes"})},
    )
    parallelism = file.data.get("parallelism_config")
    settings = _with_parallelism(settings, parallelism) if isinstance(parallelism, dict) else settings
    kind = str(file.data.get("distributed_type", "")).upper()
    if kind == "FSDP" or (not kind and "fsdp_config" in file.data):
        settings = replace(settings, fsdp={"version": 1, **(settings.fsdp or {})})  # accelerate's default
        return _with_fsdp(settings, file, "fsdp_config")[0], findings
    if kind == "DEEPSPEED" or (not kind and "deepspeed_config" in file.data):
        settings, more = _with_accelerate_deepspeed(settings, file)
        findings += more
    return settings, findings


def _with_parallelism(settings: RunSettings, block: Mapping[str, Any]) -> RunSettings:
    sizes = {str(key).removeprefix("parallelism_config_"): int(number(value) or 1) for key, value in block.items()}
    split = tuple(name for name in ("tp_size", "cp_size", "sp_size") if sizes.get(name, 1) > 1)
    hybrid = {"dp_shard_size": sizes.get("dp_shard_size", 1)} if sizes.get("dp_replicate_size", 1) > 1 else None
    fsdp = {**(settings.fsdp or {}), **hybrid} if hybrid and hybrid["dp_shard_size"] > 1 else settings.fsdp
    return replace(settings, fsdp=fsdp, not_modelled=settings.not_modelled + split)


def _with_accelerate_deepspeed(settings: RunSettings, file: ConfigFile) -> SettingsAndFindings:
    block = file.data.get("deepspeed_config")
    block = block if isinstance(block, dict) else {}
    named = block.get("deepspeed_config_file")
    if named and named != "none":
        # accelerate resolves it from the working directory; people also keep the two files side by side.
        beside = Path(file.name).parent
        places = (Path(os.path.expanduser(str(named))), beside / str(named), beside / Path(str(named)).name)
        path = next((path for path in places if os.path.isfile(path)), None)
        if path is None:
            line = file.lines.get("deepspeed_config.deepspeed_config_file")
            raise FreezeError(f"{file.name}:{line}: deepspeed_config_file names {named}, which does not exist.")
        settings, findings = _with_deepspeed(settings, read_config(path))
        return settings, findings + _refused_beside_a_file(file, block)
    config: dict[str, Any] = {"gradient_clipping": "auto", "zero_optimization": {"stage": 2}}
    for theirs, ours in keys.ACCELERATE_TO_DEEPSPEED.items():
        if theirs in block:
            *parents, last = ours.split(".")
            node = config
            for parent in parents:
                node = node.setdefault(parent, {})
            value = truth(block[theirs]) if theirs == "zero3_save_16bit_model" else block[theirs]
            node[last] = int(value) if theirs == "zero_stage" and value in tuple("0123") else value
    spellings = {ours: theirs for theirs, ours in keys.ACCELERATE_TO_DEEPSPEED.items()}
    written = {ours: f"deepspeed_config.{theirs}" for ours, theirs in spellings.items()}
    places_found = _places(file, {"zero_optimization": "deepspeed_config", **written})
    return replace(settings, deepspeed=config, spellings=spellings, places={**settings.places, **places_found}), []


def _refused_beside_a_file(file: ConfigFile, block: Mapping[str, Any]) -> list[Finding]:
    refused = [f"deepspeed_config.{key}" for key in block if key in keys.REFUSED_BESIDE_A_FILE]
    refused += ["mixed_precision"] if file.data.get("mixed_precision") is not None else []
    fix = "Delete it here, and set it in the DeepSpeed file."
    message = "accelerate refuses {} beside deepspeed_config_file."
    return [Finding("conflict", "error", message.format(key), fix, *file.place_of(key)) for key in refused]
