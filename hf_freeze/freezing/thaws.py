"""Notice frozen weights that other code "thaws" in mid-run, by setting `requires_grad` again."""

from collections.abc import Collection

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..findings import Finding, tell
from ..models.adapters import has_adapters
from ..models.tree import ancestor_paths, modules_by_path, parameters_by_name
from ..text import some
from .optimizers import PrunedOptimizer
from .selection import Selection


class ThawWatch:
    """Watches the frozen weights, and deals with any that start to require a gradient.

    A thawed weight that the user gave to the optimizer is thawed on purpose, and may train. Any other cannot learn, and
    only distorts gradient clipping: in a model with adapters it is frozen again, and otherwise the user is warned.
    """

    def __init__(
        self,
        model: nn.Module,
        selection: Selection,
        were_trainable: Collection[str],
        optimizer: Optimizer,
        pruned: PrunedOptimizer | None,
    ) -> None:
        """Start to watch. `pruned` is None if the engine cannot start to train a weight in mid-run."""
        self.optimizer = optimizer
        self.pruned = pruned
        self.on_purpose: set[str] = set()
        # PEFT thaws every adapter when it switches them back on, as DPO does within each step.
        self.freezes_again = has_adapters(model)

        weights = parameters_by_name(model)
        names = were_trainable if self.freezes_again else selection.requested
        self.watched = {name: weights[name] for name in names if name in weights}

        self.hooks: list[RemovableHandle] = []
        if self.freezes_again:
            modules = modules_by_path(model)
            for path in ancestor_paths(selection.stack.path):
                self.hooks.append(modules[path].register_forward_pre_hook(self.check))

    def remove(self) -> None:
        """Remove the hooks, and freeze again any adapter that was thawed since the last check."""
        for hook in self.hooks:
            hook.remove()
        if self.freezes_again:
            self.check()

    @torch.compiler.disable
    def check(self, *_hook_arguments: object) -> None:
        """Deal with the weights that were thawed since the last check. It runs for every batch."""
        for weight in self.watched.values():
            if weight.requires_grad:
                self._handle_thawed()
                return

    def _handle_thawed(self) -> None:
        thawed = {name: weight for name, weight in self.watched.items() if weight.requires_grad}
        if self.pruned is not None and not self.freezes_again:
            was_given_to_optimizer = any(self.pruned.had(weight) for weight in thawed.values())
            if was_given_to_optimizer:
                self.pruned.restore(self.optimizer)

        optimized_ids: set[int] = set()
        for group in self.optimizer.param_groups:
            optimized_ids.update(map(id, group["params"]))
        not_optimized = []
        for name, weight in thawed.items():
            if id(weight) not in optimized_ids:
                not_optimized.append(name)
            elif self.pruned is not None:
                self.on_purpose.add(name)

        if self.freezes_again:
            for name in not_optimized:
                thawed[name].requires_grad_(False)
        elif not_optimized:
            message = (
                f"{len(not_optimized)} frozen tensors ({some(not_optimized)}) were thawed, "
                "but are not in the optimizer."
            )
            tell(Finding("not-optimized", "warning", message, "They will not learn. Name them in keep instead."))
        # A weight that stays thawed is dealt with only once.
        self.watched = {name: weight for name, weight in self.watched.items() if not weight.requires_grad}
