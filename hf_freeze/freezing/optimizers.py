"""Take frozen weights out of an optimizer that was built before the freeze, or over every weight; or add one."""

from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ..models.tree import parameters_by_name
from .selection import Selection

# The lists of a parameter group that have one item for each weight.
_PER_WEIGHT_KEYS = ("params", "param_names")


class _OriginalGroup(NamedTuple):
    """One of an optimizer's parameter groups, as it was before pruning."""

    position: int  # in optimizer.param_groups
    lists: dict[str, list[Any]]  # by key in _PER_WEIGHT_KEYS


class PrunedOptimizer:
    """Takes frozen weights out of an optimizer, and can put them back for a run that unfreezes them gradually."""

    def __init__(self) -> None:
        self._originals: list[_OriginalGroup] = []
        self._is_restored = False

    def prune(self, optimizer: Optimizer, model: nn.Module, selection: Selection) -> None:
        """Remove the weights that the request froze, and their state. Does nothing once they have been restored."""
        if self._is_restored:
            return
        weights = parameters_by_name(model)
        requested = [weights[name] for name in selection.requested if name in weights]
        frozen = {weight for weight in requested if not weight.requires_grad}
        # A group that ends up empty stays, because the scheduler has a learning rate for each.
        for position, group in enumerate(optimizer.param_groups):
            removed = frozen.intersection(group["params"])
            if not removed:
                continue
            for weight in removed:
                optimizer.state.pop(weight, None)
            lists = {key: group[key] for key in _PER_WEIGHT_KEYS if key in group}
            self._originals.append(_OriginalGroup(position, lists))
            kept = [index for index, weight in enumerate(group["params"]) if weight not in removed]
            for key, items in lists.items():
                group[key] = [items[index] for index in kept]

    def had(self, weight: nn.Parameter) -> bool:
        """Whether the weight was in one of the pruned groups before pruning."""
        # `in` on a list would compare the tensors' values.
        return any(weight in set(original.lists["params"]) for original in self._originals)

    def restore(self, optimizer: Optimizer) -> bool:
        """Put the removed weights back in their places. Return False if there was nothing to put back."""
        originals = self._originals
        if not originals:
            return False
        self._originals = []
        for original in originals:
            group = optimizer.param_groups[original.position]
            original_weights = set(original.lists["params"])
            added_since = [weight for weight in group["params"] if weight not in original_weights]
            group.update(original.lists)
            group["params"] = original.lists["params"] + added_since
        self._is_restored = True
        return True


def add_to_optimizer(optimizer: Optimizer | None, weight: nn.Parameter, beside: nn.Parameter) -> None:
    """Add a weight to the group that holds another, or else to the first, unless the optimizer has it already."""
    groups = getattr(optimizer, "param_groups", [])  # a placeholder for DeepSpeed's own optimizer has none
    if not groups or any(weight in set(group["params"]) for group in groups):
        return
    group = next((group for group in groups if beside in set(group["params"])), groups[0])
    group["params"].append(weight)
    if "param_names" in group:
        group["param_names"].append("added_by_hf_freeze")
