"""Weights that we froze and that something sets to train again in mid-run."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..findings import Finding
from ..freezing.selection import Selection
from ..models.tree import has_adapters, lineage, modules_by_path, parameters_by_name
from ..text import some
from .context import Context, show


class ThawWatch:
    """A weight that the optimizer has been given is thawed on purpose. Any other can only spoil the clipping."""

    def __init__(self, context: Context, selection: Selection, undo: ExitStack) -> None:
        self.handle = handle = context.handle
        weights = parameters_by_name(handle.model)
        # PEFT thaws every adapter when it switches them back on, as DPO does in each step.
        self.freezes_again = has_adapters(handle.model)
        names = context.memory.frozen_by_us if self.freezes_again else selection.asked
        self.watched = {name: weights[name] for name in names if name in weights}
        if not self.freezes_again:
            undo.enter_context(handle.around("training_step", self._checking))
            return
        modules = modules_by_path(handle.model)
        for path in lineage(selection.stack.path):
            undo.callback(modules[path].register_forward_pre_hook(self.check).remove)
        undo.enter_context(handle.around("save_checkpoint", self._checking))
        undo.callback(self.check)

    def _checking(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.check()
        return original(*args, **kwargs)

    @torch.compiler.disable
    def check(self, *_: Any) -> None:
        thawed = [name for name, weight in self.watched.items() if weight.requires_grad]
        if not thawed:
            return
        optimized = {id(weight) for group in self.handle.optimizer.param_groups for weight in group["params"]}
        stray = [name for name in thawed if id(self.watched[name]) not in optimized]
        if self.freezes_again:
            for name in stray:
                self.watched[name].requires_grad_(False)
        elif stray:
            message = f"{len(stray)} frozen tensors ({some(stray)}) were thawed, but are not in the optimizer."
            show([Finding("not-optimized", "warning", message, "They will not learn. Name them in keep instead.")])
        self.watched = {name: weight for name, weight in self.watched.items() if not weight.requires_grad}
