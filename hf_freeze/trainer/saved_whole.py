"""Seeing that a run's saves hold all that it trains."""

from torch import nn

from ..checkpoints.verifying.unsaved_weights import keep_beside_adapter, offloaded_trainable
from ..engines import ranks
from ..findings import Finding, tell
from ..freezing.head import reconcile_untied_head, warn_if_head_not_served
from ..models.adapters import has_adapters
from .managed import ManagedTrainer


@ranks.tolerating_together("The search for weights that a save would lose")
def prevent_losses(trainer: ManagedTrainer) -> None:
    """Before the first step: mend what a save would lose, or else stop the run. Warn of what a server would drop."""
    model = trainer.model
    findings = [*reconcile_untied_head(model), *offloaded_trainable(model)]
    findings += _keep_beside_adapter(trainer, {weight for weight in model.parameters() if weight.requires_grad})
    trainer.tell_lint(ranks.gather_unique(findings))
    tell(*warn_if_head_not_served(model))


def keep_late_thaws(trainer: ManagedTrainer) -> None:
    """Before a save: see that an adapter's holds any of the base's weights that were thawed in mid-run."""
    optimizer = trainer.bare_optimizer
    if has_adapters(trainer.model) and not trainer.engine.needs_fixed_trainable_set:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        trained = {weight for weight in weights if weight.requires_grad or weight in optimizer.state}
        tell(*_keep_beside_adapter(trainer, trained), stop=False)


def _keep_beside_adapter(trainer: ManagedTrainer, trained: set[nn.Parameter]) -> list[Finding]:
    if trainer.behaviour.saves_its_own_way or trainer.ignores("lost-in-save"):
        return []
    return keep_beside_adapter(trainer.model, trained, trainer.engine.saves_adapter_alone)
