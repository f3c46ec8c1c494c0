"""What the freeze keeps in the model while it trains, and what it checks at each step."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from ..engines import ranks
from ..findings import tell
from ..freezing.apply import model_parts, stack_layers
from ..freezing.audit import GradientAudit, audit_engine
from ..freezing.backward import BackwardStop
from ..freezing.experts import find_expert_blocks, give_every_expert_a_gradient
from ..freezing.selection import Selection
from ..freezing.statistics import HeldStatistics
from ..freezing.thaws import ThawWatch
from ..freezing.towers import towers_in_step
from ..models.patching import Patch, around
from .internals import Step
from .managed import ManagedTrainer
from .tokens import SEARCH, TokenWatch


class FrozenSteps:
    """The freeze's hooks and checks for one training loop. All are taken out when `undo` closes."""

    thaws: ThawWatch

    def __init__(self, trainer: ManagedTrainer, selection: Selection, undo: ExitStack) -> None:
        """All ranks call it, before the engine is built, while the shapes are still there to read."""
        self.trainer, self.selection, self.undo = trainer, selection, undo
        self.audit: GradientAudit | None = None
        self._has_logged_counts = False
        find_experts = partial(find_expert_blocks, trainer.model, selection.stack)
        self.experts = ranks.result_on_all_or_none("The search for experts", find_experts) or []
        self.tokens = ranks.result_on_all_or_none(SEARCH, partial(TokenWatch, trainer, selection))
        self._held = trainer.held_weights

    def install_hooks(self) -> None:
        """Once the engine is built: stop backward, keep the ranks in step, and keep what is frozen as it is."""
        self._stop_backward()
        self._keep_ranks_in_step()
        self._watch_for_thaws()
        self.undo.callback(HeldStatistics(self.trainer.model, self.selection).remove)
        if ranks.world_size() > 1:
            self._held.recast.accept_writes()  # DDP has sent rank 0's weights to all

    def _stop_backward(self) -> None:
        """Keep backward, and the engine's prefetching for it, out of the frozen layers below the first that trains."""
        trainer, selection = self.trainer, self.selection
        layers = stack_layers(trainer.model, selection)
        if 0 < selection.n < len(layers) and not selection.trainable_upstream:
            self.undo.enter_context(trainer.engine.backward_ends_at(layers[selection.n]))
        if selection.frozen:
            overrides = trainer.engine.checkpoint_overrides(trainer.wrapped)
            self.undo.callback(BackwardStop(trainer.model, selection.stack, overrides).remove)

    def _keep_ranks_in_step(self) -> None:
        """Make ranks issue the same collectives, though only some have an image or choose an expert."""
        trainer = self.trainer
        if ranks.world_size() == 1:
            return
        if trainer.engine.shards_weights:
            self.undo.enter_context(towers_in_step(trainer.model, self.selection.stack, trainer.args.device))
        if trainer.engine.needs_every_gradient(trainer.wrapped):
            for hook in give_every_expert_a_gradient(trainer.model, self.experts):
                self.undo.callback(hook.remove)

    def _watch_for_thaws(self) -> None:
        """Start watching for frozen weights whose requires_grad is switched on again during the run."""
        trainer, history = self.trainer, self.trainer.history
        # A weight that is thawed later is not in an engine's buckets, so there it stays out of the optimizer too.
        pruned = None if trainer.engine.needs_fixed_trainable_set else history.pruned
        self.thaws = ThawWatch(trainer.model, self.selection, history.were_trainable, trainer.optimizer, pruned)
        self.undo.callback(self.thaws.remove)
        if self.thaws.freezes_again:
            self.undo.enter_context(around(trainer.accelerator, "backward", self._freeze_again_before))

    def _freeze_again_before(self, backward: Step, *args: Any, **kwargs: Any) -> Any:
        """Wraps backward: first freeze again the adapters that PEFT has thawed, so that recomputing matches forward."""
        self.thaws.check()
        return backward(*args, **kwargs)

    def start_audit(self, thawed_earlier: Collection[str]) -> None:
        """Audit the engine now, and the gradients at the first step. All ranks call it.

        `thawed_earlier` are the weights that a resumed run had thawed, and may thaw again at once.
        """
        self.audit = ranks.result_on_all_or_none("The audit", partial(self._audit_engine, thawed_earlier))

    def _audit_engine(self, thawed_earlier: Collection[str]) -> GradientAudit:
        """Audit the built engine, and return what will audit the first gradients."""
        trainer = self.trainer
        must_stay_frozen = tuple(name for name in self.selection.requested if name not in thawed_earlier)
        selection = replace(self.selection, requested=must_stay_frozen)
        parts = model_parts(trainer.model, selection)
        tell(*ranks.gather_unique(audit_engine(trainer.engine, trainer.wrapped, trainer.optimizer, parts, selection)))
        audit = GradientAudit(trainer.model, selection, self.experts)
        self.undo.callback(audit.remove)
        return audit

    def check_frozen_weights(self) -> None:
        """Deal with any that has been thawed, and stop if an edit of one has been rounded."""
        self.thaws.check()
        self._held.recast.refuse_if_edited()

    def before_batch(self, batch: object) -> None:
        """Check the frozen weights, and look for tokens that they keep from being learnt."""
        self.check_frozen_weights()
        if self.tokens:
            self.tokens.check(batch)

    def audit_first_gradients(self) -> None:
        """Conclude the audit of the gradients. All ranks call it, at every step, and it acts at the first."""
        audit, self.audit = self.audit, None
        if audit is not None:
            with ranks.tolerating_together("The audit of the first gradients"):
                tell(*ranks.gather_unique(audit.finish(self.thaws.on_purpose)))

    @property
    def _settings(self) -> dict[str, int]:
        return {"freeze_top_layers": self.selection.n, "freeze_train_every": self.selection.train_every}

    def settings_in_arguments(self) -> Patch:
        """A context in which the arguments' to_dict, from which trackers take a run's settings, has ours too."""
        return around(self.trainer.args, "to_dict", partial(_with_settings, self._settings))

    def add_counts(self, logs: dict[str, float]) -> None:
        """Add our settings, and the numbers of frozen and trainable parameters, to the first entry with a loss."""
        # Not as an entry of their own, because scripts expect every entry to have a loss.
        if not self._has_logged_counts and ("loss" in logs or "train_loss" in logs):
            logs |= self._settings
            logs["frozen_parameters"] = self.selection.frozen_parameters
            logs["trainable_parameters"] = self.selection.trainable_parameters
            self._has_logged_counts = True


def _with_settings(settings: dict[str, int], to_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    return to_dict() | settings
