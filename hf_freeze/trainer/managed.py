"""A Trainer that has asked for something: what it asked for, and what is known of its model so far."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from ..checkpoints.expected_weights import ExpectedWeights
from ..checkpoints.values import StartingWeights
from ..config.options import FreezeOptions, LintOptions, Options, VerifyOptions
from ..findings import FreezeError
from ..freezing.optimizers import PrunedOptimizer
from ..freezing.selection import Selection
from ..models.tree import unwrapped
from .internals import TrainerAccess


@dataclass
class ModelHistory:
    """What outlasts a train() call, for the final save and for a second call. It is filled in this order."""

    model: nn.Module
    selection: Selection | None = None  # by the freeze
    were_trainable: set[str] = field(default_factory=set)  # until the freeze
    is_placed_by_us: bool = False  # by streaming
    pruned: PrunedOptimizer = field(default_factory=PrunedOptimizer)  # when there is an optimizer
    expected: ExpectedWeights | None = None  # by the last look at the model before an engine shards it
    start: StartingWeights | None = None  # just before the first step
    engine_built: bool = False  # then too


_histories: "WeakKeyDictionary[Any, ModelHistory]" = WeakKeyDictionary()


class ManagedTrainer(TrainerAccess):
    def __init__(self, trainer: Any, asked: list[Options]) -> None:
        super().__init__(trainer)
        self.freezing: FreezeOptions | None = _only(asked, FreezeOptions)
        self.verifying: VerifyOptions | None = _only(asked, VerifyOptions, bool(self.freezing and self.freezing.verify))
        self.linting: LintOptions | None = _only(asked, LintOptions, bool(self.freezing and self.freezing.lint))

    @property
    def history(self) -> ModelHistory:
        """It starts afresh when model_init, or the user, has put in another model."""
        history, model = _histories.get(self._trainer), unwrapped(self.model)
        if history is None or history.model is not model:
            history = _histories[self._trainer] = ModelHistory(model)
        return history

    @property
    def is_sharded(self) -> bool:
        return self.history.engine_built and self.engine.shards_weights

    @property
    def stops_on_damage(self) -> bool:
        return self.verifying is None or self.verifying.on_corrupt == "stop"

    def expected_weights(self, refresh: bool = False) -> ExpectedWeights:
        history = self.history
        if history.expected is None or (refresh and not self.is_sharded):
            history.expected = ExpectedWeights(self.model)
        return history.expected


def _only(asked: list[Options], kind: type[Any], by_default: bool = False) -> Any:
    found = list(dict.fromkeys(options for options in asked if isinstance(options, kind)))
    if len(found) > 1:
        raise FreezeError(
            f"This Trainer has two different requests, by callback or by flag: {found[0]} and {found[1]}. Keep one."
        )
    return found[0] if found else kind() if by_default else None
