"""Rules about offload, sharding and checkpointing: settings that cost speed, or save no memory."""

from collections.abc import Iterator

from ..config.settings import RunSettings, lookup
from ..findings import Finding, Severity
from ..text import size

# Below this, loading the whole model in every process does no harm.
_LARGE_MODEL_BYTES = 2**30


def offload(settings: RunSettings) -> Iterator[Finding]:
    verdict = settings.offload_verdict
    asked = ((what, *item) for what in ("param", "optimizer") for item in settings.offloads(what).items())
    for key, (what, device) in {key: (what, device) for what, key, device in asked if settings.offloaded(what)}.items():
        moved = "optimizer state" if what == "optimizer" else "the weights"
        moved = "the weights and optimizer state" if settings.fsdp is not None else moved
        message = f"{settings.spelling(key)} offloads {moved} to {device.upper()}, which can halve training speed."
        off = '"none"' if key.endswith("device") else "false"
        change = f"set {settings.spelling(key)} to {off}"
        change += ' (and take "offload" out of --fsdp)' if key == "cpu_offload" else ""
        severity: Severity = "warning"
        if verdict is None:
            fix = f"First try a smaller batch or freeze more layers (`hf-freeze plan` says how many), and {change}."
        elif verdict.fits_without:
            fix = f"The run fits without offload, so remove it: {change}."
        elif verdict.n_without is not None:
            n = verdict.n_without
            fix = f"The run fits without it if you freeze {n} layers: pass --freeze_top_layers {n} and {change}."
        else:
            severity, fix = "note", ""
            message += " It is needed here: without it the run does not fit, however many layers are frozen."
        yield settings.finding("offload", severity, key, message, fix)


def inert_offload(settings: RunSettings) -> Iterator[Finding]:
    for what, stage in (("param", 3), ("optimizer", 1)):
        for key in () if settings.offloaded(what) else settings.offloads(what):
            message = f"{settings.spelling(key)} saves no memory at ZeRO stage {settings.zero_stage}: it needs {stage}."
            yield settings.finding("inert-offload", "warning", key, message, f"Delete it, or use stage {stage}.")


def inert_checkpointing(settings: RunSettings) -> Iterator[Finding]:
    if isinstance(settings.ds("activation_checkpointing"), dict):
        message = "DeepSpeed's activation_checkpointing block does nothing for a transformers model."
        if settings.checkpointing:
            severity: Severity = "note"
            fix = "Delete the block; gradient checkpointing is already on."
        else:
            severity, message = "warning", f"{message} It saves no memory."
            fix = "Delete the block, and pass --gradient_checkpointing or call model.gradient_checkpointing_enable()."
        yield settings.finding("inert-checkpointing", severity, "activation_checkpointing", message, fix)


def single_process(settings: RunSettings) -> Iterator[Finding]:
    uses_fsdp = settings.fsdp is not None and str(lookup(settings.fsdp, "sharding_strategy")).lower() != "no_shard"
    # Offload is a reason to run ZeRO on one device.
    uses_zero = settings.zero_stage > 0 and not (settings.offloaded("optimizer") or settings.offloaded("param"))
    if settings.world_size == 1 and (uses_fsdp or uses_zero):
        engine = "FSDP" if uses_fsdp else f"ZeRO-{settings.zero_stage}"
        message = f"{engine} with one process shards nothing: the one device holds it all, and pays the overhead."
        fix = f"Launch a process for each of several GPUs, or drop {engine} and freeze layers to fit."
        yield settings.finding("single-process", "warning", "num_processes", message, fix)


def zero_init(settings: RunSettings) -> Iterator[Finding]:
    model = settings.model
    if settings.zero_stage == 3 and model is not None and model.partitioned_at_load is False:
        message = f"The model was loaded before zero.Init could act, so every process holds all {size(model.n_bytes)}."
        fix = "Create TrainingArguments before from_pretrained(); with accelerate, set zero3_init_flag: true."
        severity: Severity = "warning" if model.n_bytes > _LARGE_MODEL_BYTES else "note"
        yield settings.finding("zero-init", severity, None, message, fix)
