"""Rules about settings that spoil the result: lost updates, ignored values, and saves that will not load."""

import math
from collections.abc import Iterator
from typing import Any

from ..config.settings import RunSettings, lookup, number, truth
from ..findings import Finding

# These keep a correction term, so that small updates add up.
_COMPENSATING_OPTIMIZERS = ("adamw_anyprecision", "stable_adamw")


def _trains_in(settings: RunSettings, dtype: str) -> bool:
    """Whether updates are applied straight to weights of this dtype, with no fp32 master."""
    if settings.model is None or dtype not in settings.model.trainable_dtypes:
        return False
    fsdp_upcasts = settings.fsdp is not None and settings.world_size != 1 and settings.precision is not None
    return settings.deepspeed is None and not fsdp_upcasts


def fp16_weights(settings: RunSettings) -> Iterator[Finding]:
    if _trains_in(settings, "float16"):
        certain = settings.argument("optim").startswith("adamw_torch") and settings.argument("adam_epsilon") < 1e-4
        outcome = "Adam's state underflows and the weights become NaN or blow up" if certain else "updates are lost"
        message = f"Trainable weights are fp16 with no fp32 master copy, as after model.half(): {outcome}."
        fix = "Load in fp32 (no model.half(); --dtype float32 in a plan) with --bf16 or --fp16. If that does not fit, "
        fix += 'freeze layers, and pass --fp16 with trainable_dtype="float32".'
        yield settings.finding("fp16-weights", "error" if certain else "warning", "--dtype", message, fix)


def bf16_rounding(settings: RunSettings) -> Iterator[Finding]:
    if not _trains_in(settings, "bfloat16") or settings.argument("optim") in _COMPENSATING_OPTIMIZERS:
        return
    # An Adam step is about as large as the rate, and bf16 drops one below 2**-9 of the weight.
    rate, smallest = settings.argument("learning_rate"), (settings.model.typical_weight if settings.model else 0) / 512
    if 0 < rate < smallest:
        message = f"Trainable weights are bf16 with no fp32 master. At a rate of {rate:g}, most updates round away."
        fix = f'Pass trainable_dtype="float32" (--freeze_trainable_dtype float32), or a rate well above {smallest:.1g}.'
        yield settings.finding("bf16-rounding", "warning", "--learning_rate", message, fix)


def unloadable_save(settings: RunSettings) -> Iterator[Finding]:
    outcome = "saves only the engine's shards, which from_pretrained cannot load until they are consolidated."
    if not settings.saves_whole_weights:
        key = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
        message = f"ZeRO-3 without the 16-bit gather {outcome}"
        yield settings.finding("unloadable-save", "warning", key, message, f"Set {settings.spelling(key)} to true.")
    kind = str(lookup(settings.fsdp, "state_dict_type")).upper()
    if "SHARDED" in kind or "LOCAL" in kind:
        message = f"FSDP with {kind} {outcome} The final save_model() writes nothing."
        fix = f"Set {settings.spelling('state_dict_type')} to FULL_STATE_DICT, at least before the final save."
        yield settings.finding("unloadable-save", "warning", "state_dict_type", message, fix)


def clipping_ignored(settings: RunSettings) -> Iterator[Finding]:
    asked = settings.arguments.get("max_grad_norm")
    was_chosen = asked is not None and (asked != 1 or settings.typed_by_user)
    if settings.deepspeed is not None and settings.ds("gradient_clipping") is None and was_chosen:
        message = (
            f"--max_grad_norm {asked:g} is ignored, as the DeepSpeed config has no gradient_clipping. DeepSpeed's "
            "default applies: 1.0, or no clipping in older releases."
        )
        yield settings.finding("clipping-ignored", "warning", "", message, 'Add "gradient_clipping": "auto".')


def conflict(settings: RunSettings) -> Iterator[Finding]:
    for key, (flag, wanted) in _values_from_arguments(settings).items():
        written = settings.ds(key)
        if written not in (None, "auto") and wanted is not None and not _agree(written, wanted):
            name = settings.spelling(key)
            message = f"{name} is {written}, but {flag} gives {wanted}. Trainer refuses to start."
            yield settings.finding("conflict", "error", key, message, f'Set {name} to "auto".')
    if settings.argument("fp16") and settings.argument("bf16"):
        yield settings.finding("conflict", "error", "--fp16", "Both fp16 and bf16 are asked for.", "Keep one.")
    if truth(settings.ds("fp16.enabled")) and truth(settings.ds("bf16.enabled")):
        message = "fp16 and bf16 are both enabled. DeepSpeed refuses to start."
        yield settings.finding("conflict", "error", "fp16.enabled", message, 'Set both to "auto".')


def _values_from_arguments(settings: RunSettings) -> dict[str, tuple[str, Any]]:
    given = settings.arguments
    direct = {
        "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
        "gradient_accumulation_steps": "gradient_accumulation_steps",
        "gradient_clipping": "max_grad_norm",
        "optimizer.params.lr": "learning_rate",
        "optimizer.params.eps": "adam_epsilon",
        "optimizer.params.weight_decay": "weight_decay",
        "scheduler.params.warmup_max_lr": "learning_rate",
    }
    values = {key: (f"--{name}", given.get(name)) for key, name in direct.items()}
    for name, other in (("bf16", "fp16"), ("fp16", "bf16")):
        on = given.get(name) or given.get(f"{name}_full_eval")
        values[f"{name}.enabled"] = (f"--{name}", bool(on) if name in given or given.get(other) else None)
    if "adam_beta1" in given or "adam_beta2" in given:
        betas = [settings.argument("adam_beta1"), settings.argument("adam_beta2")]
        values["optimizer.params.betas"] = ("--adam_beta1 and --adam_beta2", betas)
    if settings.world_size and "per_device_train_batch_size" in given:
        per_rank = given["per_device_train_batch_size"] * settings.argument("gradient_accumulation_steps")
        values["train_batch_size"] = ("batch size x accumulation x processes", per_rank * settings.world_size)
    if given.get("warmup_steps", 0) >= 1:
        values["scheduler.params.warmup_num_steps"] = ("--warmup_steps", int(given["warmup_steps"]))
    return values


def _agree(written: Any, wanted: Any) -> bool:
    if isinstance(wanted, list):
        return isinstance(written, (list, tuple)) and len(written) == 2 and all(map(_agree, written, wanted))
    if isinstance(wanted, bool):
        return truth(written) == wanted
    value = number(written)
    return value is not None and math.isclose(value, wanted)
