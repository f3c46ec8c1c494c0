"""Rules about settings that spoil the result: lost updates, ignored values, and saves that will not load."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..config.dialect import option, setting
from ..config.settings import RunSettings
from ..config.stepping import Stepping
from ..config.values import lookup, number, truth
from ..findings import Finding, Severity

# DeepSpeed's keys that must equal one of Trainer's arguments.
_ARGUMENT_BY_DEEPSPEED_KEY = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
}


def _trains_in(settings: RunSettings, dtype: str) -> bool:
    """Whether updates are applied straight to weights of this dtype, with no fp32 master."""
    if settings.model is None or dtype not in settings.model.trainable_dtypes:
        return False
    return not settings.has_engines_masters


def _unless_launcher_helps(settings: RunSettings, finding: Finding) -> Finding:
    """The finding as it is, or as a note if the job's launcher is unknown and may bring the masters."""
    if settings.is_launcher_known:
        return finding
    doubt = "Unless the launcher brings DeepSpeed or FSDP (give its file too, or --gpus 1):"
    return replace(finding, severity="note", message=f"{doubt} {finding.message}")


def _masters_option() -> str:
    return option('trainable_dtype="float32"', freeze_trainable_dtype="float32")


def fp16_weights(settings: RunSettings) -> Iterator[Finding]:
    """Report fp16 weights that train with no fp32 master. With torch's AdamW and a usual epsilon, it is an error."""
    if not _trains_in(settings, "float16"):
        return
    if settings.argument("optim").startswith("adamw_torch") and settings.argument("adam_epsilon") < 1e-4:
        severity: Severity = "error"
        outcome = "Adam's state underflows and the weights become NaN or blow up"
    else:
        severity = "warning"
        outcome = "updates are lost"
    message = f"Trainable weights are fp16 with no fp32 master copy, as after model.half(): {outcome}."
    fix = (
        f"Load in fp32 (no model.half()) with {setting(bf16=True)} or {setting(fp16=True)}. If that does not fit, "
        f"freeze layers, and pass {setting(fp16=True)} with {_masters_option()}."
    )
    yield _unless_launcher_helps(settings, settings.finding("fp16-weights", severity, "--dtype", message, fix))


def bf16_rounding(settings: RunSettings) -> Iterator[Finding]:
    """Warn of bf16 weights whose updates are rounded to nearest, at a rate so low that they round away."""
    if settings.model is None or not _trains_in(settings, "bfloat16"):
        return
    if settings.model.keeps_small_updates or settings.stepping is Stepping.COMPENSATES:
        return
    rate = settings.argument("learning_rate")
    # An Adam step is about as large as the rate, and bf16 drops one below 2**-9 of the weight.
    min_rate = settings.model.typical_weight / 2**9
    if 0 < rate < min_rate:
        message = f"Trainable weights are bf16 with no fp32 master. At a rate of {rate:g}, most updates round away."
        stochastic = option('rounding="stochastic"', freeze_rounding="stochastic")
        fix = f"Pass {stochastic}, which keeps them in the same memory."
        finding = settings.finding("bf16-rounding", "warning", "--learning_rate", message, fix)
        yield _unless_launcher_helps(settings, finding)


def unloadable_save(settings: RunSettings) -> Iterator[Finding]:
    """Warn if ZeRO-3 or FSDP will save shards that from_pretrained cannot load."""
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
    """Warn if the user chose a --max_grad_norm that the DeepSpeed config will not use."""
    asked = settings.arguments.get("max_grad_norm")
    # 1 is Trainer's default, so it counts as a choice only if the arguments came as flags that the user typed.
    was_chosen = asked is not None and (asked != 1 or settings.typed_by_user)
    if settings.deepspeed is not None and settings.ds("gradient_clipping") is None and was_chosen:
        message = (
            f"{setting(max_grad_norm=asked)} is ignored, as the DeepSpeed config has no gradient_clipping. "
            "DeepSpeed's default applies: 1.0, or no clipping in older releases."
        )
        yield settings.finding("clipping-ignored", "warning", "", message, 'Add "gradient_clipping": "auto".')


def conflict(settings: RunSettings) -> Iterator[Finding]:
    """Report DeepSpeed values that contradict Trainer's arguments, and fp16 together with bf16."""
    for key, expected in _values_trainer_expects(settings).items():
        written = settings.ds(key)
        if written in (None, "auto") or _values_agree(written, expected.value):
            continue
        name = settings.spelling(key)
        message = f"{name} is {written}, but {expected.source} gives {expected.value}. Trainer refuses to start."
        yield settings.finding("conflict", "error", key, message, f'Set {name} to "auto".')
    if settings.argument("fp16") and settings.argument("bf16"):
        yield settings.finding("conflict", "error", "--fp16", "Both fp16 and bf16 are asked for.", "Keep one.")
    if truth(settings.ds("fp16.enabled")) and truth(settings.ds("bf16.enabled")):
        message = "fp16 and bf16 are both enabled. DeepSpeed refuses to start."
        yield settings.finding("conflict", "error", "fp16.enabled", message, 'Set both to "auto".')


class _Expected(NamedTuple):
    """The value that Trainer expects of a DeepSpeed key, and the flags that it comes from."""

    source: str
    value: bool | float | list[float]


def _values_trainer_expects(settings: RunSettings) -> dict[str, _Expected]:
    """Return, by DeepSpeed key, each value that follows from the arguments that the run is known to give."""
    given = settings.arguments
    expected = {}
    for key, name in _ARGUMENT_BY_DEEPSPEED_KEY.items():
        if given.get(name) is not None:
            expected[key] = _Expected(f"--{name}", given[name])
    for precision, other_precision in (("bf16", "fp16"), ("fp16", "bf16")):
        if precision in given or given.get(other_precision):
            is_on = bool(given.get(precision) or given.get(f"{precision}_full_eval"))
            expected[f"{precision}.enabled"] = _Expected(f"--{precision}", is_on)
    if "adam_beta1" in given or "adam_beta2" in given:
        betas = [settings.argument("adam_beta1"), settings.argument("adam_beta2")]
        expected["optimizer.params.betas"] = _Expected("--adam_beta1 and --adam_beta2", betas)
    if settings.world_size and "per_device_train_batch_size" in given:
        per_rank = given["per_device_train_batch_size"] * settings.argument("gradient_accumulation_steps")
        source = "batch size x accumulation x processes"
        expected["train_batch_size"] = _Expected(source, per_rank * settings.world_size)
    if given.get("warmup_steps", 0) >= 1:  # below 1, it is a share of the run
        expected["scheduler.params.warmup_num_steps"] = _Expected("--warmup_steps", int(given["warmup_steps"]))
    return expected


def _values_agree(written: object, expected: bool | float | list[float]) -> bool:
    """Whether a value in the DeepSpeed config means the same as the expected bool, number or pair of numbers."""
    if isinstance(expected, list):
        if not isinstance(written, (list, tuple)) or len(written) != 2:
            return False
        return _values_agree(written[0], expected[0]) and _values_agree(written[1], expected[1])
    if isinstance(expected, bool):
        return truth(written) == expected
    value = number(written)
    return value is not None and math.isclose(value, expected)
