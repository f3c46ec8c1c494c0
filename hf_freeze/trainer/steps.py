"""What the freeze keeps in the model while it trains, and what it checks at each step."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from ..engines import ranks
from ..findings import tell, tolerating_failure
from ..freezing.apply import model_parts, stack_layers
from ..freezing.audit import GradientAudit, audit_engine
from ..freezing.backward import BackwardStop
from ..freezing.experts import find_expert_blocks, give_every_expert_a_gradient
from ..freezing.head import TwinTokens
from ..freezing.selection import Selection
from ..freezing.thaws import ThawWatch
from ..freezing.towers import towers_in_step
from ..models.patching import around
from .managed import ManagedTrainer


class FrozenSteps:
    def __init__(self, trainer: ManagedTrainer, selection: Selection, undo: ExitStack) -> None:
        """All ranks call it, before the engine is built, while the shapes are still there to read."""
        self.trainer, self.selection, self.undo = trainer, selection, undo
        self.counts = {name: getattr(selection, name) for name in ("frozen_parameters", "trainable_parameters")}
        self.audit: GradientAudit | None = None
        find_experts = partial(find_expert_blocks, trainer.model, selection.stack)
        self.experts = ranks.result_on_all_or_none("The search for experts", find_experts) or []
        self.twins = ranks.result_on_all_or_none(
            "Reading the head", lambda: TwinTokens(trainer.model, trainer.tokenizer)
        )

    def install_hooks(self) -> None:
        trainer, selection, undo = self.trainer, self.selection, self.undo
        model, engine, layers = trainer.model, trainer.engine, stack_layers(trainer.model, selection)
        if 0 < selection.n < len(layers) and not selection.trainable_upstream:
            undo.enter_context(engine.backward_ends_at(layers[selection.n]))
        if engine.shards_weights and ranks.world_size() > 1:
            undo.enter_context(towers_in_step(model, selection.stack, trainer.args.device))
        overrides = engine.checkpoint_overrides(trainer.wrapped)
        hooks: list[Any] = [BackwardStop(model, selection.stack, overrides)] if selection.frozen else []
        if ranks.world_size() > 1 and engine.needs_every_gradient(trainer.wrapped):
            hooks += give_every_expert_a_gradient(model, self.experts)
        # A weight that is thawed later is not in an engine's buckets, so there it stays out of the optimizer too.
        history, pruned = trainer.history, None if engine.fixes_what_trains else trainer.history.pruned
        self.thaws = ThawWatch(model, selection, history.were_trainable, trainer.optimizer, pruned)
        for hook in [*hooks, self.thaws]:
            undo.callback(hook.remove)
        if self.thaws.freezes_again:
            undo.enter_context(around(trainer.accelerator, "backward", self._backward))

    def _backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A frozen layer that is recomputed must be as it was in forward, though PEFT has thawed its adapters since."""
        self.thaws.check()
        return backward(*args, **kwargs)

    def start_audit(self, thawed_earlier: Collection[str]) -> None:
        """All ranks call it. A run that resumes may thaw again at once what it had thawed before."""
        self.audit = ranks.result_on_all_or_none("The audit", partial(self._audit_engine, thawed_earlier))

    def _audit_engine(self, thawed_earlier: Collection[str]) -> GradientAudit:
        """Audit the built engine, and return what will audit the first gradients."""
        trainer, requested = self.trainer, self.selection.requested
        selection = replace(self.selection, requested=tuple(name for name in requested if name not in thawed_earlier))
        parts = model_parts(trainer.model, selection)
        tell(*ranks.pooled(audit_engine(trainer.engine, trainer.wrapped, trainer.optimizer, parts, selection)))
        audit = GradientAudit(trainer.model, selection, self.experts)
        self.undo.callback(audit.remove)
        return audit

    def before_batch(self, labels: Any) -> None:
        self.thaws.check()
        twins, self.twins = self.twins, None
        if twins is not None:
            with tolerating_failure("The search for twin tokens"):
                twins.look_at(labels)
                self.twins = twins

    def audit_first_gradients(self) -> None:
        """All ranks call it, at every step. It acts at the first."""
        audit, self.audit = self.audit, None
        if audit is not None:
            with ranks.tolerating_together("The audit of the first gradients"):
                tell(*ranks.pooled(audit.conclude(self.thaws.on_purpose)))

    def add_counts(self, logs: dict[str, Any]) -> None:
        # To the first entry with a loss, because scripts expect every entry to have one.
        if {"loss", "train_loss"} & logs.keys():
            logs |= self.counts
            self.counts = {}
