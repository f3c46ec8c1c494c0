"""The freeze under Trainer: applied before the engine exists, and audited once it does."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..config.options import FreezeOptions
from ..engines import ranks
from ..engines.plain import Parts
from ..findings import Finding, FreezeError, say
from ..freezing.apply import expert_modules, freeze_weights
from ..freezing.audit import GradientAudit, audit_engine, could_not_audit
from ..freezing.backward import BackwardStop
from ..freezing.experts import find_expert_blocks, give_every_expert_a_gradient
from ..freezing.new_tokens import frozen_new_tokens
from ..freezing.report import describe
from ..freezing.selection import Selection, select
from ..models.tree import modules_by_path, parameters_by_name
from ..text import some
from .context import Context, report, show
from .thaws import ThawWatch


def freeze_model(context: Context, request: FreezeOptions) -> Selection:
    context.follow_model()
    memory, handle = context.memory, context.handle
    wrapped = handle.wrapped is not handle.model or handle.engine.shards_weights
    if memory.engine_built and wrapped and memory.selection is not None and memory.selection.request == request:
        selection = memory.selection  # FSDP1 no longer shows the shapes to select from
    else:
        selection = select(handle.model, request)
    newly_frozen = set(selection.frozen) - set(context.frozen_names())
    if no_longer := memory.frozen_by_us.difference(selection.asked):
        raise FreezeError(
            f"This Trainer has frozen {some(sorted(no_longer))} for an earlier request, and its optimizer leaves them "
            "out. To train them, call model.requires_grad_(True) and make a new Trainer."
        )
    if newly_frozen - memory.frozen_by_us and wrapped and memory.engine_built and handle.engine.name != "one process":
        raise FreezeError(
            f"{handle.engine.name} was built for an earlier train() call, and cannot let go of more weights now. "
            "Save the model, and make a new Trainer with FreezeTopN."
        )
    freeze_weights(handle.model, selection)
    memory.frozen_by_us |= newly_frozen
    memory.selection = selection
    return selection


class Freezer:
    def __init__(self, context: Context, undo: ExitStack) -> None:
        self.context, self.handle, self.undo = context, context.handle, undo
        self.audit: GradientAudit | None = None
        self.counts_logged = False

    def freeze(self, request: FreezeOptions) -> None:
        self.selection = ranks.together(lambda: freeze_model(self.context, request))

    def before_engine(self) -> None:
        model, engine, selection = self.handle.model, self.handle.engine, self.selection
        if ranks.is_main():
            say(describe(model, selection, fp32_masters=engine.fp32_masters))
        show(frozen_new_tokens(model, selection, self.handle.tokenizer))
        self._prune_optimizer()
        self.experts = find_expert_blocks(model, selection.stack)
        if not self.context.memory.engine_built:
            report(engine.prepare(self._parts()))
        self.undo.enter_context(self.handle.around("create_optimizer", self._create_optimizer))
        self.undo.enter_context(self.handle.around("load_optimizer", self._load_optimizer))
        self.undo.enter_context(self.handle.around("log", self._log))

    def _parts(self) -> Parts:
        model = self.handle.model
        layers = list(modules_by_path(model)[self.selection.stack.path].children())
        return Parts(model, layers, expert_modules(model, self.selection))

    def _prune_optimizer(self) -> None:
        """One that was built before the freeze, or over every weight. Emptied groups stay, for its scheduler."""
        optimizer, weights = self.handle.optimizer, parameters_by_name(self.handle.model)
        if optimizer is None or self.handle.engine.fp32_masters:
            return
        frozen = {weights[n] for n in self.selection.asked if n in weights and not weights[n].requires_grad}
        for group in optimizer.param_groups:
            kept = [index for index, weight in enumerate(group["params"]) if weight not in frozen]
            for weight in frozen.intersection(group["params"]):
                optimizer.state.pop(weight, None)
            for key in {"params", "param_names"} & group.keys():
                group[key] = [group[key][index] for index in kept]

    def _create_optimizer(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        optimizer = create(*args, **kwargs)
        self._prune_optimizer()
        self.handle.engine.adjust_optimizer(self.handle.optimizer)
        return optimizer

    def _load_optimizer(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Trainer comes by here in every run, resumed or not, whichever method of a subclass made the optimizer."""
        self._prune_optimizer()
        load(*args, **kwargs)

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # In the first entry with a loss, because scripts expect every entry to have one.
        if not self.counts_logged and {"loss", "train_loss"} & logs.keys():
            self.counts_logged = True
            logs["frozen_parameters"] = self.selection.frozen_parameters
            logs["trainable_parameters"] = self.selection.trainable_parameters
        log(logs, *args, **kwargs)

    def begin(self) -> None:
        handle, selection = self.handle, self.selection
        model, engine = handle.model, handle.engine
        parts = self._parts()
        report(audit_engine(engine, handle.wrapped, handle.optimizer, model, selection) + self._inspect_engine(parts))
        if 0 < selection.n < len(parts.layers) and not selection.trainable_upstream:
            self.undo.enter_context(engine.backward_ends_at(parts.layers[selection.n]))
        if selection.frozen:
            self.undo.callback(BackwardStop(model, selection.stack).remove)
        if ranks.world_size() > 1 and engine.needs_every_gradient(handle.wrapped):
            for hook in give_every_expert_a_gradient(model, self.experts):
                self.undo.callback(hook.remove)
        ThawWatch(self.context, selection, self.undo)
        self.audit = GradientAudit(model, selection, self.experts)
        self.undo.callback(self.audit.remove)

    def _inspect_engine(self, parts: Parts) -> list[Finding]:
        try:
            return self.handle.engine.inspect(self.handle.wrapped, parts) if self.selection.frozen else []
        except Exception as error:
            return [could_not_audit(self.handle.engine, error)]

    def after_backward(self) -> None:
        if self.audit is not None:
            audit, self.audit = self.audit, None
            report(audit.conclude())
