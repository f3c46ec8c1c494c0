"""Weights that we froze and that something sets to train again in mid-run."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ..findings import Finding, tell
from ..models.adapters import has_adapters
from ..models.tree import lineage, modules_by_path, parameters_by_name
from ..text import some
from .optimizers import PrunedOptimizer
from .selection import Selection


class ThawWatch:
    """A weight that the optimizer has been given is thawed on purpose. Any other can only spoil the clipping."""

    def __init__(
        self,
        model: nn.Module,
        selection: Selection,
        were_trainable: Collection[str],
        optimizer: Any,
        pruned: PrunedOptimizer | None,
    ) -> None:
        self.pruned, self.on_purpose = pruned, set[str]()
        self.optimizer, weights, modules = optimizer, parameters_by_name(model), modules_by_path(model)
        # PEFT thaws every adapter when it switches them back on, as DPO does within each step.
        self.freezes_again = has_adapters(model)
        names = were_trainable if self.freezes_again else selection.requested
        self.watched = {name: weights[name] for name in names if name in weights}
        paths = lineage(selection.stack.path) if self.freezes_again else ()
        self.hooks = [modules[path].register_forward_pre_hook(self.check) for path in paths]

    def remove(self) -> None:
        for hook in self.hooks:
            hook.remove()
        if self.freezes_again:
            self.check()

    @torch.compiler.disable
    def check(self, *_: Any) -> None:
        thawed = [name for name, weight in self.watched.items() if weight.requires_grad]
        if not thawed:
            return
        if self.pruned and not self.freezes_again and any(self.pruned.had(self.watched[name]) for name in thawed):
            self.pruned.restore(self.optimizer)
        optimized = {id(weight) for group in self.optimizer.param_groups for weight in group["params"]}
        stray = [name for name in thawed if id(self.watched[name]) not in optimized]
        self.on_purpose |= set(thawed).difference(stray) if self.pruned else set()
        if self.freezes_again:
            for name in stray:
                self.watched[name].requires_grad_(False)
        elif stray:
            message = f"{len(stray)} frozen tensors ({some(stray)}) were thawed, but are not in the optimizer."
            tell(Finding("not-optimized", "warning", message, "They will not learn. Name them in keep instead."))
        self.watched = {name: weight for name, weight in self.watched.items() if not weight.requires_grad}
