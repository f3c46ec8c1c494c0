"""A Trainer that has asked for something: what it asked for, and what is known of its model so far."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import nn
from transformers import Trainer

from ..checkpoints.records.record import Run
from ..checkpoints.verifying.expected_weights import ExpectedWeights
from ..checkpoints.verifying.value_checks import StartingWeights
from ..config.options import FreezeOptions, LintOptions, Options, VerifyOptions
from ..findings import Finding, FreezeError
from ..freezing.optimizers import PrunedOptimizer
from ..freezing.selection import Selection
from ..freezing.token_needs import Exemptions
from ..lint.check import tell_findings
from ..models.tree import pretrained_models, text_config, unwrapped
from ..storage.held_weights import HeldWeights
from ..storage.shared_weights import SharedWeights
from .admission import Refusal, refusal_of_trainer
from .behaviour import TrainerBehaviour
from .internals import TrainerAccess

Kind = TypeVar("Kind", bound=Options)
# The Trainer carries its history. In a table of ours, the model would outlive the user's `del` and gc.collect().
_HISTORY = "_hf_freeze_history"


class Origin(NamedTuple):
    """Which run this is, and where its model was loaded from."""

    run: Run
    base: dict[str, Any]


@dataclass
class ModelHistory:
    """What outlasts a train() call, for the final save and for a second call. It is filled in this order."""

    model: nn.Module
    selection: Selection | None = None  # by the freeze
    were_trainable: set[str] = field(default_factory=set)  # until the freeze
    for_tokens: Exemptions | None = None  # what trains for the data's tokens, decided by the first train() call
    origin: Origin | None = None  # when Trainer enters its loop, or at an earlier save
    is_placed_by_us: bool = False  # by streaming
    shared_with_reference: SharedWeights | None = None  # when the Trainer has a reference model
    pruned: PrunedOptimizer = field(default_factory=PrunedOptimizer)  # when there is an optimizer
    expected: ExpectedWeights | None = None  # by the last look at the model before an engine shards it
    start: StartingWeights | None = None  # just before the first step
    first_step: int = 0  # then too; it is above 0 after a resume
    engine_built: bool = False  # then too

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A Trainer that is pickled, as by Ray's search, leaves its history behind."""
        return type(None), ()


class ManagedTrainer(TrainerAccess):
    """A Trainer with its options for freezing, verifying and linting, each None if that was not asked for."""

    def __init__(self, trainer: Trainer, asked: list[Options]) -> None:
        super().__init__(trainer)
        self.behaviour = TrainerBehaviour(trainer)
        self.freezing = _the_only(FreezeOptions, asked)
        self.verifying = _the_only(VerifyOptions, asked)
        self.linting = _the_only(LintOptions, asked)
        # Freezing brings the other two along.
        if self.freezing and self.freezing.verify:
            self.verifying = self.verifying or VerifyOptions()
        if self.freezing and self.freezing.lint:
            self.linting = self.linting or LintOptions()

    @property
    def history(self) -> ModelHistory:
        """The history of the Trainer's model. It starts afresh when model_init, or the user, has put in another."""
        model = unwrapped(self.model)
        history: ModelHistory | None = vars(self._trainer).get(_HISTORY)
        if history is None or history.model is not model:
            history = vars(self._trainer)[_HISTORY] = ModelHistory(model)
        return history

    @property
    def held_weights(self) -> HeldWeights:
        return HeldWeights.of(self.model)

    @property
    def hidden_bytes_per_token(self) -> int:
        """The size of one token's hidden state, or 0 if the config does not give its width."""
        model = next(iter(pretrained_models(self.model).values()), self.model)
        first_weight = next(weight for weight in model.parameters() if weight.is_floating_point())
        item_size = self.held_weights.recast.loaded_dtype(first_weight).itemsize
        return getattr(text_config(model), "hidden_size", 0) * item_size

    @property
    def guards_saves(self) -> bool:
        """Whether we take part in saves and resumes. A run that only lints leaves them alone."""
        return bool(self.freezing or self.verifying)

    @property
    def is_sharded(self) -> bool:
        """Whether an engine has split the weights among the ranks by now."""
        return self.history.engine_built and self.engine.shards_weights

    @property
    def stops_on_damage(self) -> bool:
        return self.verifying is None or self.verifying.on_corrupt == "stop"

    @property
    def only_checks(self) -> bool:
        """Whether it has asked us to freeze and stream nothing, so that no number in its run may change."""
        return self.freezing is None or self.freezing.only_checks

    def refusal_to_reorder(self, is_training: bool) -> Refusal | None:
        """What code of the user's runs between a step's or an evaluation's batches, the model's aside, or None."""
        return refusal_of_trainer(self._trainer, is_training)

    def ignores(self, code: str) -> bool:
        """Whether the user has told LintConfig to ignore this code."""
        return self.linting is not None and code in self.linting.ignore

    def not_ignored(self, findings: list[Finding]) -> list[Finding]:
        return [finding for finding in findings if not self.ignores(finding.code)]

    def tell_lint(self, findings: list[Finding]) -> None:
        """Show findings that LintConfig can ignore, and raise for any that stops the run, even if it does not lint."""
        tell_findings(findings, self.linting or LintOptions())

    def expected_weights(self, refresh: bool = False) -> ExpectedWeights:
        """The names and shapes that a save must fill. `refresh` reads them again, unless the model is sharded."""
        history = self.history
        if history.expected is None or (refresh and not self.is_sharded):
            history.expected = ExpectedWeights(self.model)
        return history.expected


def _the_only(kind: type[Kind], asked: list[Options]) -> Kind | None:
    """The options of this kind, or None. The same may be asked for twice, but two that differ are an error."""
    found = list(dict.fromkeys(options for options in asked if isinstance(options, kind)))
    if len(found) > 1:
        raise FreezeError(
            f"This Trainer has two different requests, by callback or by flag: {found[0]} and {found[1]}. Keep one."
        )
    return found[0] if found else None
