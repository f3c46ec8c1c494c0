"""Holding the running statistics of frozen norms, which a forward pass in training mode would go on changing."""

from torch import nn

from ..models.tree import ancestor_paths, modules_by_path, parameters_by_name, trains
from .selection import Selection


def frozen_with_statistics(model: nn.Module, selection: Selection) -> dict[str, nn.Module]:
    """Return by path the batch norms and the like that the request freezes."""
    weights, modules = parameters_by_name(model), modules_by_path(model)
    requested = {weights[name] for name in selection.requested if name in weights}
    found = {}
    for path, module in modules.items():
        is_spectral_norm = hasattr(module, "n_power_iterations")
        if not (getattr(module, "track_running_stats", False) or is_spectral_norm):
            continue
        # A norm with no weights of its own goes with the nearest module that has some.
        for home in (path, *reversed(ancestor_paths(path))):
            if weights_there := list(modules[home].parameters()):
                if requested.issuperset(weights_there):
                    found[path] = module
                break
    return found


class HeldStatistics:
    """Keeps those norms in evaluation mode, from its creation until `remove`."""

    def __init__(self, model: nn.Module, selection: Selection) -> None:
        self._model = model
        self._norms = list(frozen_with_statistics(model, selection).values())
        self._handles = [norm.register_forward_pre_hook(_evaluate_unless_thawed) for norm in self._norms]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for norm in self._norms:
            norm.training = self._model.training


def _evaluate_unless_thawed(norm: nn.Module, _args: object) -> None:
    if not trains(norm):
        norm.training = False
