"""Rules about the learning rate over time."""

from collections.abc import Iterator

from ..config.dialect import setting
from ..config.settings import RunSettings
from ..config.values import number
from ..findings import Finding

# The values of --lr_scheduler_type that do the same as each of DeepSpeed's schedulers.
_EQUIVALENT_TYPES = {
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine", "cosine_with_min_lr"),
}
_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")
_FLAT_SHARE = 0.99  # a schedule that ends above this share of its peak counts as constant
_DECAYS_TOO_SOON = "the rest of the run learns next to nothing"
_DECAYS_TOO_LATE = "the run ends with the rate still high"


def _final_share_of_peak(settings: RunSettings) -> float | None:
    """Return the last rate of the user's own scheduler as a share of its highest, or None if that is unknown."""
    curve = settings.rate_curve
    if curve and max(curve) > 0:
        return curve[-1] / max(curve)
    return None


def constant_lr(settings: RunSettings) -> Iterator[Finding]:
    """Warn if the learning rate never decays, whether DeepSpeed, the user's scheduler or Trainer sets it."""
    deepspeed_type = settings.ds("scheduler.type")
    trainer_type = settings.argument("lr_scheduler_type")
    final_share = _final_share_of_peak(settings)
    key = "--lr_scheduler_type"
    cosine = setting(lr_scheduler_type="cosine")
    if deepspeed_type is not None:
        if not _deepspeed_rate_is_constant(settings):
            return
        key = "scheduler.type"
        source = f"DeepSpeed's {deepspeed_type} scheduler"
        fix = f'Delete the "scheduler" block and pass {cosine}.'
    elif final_share is not None and final_share >= _FLAT_SHARE:
        source = "Your scheduler"
        fix = "Pass one that decays, such as get_cosine_schedule_with_warmup."
    elif trainer_type in ("constant", "constant_with_warmup"):
        source = setting(lr_scheduler_type=trainer_type)
        fix = f"Pass {cosine}."
    else:
        return
    message = f"{source} holds the learning rate constant after warm-up. The loss ends higher, and can rise each epoch."
    yield settings.finding("constant-lr", "warning", key, message, fix)


def _deepspeed_rate_is_constant(settings: RunSettings) -> bool:
    """Whether the scheduler in the DeepSpeed config never lowers the rate."""
    scheduler_type = settings.ds("scheduler.type")
    gamma = settings.ds("scheduler.params.gamma")
    end_factor = settings.ds("scheduler.params.end_factor")
    if scheduler_type in ("WarmupLR", "ConstantLR"):
        return True
    if scheduler_type == "LinearLR" and end_factor is None:  # by default it only rises
        return True
    return number(gamma) == 1 or number(end_factor) == 1


def scheduler_override(settings: RunSettings) -> Iterator[Finding]:
    """Warn if DeepSpeed's scheduler replaces a different --lr_scheduler_type that the user chose."""
    kind = settings.ds("scheduler.type")
    asked = settings.arguments.get("lr_scheduler_type")
    was_chosen = asked is not None and (asked != "linear" or settings.typed_by_user)  # linear is Trainer's default
    if isinstance(kind, str) and was_chosen and asked not in _EQUIVALENT_TYPES.get(kind, ()):
        overridden = setting(lr_scheduler_type=asked)
        message = f"DeepSpeed's {kind} scheduler silently overrides {overridden}, which has no effect."
        fix = 'Delete the "scheduler" block.'
        yield settings.finding("scheduler-override", "warning", "scheduler.type", message, fix)


def long_warmup(settings: RunSettings) -> Iterator[Finding]:
    """Warn if the run ends before its warm-up does."""
    steps, key = settings.total_steps, "scheduler.params.warmup_num_steps"
    warmup = number(settings.ds(key))
    if warmup is None:
        # A scheduler that the user has made, or one without a warm-up, does not read the argument.
        if settings.rate_curve or settings.argument("lr_scheduler_type") in _WITHOUT_WARMUP:
            return
        warmup, key = settings.argument("warmup_steps"), "--warmup_steps"
    if steps and warmup > steps:
        message = f"The warm-up takes {warmup:,.0f} steps and the run {steps:,}, so the learning rate is never reached."
        fix = f"Set {key} to about {steps // 10}."
        yield settings.finding("long-warmup", "warning", key, message, fix)


def decay_length(settings: RunSettings) -> Iterator[Finding]:
    """Warn if the learning rate decays over many more or fewer steps than the run has."""
    yield from _deepspeed_decay_length(settings)
    if settings.ds("scheduler") is None:
        yield from _own_decay_length(settings)


def _deepspeed_decay_length(settings: RunSettings) -> Iterator[Finding]:
    """Warn if DeepSpeed's scheduler is set to decay over less than 0.8, or more than 1.5, times the run's steps."""
    steps = settings.total_steps
    if not steps:
        return
    for name in ("total_num_steps", "total_steps", "T_max"):  # what different schedulers call their length
        key = f"scheduler.params.{name}"
        decay_steps = number(settings.ds(key))
        if not decay_steps or steps * 0.8 <= decay_steps <= steps * 1.5:
            continue
        outcome = _DECAYS_TOO_SOON if decay_steps < steps else _DECAYS_TOO_LATE
        message = f"The decay takes {decay_steps:,.0f} steps and the run {steps:,}, so {outcome}."
        right_value = '"auto"' if name == "total_num_steps" else steps  # Trainer fills in only that one
        yield settings.finding("decay-length", "warning", key, message, f"Set {key} to {right_value}.")


def _own_decay_length(settings: RunSettings) -> Iterator[Finding]:
    """Warn if the user's own scheduler is at zero for the last third of the run, or ends above 70% of its peak.

    One that does not decay at all is left to `constant_lr`.
    """
    curve = settings.rate_curve
    final_share = _final_share_of_peak(settings)
    if curve is None or final_share is None:
        return
    last_third = curve[len(curve) * 2 // 3 :]
    if max(last_third) <= 1e-3 * max(curve):
        message = f"Your scheduler's rate is at zero after two thirds of the run, so {_DECAYS_TOO_SOON}."
    elif 0.7 < final_share < _FLAT_SHARE:
        message = f"Your scheduler's rate only falls to {final_share:.0%} of its peak, so {_DECAYS_TOO_LATE}."
    else:
        return
    fix = f"Build it for {settings.total_steps} training steps."
    yield settings.finding("decay-length", "warning", None, message, fix)
