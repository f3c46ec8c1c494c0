"""The memory that each of Trainer's optimizers takes."""

from typing import NamedTuple

from ...config.settings import RunSettings
from ...config.stepping import Stepping
from ...findings import FreezeError
from ...text import nearest
from .state_bytes import Weight, total_bytes, total_elements


class _State(NamedTuple):
    """What an optimizer keeps for each weight."""

    tensors: int
    item_size: float | None = None  # None means the weight's own dtype


# By the start of the `optim` argument, or of our name for an optimizer of the user's own.
_FAMILIES = {
    "sgd_with_momentum": _State(1),
    "sgd": _State(0),
    "muon": _State(1),
    "lomo": _State(0),
    "adalomo": _State(0),
    "adagrad": _State(1),
    "rmsprop_with_momentum": _State(3),  # or centered, or both
    "rmsprop": _State(1),
    "adamw_amsgrad": _State(3),
    "adamw": _State(2),
    "stable_adamw": _State(2),
    "schedule_free": _State(2),
    "lion": _State(1, item_size=4),
    "ademamix": _State(3, item_size=4),
    "grokadamw": _State(3),
    "adafactor": _State(0, item_size=4),  # counted by `_adafactor_elements`
}
# Trainer has these of bitsandbytes keep an embedding's state in 32 bits.
_FP32_FOR_EMBEDDINGS = """adamw_bnb_8bit adamw_8bit paged_adamw_8bit lion_8bit paged_lion_8bit rmsprop_bnb_8bit
    ademamix_8bit paged_ademamix_8bit""".split()


def optimizer_family(name: str) -> str | None:
    """Return the family of an `optim` value, such as "adamw" for "paged_adamw_8bit". None if it is not known."""
    for family in _FAMILIES:
        if name.removeprefix("paged").removeprefix("_").startswith(family):
            return family
    return None


def refuse_misspelt_optimizer(name: str) -> None:
    """Raise if the name is not known, but is close to one that is."""
    if optimizer_family(name):
        return
    near = nearest(name, [*_FAMILIES, "adamw_torch"], limit=1, cutoff=0.8)
    if near:
        raise FreezeError(f"The planner does not know the optimizer {name!r}. Did you mean {near[0]!r}?")


def optimizer_bytes(name: str, weights: list[Weight], item_size: int | None = None) -> float:
    """Return the bytes of the optimizer's state. `item_size` is that of the master weights, if it steps those."""
    family = optimizer_family(name) or "adamw"  # an upper bound for most
    if family == "adafactor":
        return 4 * sum(_adafactor_elements(weight) for weight in weights)
    state = _FAMILIES[family]
    state_item_size = state.item_size or item_size
    for bits in (4, 8, 32):
        if name.endswith(f"{bits}bit"):
            state_item_size = bits / 8
    total = 0.0
    for weight in weights:
        if weight.is_embedding and name in _FP32_FOR_EMBEDDINGS:
            total += weight.numel * 4
        else:
            total += weight.numel * (state_item_size or weight.item_size)
    return state.tensors * total


def _adafactor_elements(weight: Weight) -> float:
    """Count Adafactor's state for a weight: a row and a column for each matrix, and all of a vector."""
    if len(weight.shape) > 1:
        return weight.numel / weight.shape[-1] + weight.numel / weight.shape[-2]
    return weight.numel


def stepping_in_parts_bytes(settings: RunSettings, rounded: list[Weight], part_size: int) -> float:
    """Return the bytes of the largest part's fp32 copies, where these bf16 weights are rounded stochastically."""
    part = min(total_elements(rounded), part_size)
    if settings.stepping is Stepping.WEIGHTS:
        part = max(part, *(weight.numel for weight in rounded))
    copies = [Weight((part,), item_size=4, trainable=True, layer=None)]
    # The others hold their state in a form of their own, which is not copied.
    state = optimizer_bytes(settings.argument("optim"), copies) if settings.stepping is Stepping.ELEMENTS else 0
    return 2 * total_bytes(copies) + state + step_temporaries(settings, copies)  # weights and gradients


def step_temporaries(settings: RunSettings, trainable: list[Weight]) -> float:
    """Return the bytes that the optimizer allocates during its step."""
    name = settings.argument("optim")
    if name == "adamw_torch" and not settings.argument("use_cpu"):
        # On a GPU it takes the root of all second moments at once; on a CPU, of one tensor at a time.
        return total_bytes(trainable)
    if name in ("adamw_torch", "adafactor"):
        largest = max((weight.numel * weight.item_size for weight in trainable), default=0)
        return 2 * largest
    return 0
