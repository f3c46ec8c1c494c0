"""A learning rate for a recipe, and where it comes from."""

import math
from enum import Enum
from typing import NamedTuple

from ...config.settings import ModelFacts, RunSettings
from ..memory.memory_estimate import Estimator
from ..weight_size import WeightSize


class Method(Enum):
    """The ways to train that want different rates."""

    FULL = "full tuning"  # or half of the layers and more
    FEW_LAYERS = "a few whole layers"
    LORA = "LoRA"


class Rate(NamedTuple):
    value: float
    source: str


# For weights of the usual size.
_SUPERVISED_RATES = {
    Method.FULL: Rate(3e-5, "a tenth of LoRA's, as in our quality benchmark"),
    Method.FEW_LAYERS: Rate(1e-4, "a third of LoRA's, as in our quality benchmark"),
    Method.LORA: Rate(3e-4, "most often the best in tinker-cookbook's sweeps"),
}
_PREFERENCE_RATES = {
    Method.FULL: Rate(1e-6, "TRL's default for DPO and KTO"),
    Method.FEW_LAYERS: Rate(3e-6, "3 times TRL's default for DPO and KTO, as our quality benchmark found for SFT"),
    Method.LORA: Rate(1e-5, "10 times TRL's default for DPO and KTO, as is usual for LoRA"),
}
# Adam moves a weight by about the rate, whatever its size. No more than these has been tried.
_FACTORS = (0.5, 1, 2, 5)
_MOST_BY_THE_CONFIG = 2  # which says only how the weights began


def training_method(estimator: Estimator, n: int) -> Method:
    """Return a run's method."""
    selection = estimator.select(n)
    if estimator.loading.lora_rank is not None:
        return Method.LORA
    return Method.FULL if 2 * len(selection.trainable_layers) >= selection.stack.depth else Method.FEW_LAYERS


def supervised_rate(method: Method, weights: WeightSize) -> Rate:
    """Return the rate for supervised tuning of a model with weights of this size."""
    usual = _SUPERVISED_RATES[method]
    ratio = weights.typical / ModelFacts.typical_weight
    factor = min(_FACTORS, key=lambda factor: abs(math.log(factor / ratio)))
    if not weights.is_measured:
        factor = min(factor, _MOST_BY_THE_CONFIG)
    if factor == 1:
        return usual
    because = f"{'large' if factor > 1 else 'small'} weights" + ("" if weights.is_measured else ", by its config")
    return Rate(float(f"{usual.value * factor:.2g}"), f"{usual.source}, times {factor:g} for this model's {because}")


def rate_for(method: Method, weights: WeightSize, asked: RunSettings, own_method: Method | None) -> Rate:
    """Return the rate for a recipe. `own_method` is that of the user's run, if the user has chosen a rate for it."""
    own_rate = asked.argument("learning_rate")
    if method is own_method:
        return Rate(own_rate, "yours")
    rate = supervised_rate(method, weights) if asked.task.name in ("sft", "pt") else _PREFERENCE_RATES[method]
    if own_method is None or own_rate == rate.value:
        return rate
    return Rate(rate.value, f"not your {own_rate:g}, which was for {own_method.value}: {rate.source}")
