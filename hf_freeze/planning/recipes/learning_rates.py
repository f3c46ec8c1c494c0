"""A learning rate for a recipe, and where it comes from."""

from enum import Enum
from typing import NamedTuple

from ...config.settings import RunSettings
from ..memory.memory_estimate import Estimator

_LARGE_MODEL = 30e9  # parameters


class Method(Enum):
    """The ways to train that want different rates."""

    FULL = "full tuning"  # or half of the layers and more
    FEW_LAYERS = "a few whole layers"
    LORA = "LoRA"


class Rate(NamedTuple):
    value: float
    source: str


_SUPERVISED_RATES = {
    Method.FULL: Rate(2e-5, "TRL's default for full tuning"),
    Method.FEW_LAYERS: Rate(6e-5, "3 times TRL's for full tuning; our quality benchmark found 3 to 10 times best"),
    Method.LORA: Rate(
        2e-4, "10 times TRL's for full tuning, as its PEFT guide advises; our quality benchmark found 10 to 30"
    ),
}
_LORA_ON_A_LARGE_MODEL = Rate(1e-4, "what QLoRA's authors advise for models larger than 13B")
_PREFERENCE_RATES = {
    Method.FULL: Rate(1e-6, "TRL's default for DPO and KTO"),
    Method.FEW_LAYERS: Rate(3e-6, "3 times TRL's default for DPO and KTO, as our quality benchmark found for SFT"),
    Method.LORA: Rate(1e-5, "10 times TRL's default for DPO and KTO, as is usual for LoRA"),
}


def training_method(estimator: Estimator, n: int) -> Method:
    """Return a run's method."""
    selection = estimator.select(n)
    if estimator.loading.lora_rank is not None:
        return Method.LORA
    return Method.FULL if 2 * len(selection.trainable_layers) >= selection.stack.depth else Method.FEW_LAYERS


def rate_for(method: Method, parameters: int, asked: RunSettings, own_method: Method | None) -> Rate:
    """Return the rate for a recipe. `own_method` is that of the user's run, if the user has chosen a rate for it."""
    own_rate = asked.argument("learning_rate")
    if method is own_method:
        return Rate(own_rate, "yours")
    if asked.task.name not in ("sft", "pt"):
        rate = _PREFERENCE_RATES[method]
    elif method is Method.LORA and parameters >= _LARGE_MODEL:
        rate = _LORA_ON_A_LARGE_MODEL
    else:
        rate = _SUPERVISED_RATES[method]
    if own_method is None or own_rate == rate.value:
        return rate
    return Rate(rate.value, f"not your {own_rate:g}, which was for {own_method.value}: {rate.source}")
