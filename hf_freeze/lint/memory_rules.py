"""Rules about offload, sharding and checkpointing: settings that cost speed, or save no memory."""

from collections.abc import Iterator

from ..config.dialect import option, setting
from ..config.settings import RunSettings
from ..config.values import lookup
from ..findings import Finding, Severity
from ..text import size

# Below this, loading the whole model in every process does no harm.
_LARGE_MODEL_BYTES = 2**30


def offload(settings: RunSettings) -> Iterator[Finding]:
    """Report each key that turns offload on, and say how to do without it."""
    verdict = settings.offload_verdict  # whether the planner finds that the run fits without; None if unknown
    for key, description in _active_offloads(settings).items():
        message = f"{settings.spelling(key)} offloads {description}, which can halve training speed."
        turn_off = _how_to_turn_off(settings, key)
        severity: Severity = "warning"
        if verdict is None:
            fix = f"First try a smaller batch or freeze more layers (`hf-freeze plan` says how many), and {turn_off}."
        elif verdict.fits_without:
            fix = f"The run fits without offload, so remove it: {turn_off}."
        elif verdict.n_without is not None:
            n = verdict.n_without
            fix = (
                f"The run fits without it if you freeze {n} layers: pass {setting(freeze_top_layers=n)} and {turn_off}."
            )
        else:
            severity = "note"
            message += " This engine needs it here: without it the run does not fit, however many layers are frozen."
            fix = ""
        if verdict and verdict.host_saved_by_streaming:
            streaming = (
                f"The same layers train in {size(verdict.host_saved_by_streaming)} less CPU RAM if you drop "
                f"{'DeepSpeed' if settings.fsdp is None else 'FSDP'} and pass "
                f"{setting(freeze_stream_weights=True, gradient_checkpointing=True)}."
            )
            fix = f"{fix} {streaming}".lstrip()
        yield settings.finding("offload", severity, key, message, fix)


def _active_offloads(settings: RunSettings) -> dict[str, str]:
    """Map each offload key that takes effect to what it moves and where, such as "optimizer state to CPU"."""
    descriptions = {}
    for what, moved in (("param", "the weights"), ("optimizer", "optimizer state")):
        if not settings.offloaded(what):
            continue
        if settings.fsdp is not None:
            moved = "the weights and optimizer state"
        for key, device in settings.offloads(what).items():
            descriptions[key] = f"{moved} to {device.upper()}"
    return descriptions


def _how_to_turn_off(settings: RunSettings, key: str) -> str:
    """Return the edit that turns an offload key off, as a phrase."""
    off_value = '"none"' if key.endswith("device") else "false"
    phrase = f"set {settings.spelling(key)} to {off_value}"
    if key == "cpu_offload":
        phrase += ' (and take "offload" out of --fsdp)'
    return phrase


def inert_offload(settings: RunSettings) -> Iterator[Finding]:
    """Warn of offload that is asked for at too low a ZeRO stage to take effect."""
    for what, stage in (("param", 3), ("optimizer", 1)):  # each with the lowest stage that offloads it
        if settings.offloaded(what):  # it does take effect
            continue
        for key in settings.offloads(what):  # the keys that ask for it
            message = f"{settings.spelling(key)} saves no memory at ZeRO stage {settings.zero_stage}: it needs {stage}."
            yield settings.finding("inert-offload", "warning", key, message, f"Delete it, or use stage {stage}.")


def inert_checkpointing(settings: RunSettings) -> Iterator[Finding]:
    """Report DeepSpeed's activation_checkpointing block, which transformers models never use."""
    if isinstance(settings.ds("activation_checkpointing"), dict):
        message = "DeepSpeed's activation_checkpointing block does nothing for a transformers model."
        if settings.checkpointing:
            severity: Severity = "note"
            fix = "Delete the block; gradient checkpointing is already on."
        else:
            severity = "warning"
            message += " It saves no memory."
            turn_on = option("model.gradient_checkpointing_enable()", gradient_checkpointing=True)
            fix = f"Delete the block, and use {turn_on}."
        yield settings.finding("inert-checkpointing", severity, "activation_checkpointing", message, fix)


def single_process(settings: RunSettings) -> Iterator[Finding]:
    """Warn of FSDP or ZeRO in a run of one process, where there is nothing to shard across."""
    strategy = str(lookup(settings.fsdp, "sharding_strategy")).lower()
    uses_fsdp = settings.fsdp is not None and strategy != "no_shard"
    # Offload is a reason to run ZeRO on one device.
    offloads = settings.offloaded("optimizer") or settings.offloaded("param")
    uses_zero = settings.zero_stage > 0 and not offloads
    if settings.world_size == 1 and (uses_fsdp or uses_zero):
        engine = "FSDP" if uses_fsdp else f"ZeRO-{settings.zero_stage}"
        message = f"{engine} with one process shards nothing: the one device holds it all, and pays the overhead."
        fix = f"Launch a process for each of several GPUs, or drop {engine} and freeze layers to fit."
        yield settings.finding("single-process", "warning", "num_processes", message, fix)


def zero_init(settings: RunSettings) -> Iterator[Finding]:
    """Report a ZeRO-3 model that was loaded whole in every process, instead of being sharded as it loaded."""
    model = settings.model
    if settings.zero_stage == 3 and model is not None and model.partitioned_at_load is False:
        message = f"The model was loaded before zero.Init could act, so every process holds all {size(model.n_bytes)}."
        fix = "Create TrainingArguments before from_pretrained(); with accelerate, set zero3_init_flag: true."
        severity: Severity = "warning" if model.n_bytes > _LARGE_MODEL_BYTES else "note"
        yield settings.finding("zero-init", severity, None, message, fix)
