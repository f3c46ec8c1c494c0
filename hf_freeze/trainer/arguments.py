"""The flags as dataclasses for HfArgumentParser. training_args.bin names them by this module, so they stay here."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainerCallback, TrainingArguments

from ..config.flags import FreezeFlags, options_from
from ..config.parsing import parse_amount, parse_spacing
from . import entry_points
from .callbacks import callback_for


@dataclass
class FreezeArguments(FreezeFlags):
    """Alone, pass `.callbacks()` to Trainer. Mixed into a TrainingArguments class, passing the arguments is enough."""

    def __new__(cls, *_: Any, **__: Any) -> "FreezeArguments":
        # Not in __post_init__, which never runs when this class comes after TrainingArguments among the bases.
        entry_points.activate()
        return super().__new__(cls)

    def __post_init__(self) -> None:
        """Refuse a bad value at once, and turn the two numbers that arrive as text into numbers."""
        options_from(self)
        n, spacing = vars(self)["freeze_top_layers"], vars(self)["freeze_train_every"]
        if n is not None:
            self.freeze_top_layers = parse_amount(n)
        if spacing is not None:
            self.freeze_train_every = parse_spacing(spacing, "freeze_train_every")
        if hasattr(super(), "__post_init__"):
            super().__post_init__()

    def callbacks(self) -> list[TrainerCallback]:
        """The callbacks that these flags ask for. There are none if nothing is to be frozen."""
        return [callback_for(options) for options in options_from(self)]


@dataclass
class FreezeTrainingArguments(FreezeArguments, TrainingArguments):
    """TrainingArguments with the --freeze_* flags. A stock Trainer acts on them."""
