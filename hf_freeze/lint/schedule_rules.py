"""Rules about the learning rate over time."""

from collections.abc import Iterator

from ..config.settings import RunSettings, number
from ..findings import Finding

_EQUIVALENT = {
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine", "cosine_with_min_lr"),
}
_DROP_BLOCK = 'Delete the "scheduler" block and pass --lr_scheduler_type cosine.'


def _share_left(settings: RunSettings) -> float | None:
    """How much of its peak the user's own schedule still has at the end."""
    curve = settings.rate_curve
    return curve[-1] / max(curve) if curve and max(curve) > 0 else None


def constant_lr(settings: RunSettings) -> Iterator[Finding]:
    kind, key = settings.ds("scheduler.type"), "--lr_scheduler_type"
    if kind is not None:
        factors = (number(settings.ds(f"scheduler.params.{name}")) for name in ("gamma", "end_factor"))
        rises_only = kind == "LinearLR" and settings.ds("scheduler.params.end_factor") is None
        if not (kind in ("WarmupLR", "ConstantLR") or rises_only or 1 in factors):
            return
        what, fix, key = f"DeepSpeed's {kind} scheduler", _DROP_BLOCK, "scheduler.type"
    elif (_share_left(settings) or 0) >= 0.99:
        what, fix = "Your scheduler", "Pass one that decays, such as get_cosine_schedule_with_warmup."
    elif settings.argument("lr_scheduler_type") in _EQUIVALENT["WarmupLR"]:
        what, fix = f"--lr_scheduler_type {settings.argument('lr_scheduler_type')}", "Pass --lr_scheduler_type cosine."
    else:
        return
    message = f"{what} holds the learning rate constant after warm-up. The loss ends higher, and can rise each epoch."
    yield settings.finding("constant-lr", "warning", key, message, fix)


def scheduler_override(settings: RunSettings) -> Iterator[Finding]:
    kind, asked = settings.ds("scheduler.type"), settings.arguments.get("lr_scheduler_type")
    was_chosen = asked is not None and (asked != "linear" or settings.typed_by_user)
    if isinstance(kind, str) and was_chosen and asked not in _EQUIVALENT.get(kind, ()):
        message = f"DeepSpeed's {kind} scheduler silently overrides --lr_scheduler_type {asked}, which has no effect."
        fix = 'Delete the "scheduler" block.'
        yield settings.finding("scheduler-override", "warning", "scheduler.type", message, fix)


def decay_length(settings: RunSettings) -> Iterator[Finding]:
    steps = settings.total_steps
    early = "the rest of the run learns next to nothing"
    late = "the run ends with the rate still high"
    for name in ("total_num_steps", "total_steps", "T_max"):
        key = f"scheduler.params.{name}"
        length = number(settings.ds(key))
        if steps and length and not steps * 0.8 <= length <= steps * 1.5:
            outcome = early if length < steps else late
            message = f"The decay takes {length:,.0f} steps and the run {steps:,}, so {outcome}."
            value = '"auto"' if name == "total_num_steps" else steps
            yield settings.finding("decay-length", "warning", key, message, f"Set {key} to {value}.")
    left, curve = _share_left(settings), settings.rate_curve or ()
    if left is not None and settings.ds("scheduler") is None:
        spent = max(curve[len(curve) * 2 // 3 :]) <= 1e-3 * max(curve)
        if spent or 0.7 < left < 0.99:
            state = "is at zero after two thirds of the run" if spent else f"only falls to {left:.0%} of its peak"
            message = f"Your scheduler's rate {state}, so {early if spent else late}."
            yield settings.finding("decay-length", "warning", None, message, f"Build it for {steps} training steps.")
