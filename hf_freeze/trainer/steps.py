"""What the freeze keeps in the model while it trains, and what it checks at each step."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ..engines import ranks
from ..findings import tell
from ..freezing.apply import model_parts
from ..freezing.audit import GradientAudit, audit_engine
from ..freezing.backward import BackwardStop
from ..freezing.experts import find_expert_blocks, give_every_expert_a_gradient
from ..freezing.head import TwinTokens
from ..freezing.selection import Selection
from ..freezing.thaws import ThawWatch
from ..planning.live import sequence_lengths
from ..prefix.runner import PrefixRunner, start_runner
from .managed import ManagedTrainer


def labels_of(inputs: Any) -> Any:
    return inputs.get("labels") if isinstance(inputs, Mapping) else None


class FrozenSteps:
    def __init__(self, trainer: ManagedTrainer, selection: Selection, undo: ExitStack) -> None:
        """Before the engine is built, while the shapes are still there to read."""
        self.trainer, self.selection, self.undo = trainer, selection, undo
        self.experts = find_expert_blocks(trainer.model, selection.stack)
        self.twins = TwinTokens(trainer.model, trainer.tokenizer)
        self.audit: GradientAudit | None = None
        self.counts = {name: getattr(selection, name) for name in ("frozen_parameters", "trainable_parameters")}

    def audit_engine(self) -> None:
        trainer, parts = self.trainer, model_parts(self.trainer.model, self.selection)
        tell(*ranks.pooled(audit_engine(trainer.engine, trainer.wrapped, trainer.optimizer, parts, self.selection)))

    def install_hooks(self) -> None:
        trainer, selection, undo = self.trainer, self.selection, self.undo
        model, engine, layers = trainer.model, trainer.engine, model_parts(trainer.model, selection).layers
        if 0 < selection.n < len(layers) and not selection.trainable_upstream:
            undo.enter_context(engine.backward_ends_at(layers[selection.n]))
        hooks: list[Any] = [BackwardStop(model, selection.stack)] if selection.frozen else []
        if ranks.world_size() > 1 and engine.needs_every_gradient(trainer.wrapped):
            hooks += give_every_expert_a_gradient(model, self.experts)
        self.thaws = ThawWatch(model, selection, trainer.history.were_trainable, trainer.optimizer)
        self.audit = GradientAudit(model, selection, self.experts)
        for hook in [*hooks, self.thaws, self.audit]:
            undo.callback(hook.remove)

    def start_cache(self) -> PrefixRunner | None:
        trainer, options = self.trainer, self.trainer.freezing
        if options is None or options.cache_dir is None:
            return None
        obstacle = "one process drives several devices" if trainer.spans_devices else None
        obstacle = "the model is compiled" if trainer.is_compiled else obstacle
        lengths = sequence_lengths(trainer.dataset, most=200)
        tokens = sum(lengths) / len(lengths) * len(trainer.dataset) if lengths else 0
        runner = start_runner(trainer.model, self.selection, options, trainer.engine.shards_weights, obstacle, tokens)
        if runner is not None:
            self.undo.callback(lambda: tell(runner.summary()))
        return runner

    def audit_first_gradients(self) -> None:
        if self.audit is not None:
            audit, self.audit = self.audit, None
            tell(*ranks.pooled(audit.conclude()))

    def add_counts(self, logs: dict[str, Any]) -> None:
        # To the first entry with a loss, because scripts expect every entry to have one.
        if {"loss", "train_loss"} & logs.keys():
            logs |= self.counts
            self.counts = {}
