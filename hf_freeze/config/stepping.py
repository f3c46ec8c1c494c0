"""How an optimizer can be made to keep small updates to bf16 weights, by its name or by its class."""

import inspect
from collections.abc import Mapping
from enum import Enum
from typing import Any

from .parsing import TRUE_WORDS


class Stepping(Enum):
    """The smallest part of the weights that an optimizer can step by itself, unless it needs no help."""

    COMPENSATES = "it keeps small updates by itself"
    ELEMENTS = "any run of a weight's elements"
    WEIGHTS = "a whole weight"
    EVERYTHING = "it may look across weights, or count its steps in a group"


# By the class that defines step(). Any other is taken to need all weights at once.
_BY_CLASS = {
    "torch.optim.adadelta.Adadelta": Stepping.ELEMENTS,
    "torch.optim.adagrad.Adagrad": Stepping.ELEMENTS,
    "torch.optim.adam.Adam": Stepping.ELEMENTS,
    "torch.optim.adamax.Adamax": Stepping.ELEMENTS,
    "torch.optim.adamw.AdamW": Stepping.ELEMENTS,
    "torch.optim.radam.RAdam": Stepping.ELEMENTS,
    "torch.optim.rmsprop.RMSprop": Stepping.ELEMENTS,
    "torch.optim.sgd.SGD": Stepping.ELEMENTS,
    "torch.optim._adafactor.Adafactor": Stepping.WEIGHTS,
    "torch.optim._muon.Muon": Stepping.WEIGHTS,
    "transformers.optimization.Adafactor": Stepping.WEIGHTS,
    "bitsandbytes.optim.optimizer.Optimizer8bit": Stepping.WEIGHTS,
}
# The values of Trainer's `optim` that give one of those classes.
_ELEMENTWISE_NAMES = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
_WEIGHTWISE_NAMES = """adafactor adamw_bnb_8bit adamw_8bit ademamix ademamix_8bit lion_8bit lion_32bit paged_adamw_32bit
    paged_adamw_8bit paged_ademamix_32bit paged_ademamix_8bit paged_lion_32bit paged_lion_8bit rmsprop_bnb
    rmsprop_bnb_8bit rmsprop_bnb_32bit""".split()
# The key of `optim_args` with which each of these compensates.
_SWITCH_BY_NAME = {
    "adamw_anyprecision": "use_kahan_summation",
    "adamw_torch_4bit": "bf16_stochastic_round",
    "adamw_torch_8bit": "bf16_stochastic_round",
}


def stepping_by_name(optim: str, optim_args: str) -> Stepping:
    """Classify the optimizer that Trainer makes from these two of its arguments."""
    if optim in _ELEMENTWISE_NAMES:
        return Stepping.ELEMENTS
    if optim in _WEIGHTWISE_NAMES:
        return Stepping.WEIGHTS
    pairs = (pair.partition("=") for pair in optim_args.replace(" ", "").split(","))
    switched_on = {key for key, _, value in pairs if value.lower() in TRUE_WORDS}
    if optim == "stable_adamw" or _SWITCH_BY_NAME.get(optim) in switched_on:
        return Stepping.COMPENSATES
    return Stepping.EVERYTHING


def stepping_by_class(kind: Any, settings: Mapping[str, Any]) -> Stepping:
    """Classify an optimizer of this class. `settings` are its keywords, or its defaults and attributes."""
    has_optimis_kahan_sum = settings.get("kahan_sum", False) is not False  # None turns it on for 16-bit weights
    if has_optimis_kahan_sum or any(map(settings.get, _SWITCH_BY_NAME.values())):
        return Stepping.COMPENSATES
    step = inspect.unwrap(getattr(kind, "step", kind))
    owner = getattr(step, "__qualname__", "").removesuffix(".step")
    return _BY_CLASS.get(f"{step.__module__}.{owner}", Stepping.EVERYTHING)
