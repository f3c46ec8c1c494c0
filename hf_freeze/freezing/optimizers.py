"""An optimizer that was built before the freeze, or over every weight."""

from typing import Any

from torch import nn

from ..models.tree import parameters_by_name
from .selection import Selection


class PrunedOptimizer:
    """Takes the frozen weights out of it, and can put them back for a run that thaws them by degrees."""

    def __init__(self) -> None:
        self._before: list[tuple[int, dict[str, list[Any]]]] = []
        self._is_restored = False

    def prune(self, optimizer: Any, model: nn.Module, selection: Selection) -> None:
        """Emptied groups stay, for its scheduler."""
        weights = parameters_by_name(model)
        frozen = {weights[name] for name in selection.requested if name in weights and not weights[name].requires_grad}
        for index, group in enumerate(() if self._is_restored else optimizer.param_groups):
            kept = [position for position, weight in enumerate(group["params"]) if weight not in frozen]
            if len(kept) < len(group["params"]):
                self._before.append((index, {key: group[key] for key in {"params", "param_names"} & group.keys()}))
                for weight in frozen.intersection(group["params"]):
                    optimizer.state.pop(weight, None)
                group |= {key: [items[position] for position in kept] for key, items in self._before[-1][1].items()}

    def had(self, weight: nn.Parameter) -> bool:
        return any(weight in set(lists["params"]) for _, lists in self._before)

    def restore(self, optimizer: Any) -> bool:
        """False if there was nothing to put back."""
        before, self._before = self._before, []
        for index, lists in before:
            group = optimizer.param_groups[index]
            known = set(lists["params"])
            added = [weight for weight in group["params"] if weight not in known]
            group |= {**lists, "params": lists["params"] + added}
        self._is_restored |= bool(before)
        return bool(before)
